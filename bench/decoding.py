"""Decoding without `optimize`, and top-p with it, beside transformers' `generate`."""

from collections.abc import Iterator
from functools import partial

import torch

import fdecode as fd
from bench.cases import NEW_TOKENS
from bench.harness import Row, race, require_equal
from bench.models import load

TOP_P = {"do_sample": True, "top_p": 0.9, "top_k": 0}
CASES = {  # batch, prompt length, options
    "greedy, batch 1": (1, 32, {}),
    "greedy, batch 8": (8, 32, {}),
    "top-p, batch 1": (1, 32, TOP_P),
    "top-p, batch 8": (8, 32, TOP_P),
    "8 samples of a 512-token prompt": (1, 512, {"do_sample": True, "num_return_sequences": 8}),
}


def rows(repeats: int) -> Iterator[Row]:
    gpt2 = load("GPT-2")
    for case, (batch, length, options) in CASES.items():
        ids = gpt2.prompts(batch, length)
        options = options | {"attention_mask": torch.ones_like(ids), "pad_token_id": 0}
        options |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        contenders = {
            "generate": partial(gpt2.module.generate, ids, **options),
            "wrapped": partial(fd.generate, gpt2.module, ids, seed=0, **options),
        }
        if "top_p" in options:  # the `versus` suite has the other cases
            contenders["optimized"] = partial(fd.generate, gpt2.optimized, ids, seed=0, **options)
        theirs, wrapped, *optimized = race(contenders, repeats).values()
        if options.get("do_sample"):  # transformers draws with another generator
            require_equal(case, generate=theirs.result.shape, wrapped=wrapped.result.shape)
        else:
            require_equal(case, generate=theirs.result, wrapped=wrapped.result)
        row = {"GPT-2": case, "wrapped": f"{wrapped.speedup_over(theirs):.2f}×", "optimized": "–"}
        for timing in optimized:
            require_equal(case, wrapped=wrapped.result, optimized=timing.result)
            row["optimized"] = f"{timing.speedup_over(theirs):.2f}×"
        yield row
