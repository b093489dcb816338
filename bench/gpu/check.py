"""The parts of `make gpu-check`, each printed as it ends. A failure does not stop the others."""

import copy
import gc
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from bench import grpo
from bench.gpu import laws, shapes, speed, waits
from bench.harness import Row, machine, table

_SMALL, _LARGE = "Llama 3.2 1B", "Llama 3.1 8B"
_SECONDS = 460  # after which the part that runs is ended, so that all is over within 8 minutes

_Part = tuple[str, Callable[[], Iterable[Row] | None]]


def on_the_stand_in(words: Sequence[str]) -> bool:
    from bench.gpu.stand_in_cuda import as_cuda

    print("This is the CPU standing in for a GPU, on tiny models. Its times say nothing of a GPU's.")
    with as_cuda() as device:
        return on(device, words, is_tiny=True)


def on(device: torch.device, words: Sequence[str], *, is_tiny: bool = False) -> bool:
    transformers.logging.set_verbosity_error()
    print(f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else device}, beside {machine()}")
    parts = [part for part in _parts(device, is_tiny) if not words or any(word in part[0] for word in words)]
    passed, started = 0, time.perf_counter()
    signal.signal(signal.SIGALRM, _out_of_time)
    signal.alarm(_SECONDS)
    for name, run in parts:
        if time.perf_counter() - started >= _SECONDS:
            print(f"SKIPPED {name}, for lack of time. Name it to run it alone.", flush=True)
        else:
            passed += _passes(name, run)
        gc.collect()
    print(f"{passed} of {len(parts)} ran without a fault.")
    return 0 < passed == len(parts)


class _OutOfTime(BaseException):
    """It is no `Exception`, which a trial would take for a fault of its kernel."""


def _out_of_time(*_: object) -> None:
    raise _OutOfTime


def _passes(name: str, run: Callable[[], Iterable[Row] | None]) -> bool:
    started = time.perf_counter()
    try:
        rows = list(run() or ())
    except (Exception, _OutOfTime):
        print(f"FAILED  {name}\n{traceback.format_exc()}", flush=True)
        return False
    print(f"ran     {name} ({time.perf_counter() - started:.0f} s)", f"\n\n{table(rows)}\n" if rows else "", flush=True)
    return True


def _parts(device: torch.device, is_tiny: bool) -> Iterator[_Part]:
    build, sizes = (
        lru_cache(1)(partial(shapes.build, device=device, is_tiny=is_tiny)),
        speed.TINY if is_tiny else speed.Sizes(),
    )

    def part(
        name: str, check: Callable[[Any], Any], shape: str, dtype: torch.dtype = torch.bfloat16, **more: bool
    ) -> _Part:
        return f"{shape}, {str(dtype).removeprefix('torch.')}: {name}", lambda: check(build(shape, dtype=dtype, **more))

    has_graphs = device.type == "cuda" or is_tiny
    if has_graphs:
        yield part("the first token", partial(speed.first_token, sizes=sizes), _LARGE)
        yield part("speed at batch 1", partial(speed.single_row, sizes=sizes, wanted="at most 1.6×"), _LARGE)
    for shape, dtype, name, check in laws.checks(has_graphs=has_graphs, is_tiny=is_tiny):
        yield part(f"laws, {name}", check, shape, dtype, is_shallow=True)
    if has_graphs:
        yield part("waits", lambda module: waits.rows(module, shapes.prompts(2, 8, device)), _SMALL, is_shallow=True)
        yield part("speed at batch 1", partial(speed.single_row, sizes=sizes, wanted="at most 2.5×"), _SMALL)
        yield part("speed of shared prompts", partial(speed.shared_prompts, sizes=sizes), _SMALL)
        yield part("speed of rollouts", partial(speed.rollouts, sizes=sizes), _LARGE)
        yield part("speed of a GRPO step", partial(_grpo, is_tiny=is_tiny), _SMALL)


def _grpo(module: Any, *, is_tiny: bool) -> Iterator[Row]:
    """It trains a copy. TRL cannot run on the stand-in."""
    sizes, repeats = (grpo.Sizes(1, 4, 2, 2), 1) if is_tiny else (grpo.Sizes(), 3)
    ids = shapes.prompts(sizes.prompts, sizes.length, module.device)
    return grpo.rows(copy.deepcopy(module), ids, sizes, repeats, with_trl=not is_tiny and find_spec("trl") is not None)
