"""Time `fd.generate` beside transformers' `generate`, with and without its static cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

import fdecode as fd
from bench.gpu.shapes import prompts
from bench.harness import Row, race

_SAMPLED = {"do_sample": True, "top_k": 50}
# The batch, the prompt's length and the options. The static cache compiles each shape, so only two cases try it.
_CASES = {
    "greedy, batch 1": (1, 32, {}, True),
    "sampled, batch 32": (32, 32, _SAMPLED, True),
    "4 beams on 512 tokens": (1, 512, {"num_beams": 4}, False),
    "16 samples on 512 tokens": (1, 512, _SAMPLED | {"num_return_sequences": 16}, False),
}


def _finished(generate: Callable[..., Int[Tensor, "rows n"]], **options: object) -> Int[Tensor, "rows n"]:
    return generate(**options).cpu()  # which waits for the device


def rows(module: Any, new: int, repeats: int) -> Iterator[Row]:
    for case, (batch, length, options, tries_static) in _CASES.items():
        ids = prompts(batch, length, module.device)
        options = options | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        run = partial(_finished, **options, max_new_tokens=new, min_new_tokens=new)
        contenders = {
            "ours": partial(run, partial(fd.generate, fd.wrap(module))),
            "plain": partial(run, module.generate),
        }
        if tries_static:
            contenders["static"] = partial(run, module.generate, cache_implementation="static")
        timings = race(contenders, repeats)
        ours = timings["ours"]
        yield {
            "case": case,
            "ours, tokens/s": ours.rate(len(ours.result) * new),
            "over `generate`": f"{ours.speedup_over(timings['plain']):.2f}×",
            "over its static cache": f"{ours.speedup_over(timings['static']):.2f}×" if tries_static else "–",
        }
