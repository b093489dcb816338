"""Count how often a step makes the host wait for the device, in our loops and in transformers' `generate`."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

import fdecode as fd
from bench.gpu import stand_in
from bench.harness import Row

_SHORT, _LONG = 4, 20  # new tokens in two runs, whose difference leaves out what a request costs once
_DRAFTS = {"num_assistant_tokens": 3, "num_assistant_tokens_schedule": "constant", "assistant_confidence_threshold": 0}
SEARCHES = {
    "greedy": {},
    "sampled": {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1},
    "4 beams": {"num_beams": 4},
    "3 drafted tokens": _DRAFTS,
}


def count_waits(device: torch.device, run: Callable[[], object]) -> int:
    """On CUDA or the stand-in, both of which can warn of each wait."""
    warn_of_waits = torch.cuda.set_sync_debug_mode if device.type == "cuda" else stand_in.set_sync_debug_mode
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn_of_waits("warn")
        try:
            run()
        finally:
            warn_of_waits("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)


def waits_in_a_step(module: Any, ids: Int[Tensor, "batch n"], search: str) -> tuple[float, float]:
    """Ours and transformers'. The module drafts for itself, so each round of drafts gives four tokens."""
    options, model, drafts = SEARCHES[search], fd.wrap(module), SEARCHES[search] is _DRAFTS
    ids = ids[:1] if drafts else ids  # as transformers requires
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **options}
    module.generation_config.update(**_DRAFTS)  # transformers reads these from the draft

    def ours(**budget: int) -> object:
        return fd.generate(model, **inputs, **budget, **({"assistant_model": model} if drafts else {}))

    def theirs(**budget: int) -> object:
        return module.generate(**inputs, **budget, **({"assistant_model": module} if drafts else {}))

    def per_step(generate: Callable[..., object]) -> float:
        _, short, long = (
            count_waits(ids.device, lambda new=new: generate(max_new_tokens=new, min_new_tokens=new))
            for new in (2, _SHORT, _LONG)
        )
        return (long - short) / (_LONG - _SHORT) * (4 if drafts else 1)

    return per_step(ours), per_step(theirs)


def rows(module: Any, ids: Int[Tensor, "batch n"]) -> Iterator[Row]:
    for search in SEARCHES:
        ours, theirs = waits_in_a_step(module, ids, search)
        yield {"waits in a step": search, "ours": f"{ours:g}", "`generate`": f"{theirs:g}"}
