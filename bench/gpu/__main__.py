"""Check the laws, count the waits and time decoding on a GPU. It needs no network, and installs nothing."""

import argparse
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
import transformers

import fdecode as fd
from bench.gpu import laws, shapes, speed, stand_in, waits
from bench.harness import Row, machine, table

_TIMED = "Llama 3.2 1B"


def passes(name: str, check: Callable[[Any], object], module: Callable[[], Any]) -> bool:
    """Run a check, and say how it went. A failure does not stop the others, since time on a GPU may be short."""
    started = time.perf_counter()
    try:
        check(module())
    except Exception:
        print(f"FAILED  {name}\n{traceback.format_exc()}", flush=True)
        return False
    print(f"passed  {name} ({time.perf_counter() - started:.0f} s)", flush=True)
    return True


def show(rows: Iterable[Row]) -> None:
    print(f"\n{table(list(rows))}\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    about = f"such as cuda:1, mps or {stand_in.NAME} (default: the accelerator, or the stand-in if there is none)"
    parser.add_argument(
        "--device", default=str(torch.accelerator.current_accelerator(True) or stand_in.NAME), help=about
    )
    name = parser.parse_args().device
    stands_in = name == stand_in.NAME
    try:
        device = stand_in.device() if stands_in else torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        parser.error(f"torch cannot use the device {name!r}: {str(error).splitlines()[0]}")
    transformers.logging.set_verbosity_error()
    print(f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else device}, beside {machine()}")
    if stands_in:
        print("This is the CPU standing in for a GPU, on small models. Its times say nothing of a GPU's.")

    results, build = [], partial(shapes.build, device=device, narrow=stands_in)
    for dtype in (torch.float32, torch.bfloat16):
        for shape in shapes.SHAPES:
            module = cache(partial(build, shape, dtype=dtype, shallow=True))
            for law, check in laws.checks(shape, steps=shape == _TIMED and dtype is torch.float32):
                results.append(passes(f"{shape}, {str(dtype).removeprefix('torch.')}: {law}", check, module))
    module = cache(partial(build, _TIMED, dtype=torch.bfloat16, shallow=stands_in))
    results.append(passes("explaining", lambda each: print(f"\n{fd.explain(fd.wrap(each))}\n"), module))
    if device.type in ("cuda", stand_in.NAME):
        results.append(
            passes("counting waits", lambda each: show(waits.rows(each, shapes.prompts(2, 8, device))), module)
        )
    results.append(passes("timing", lambda each: show(speed.rows(each, 8 if stands_in else 64, repeats=3)), module))
    print(f"{sum(results)} of {len(results)} passed.")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
