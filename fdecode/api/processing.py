"""Translate the options of `generate` into processors."""

from __future__ import annotations

from typing import Any

from fdecode.api.options import Options
from fdecode.core.convert import as_integers
from fdecode.processors.bans import suppress_tokens
from fdecode.processors.compose import Processor, chain
from fdecode.processors.lengths import min_new_tokens
from fdecode.processors.truncation import temperature, top_k, top_p


def build_processor(options: Options, vocab_size: int) -> Processor | None:
    """The processors that the options ask for, in transformers' order."""
    processors = []
    if is_set(options.min_new_tokens, 0):
        processors.append(min_new_tokens(options.min_new_tokens))
    for ids, at_start in ((options.suppress_tokens, False), (options.begin_suppress_tokens, True)):
        if ids is not None:
            ids = as_integers(ids, "suppress_tokens", None)
            # Stored configs name ids that a smaller vocabulary lacks, and those cannot be chosen anyway.
            processors.append(suppress_tokens(ids[ids < vocab_size], at_start=at_start))
    if options.do_sample:
        cuts = ((temperature, options.temperature, 1), (top_k, options.top_k, 0), (top_p, options.top_p, 1))
        processors += [build(value) for build, value, neutral in cuts if is_set(value, neutral)]
    return chain(*processors) if processors else None


def is_set(value: Any, neutral: float) -> bool:
    return value is not None and not (isinstance(value, int | float) and value == neutral)
