"""`wrap`, and `optimize` with and without a compiler, beside CTranslate2 and transformers' `generate`."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from bench.cases import CASES, MODELS, NEW_TOKENS, Case
from bench.engines import Engine, engines_for
from bench.harness import Row, race, require_equal
from bench.meters import with_peak_memory
from bench.models import load
from bench.versus_report import draw, render

__all__ = ["draw", "render", "rows"]

LIBRARIES = ("ctranslate2",)


def rows(repeats: int) -> Iterator[Row]:
    for name in MODELS:
        engines = engines_for(name)
        for case in CASES:
            print(f"{name}, {case.name}", file=sys.stderr, flush=True)
            yield {"model": name, "case": case.name} | _measure(name, engines, case, repeats)


def _measure(name: str, engines: dict[str, Engine], case: Case, repeats: int) -> Row:
    ids = load(name).prompts(case.batch, case.length)
    whole, first = ({label: partial(run, case, ids, new) for label, run in engines.items()} for new in (NEW_TOKENS, 1))
    first_token = race(first, repeats)
    # The round that measures memory also warms the engines up.
    untimed = {label: with_peak_memory(run) for label, run in whole.items()}
    _check(f"{name}, {case.name}", case, {label: tokens for label, (tokens, _) in untimed.items()})
    timings = race(whole, repeats, warm_up=False)
    measured = {
        label: {
            "seconds": timings[label].seconds,
            "first_token_seconds": first_token[label].seconds,
            "peak_bytes": untimed[label][1],
        }
        for label in engines
    }
    return {"results": case.results, "new_tokens": NEW_TOKENS, "engines": measured}


def _check(title: str, case: Case, results: dict[str, Any]) -> None:
    """Every engine draws with its own generator, and CTranslate2 ranks finished beams in its own way."""
    lengths = {label: list(map(len, tokens)) for label, tokens in results.items()}
    require_equal(title, expected=[NEW_TOKENS] * case.results, **lengths)
    if not case.samples:
        require_equal(
            title, **{label: each for label, each in results.items() if case.beams == 1 or label != "CTranslate2"}
        )
