"""Beam search, beside transformers' `generate`."""

from collections.abc import Iterator
from functools import partial

import torch

import fdecode as fd
from bench.harness import Row, race, require_equal
from bench.models import load

NEW_TOKENS = 48


def rows(repeats: int) -> Iterator[Row]:
    for name, length in (("GPT-2", 32), ("GPT-2", 512), ("t5-small", 32)):
        loaded, case = load(name), f"{name}, {length}-token prompt"
        ids = loaded.prompts(1, length)
        options = {"attention_mask": torch.ones_like(ids), "pad_token_id": 0, "num_beams": 4}
        options |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        contenders = {
            "generate": partial(loaded.module.generate, ids, **options),
            "optimized": partial(fd.generate, loaded.optimized, ids, **options),
        }
        theirs, ours = race(contenders, repeats).values()
        require_equal(case, generate=theirs.result, optimized=ours.result)
        yield {
            "4 beams": case,
            "`generate`, tokens/s": theirs.rate(NEW_TOKENS),
            "optimized, tokens/s": ours.rate(NEW_TOKENS),
            "speed-up": f"{ours.speedup_over(theirs):.2f}×",
        }
