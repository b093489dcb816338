"""What following the weights costs on a CPU: in a request, in the first call of a state, and after an update."""

import copy
from collections.abc import Iterator
from functools import partial

import torch

import fdecode as fd
from bench.harness import Row, race, require_equal
from bench.meters import with_peak_memory
from bench.models import load


def rows(repeats: int) -> Iterator[Row]:
    loaded = load("SmolLM2-135M")
    module, prompts = copy.deepcopy(loaded.module), loaded.prompts(32, 32)

    def update() -> None:
        with torch.no_grad():
            for each in module.parameters():
                each.mul_(1 + 1e-6)

    def request(model: fd.Model, new: int = 48, rows: int = 1) -> torch.Tensor:
        return fd.generate(model, prompts[:rows], max_new_tokens=new, min_new_tokens=new)

    update()
    for dtype in (None, torch.bfloat16):
        models = {name: fd.optimize(fd.wrap(module), live=name == "live", dtype=dtype) for name in ("live", "snapshot")}
        live, snapshot = race({name: partial(request, model) for name, model in models.items()}, repeats).values()
        require_equal("a request", live=live.result, snapshot=snapshot.result)
        first, other = race({name: partial(request, model, 1) for name, model in models.items()}, repeats).values()
        many, beside = race(
            {name: partial(request, model, rows=32) for name, model in models.items()}, repeats
        ).values()
        again = partial(request, models["live"], 1)
        renewing = race({"renewed": lambda again=again: (update(), again()), "update": update}, repeats)
        update()
        peak = with_peak_memory(again)[1]
        yield {
            "`dtype`": "none" if dtype is None else "bfloat16",
            "of a snapshot's speed, batch 1": f"{live.speedup_over(snapshot):.2f}×",
            "batch 32": f"{many.speedup_over(beside):.2f}×",
            "first token, and a snapshot's": f"{first.median * 1e3:.0f} ms, {other.median * 1e3:.0f} ms",
            "the same after an update": f"{renewing['renewed'].median - renewing['update'].median:.2f} s",
            "rise in memory then": "–" if peak is None else f"{peak / 1e6:.0f} MB",
        }
