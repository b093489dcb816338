"""Measure the machine's memory: how fast it can be read, and how much of it a call takes."""

import ctypes
import gc
import itertools
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fdecode.tuning.layers.blocked import BlockedLinear
from fdecode.tuning.layers.experts import Stack
from fdecode.tuning.layers.merged import MergedPart

_STATUS, _RESET = Path("/proc/self/status"), Path("/proc/self/clear_refs")
_CPU = torch.device("cpu")


def read_bandwidth() -> float:
    """Bytes a second: the best of a few passes over 512 MiB, by the two of torch's operations that read fastest."""
    table, ones = torch.ones(torch.get_num_threads(), 512, 2**18 // torch.get_num_threads()), torch.ones(1, 1, 512)
    best = 0.0
    for read in (table.sum, lambda: ones.expand(len(table), 1, -1).bmm(table)) * 4:
        started = time.perf_counter()
        read()
        best = max(best, table.nbytes / (time.perf_counter() - started))
    return best


def with_peak_memory(
    run: Callable[[], Any], device: torch.device = _CPU, *, is_held: bool = False
) -> tuple[Any, float | None]:
    """The result, and how many bytes the resident set rose by at most, or in the end. That is None off Linux.

    On CUDA it counts the bytes of tensors.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before, result = torch.cuda.memory_allocated(device), run()
        return result, (torch.cuda.memory_allocated if is_held else torch.cuda.max_memory_allocated)(device) - before
    if not _RESET.exists():
        return run(), None
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse, unseen, what an earlier one freed
    _RESET.write_text("5")
    before, result = resident_bytes("VmHWM"), run()
    return result, resident_bytes("VmRSS" if is_held else "VmHWM") - before


def resident_bytes(kind: str = "VmRSS") -> int:
    """The resident set now, or with "VmHWM" at its highest. It needs Linux."""
    return 1024 * int(re.findall(rf"{kind}:\s*(\d+)", _STATUS.read_text())[0])


def peak_bytes(run: Callable[[], object]) -> int:
    """The most that tensors take during the call, counted from torch's allocations."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def weight_bytes_per_step(module: Any) -> int:
    """The stored size of the linear layers and the experts that one more token runs through, in a snapshot's module."""
    sizes: list[int] = []
    # Merged layers call one matmul between them, and each counts its share of it.
    stored = {layer: layer.stored_bytes for layer in module.modules() if isinstance(layer, BlockedLinear)}
    for part in (layer for layer in module.modules() if isinstance(layer, MergedPart)):
        stored[part] = stored[part.whole] * part.out_features // part.whole.out_features
    hooks = [
        layer.register_forward_hook(
            lambda layer, given, _: sizes.append(layer.layers[0].stored_bytes * given[1].numel())
        )
        for layer in module.modules()
        if isinstance(layer, Stack)
    ]
    hooks += [layer.register_forward_hook(lambda layer, *_: sizes.append(stored[layer])) for layer in stored]
    totals = []
    for count in (1, 2):
        module.generate(torch.tensor([[5, 6]]), min_new_tokens=count, max_new_tokens=count, pad_token_id=0)
        totals.append(sum(sizes))
        sizes.clear()
    for hook in hooks:
        hook.remove()
    return totals[1] - totals[0]
