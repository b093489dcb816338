"""Compile every kernel for GPUs that are not there, and print what each needs: `python -m bench.gpu.compiled 80 90`."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from bench.harness import Row, table
from fdecode.core.kernels.triton import attention, experts, sampling

BFLOAT16, FLOAT16, FLOAT32 = torch.bfloat16, torch.float16, torch.float32
# The heads, those with keys, their size, the type, and whether there are a soft cap and sinks.
USUAL = [(32, 8, 128, BFLOAT16, False), (6, 2, 80, FLOAT16, True)]
OTHERS = [(8, 4, dim, dtype, False) for dim in (64, 96, 256, 512) for dtype in (BFLOAT16, FLOAT32)]


def _attend(heads: int, groups: int, dim: int, dtype: torch.dtype, has_all: bool) -> None:
    queries, keys = (torch.zeros(1, each, dim, dtype=dtype) for each in (heads, groups))
    tables = torch.zeros(4, dtype=torch.int64), torch.zeros(16, dtype=torch.int32), 1, True
    attention.attend(queries, keys, keys, *tables, 0.1, None, *((50.0, queries[0, :, 0]) if has_all else (None, None)))


def _sample() -> None:
    logits, keys = torch.zeros(1, 128256), torch.zeros(1, 2, dtype=torch.int64)
    sampling.draw(logits, logits[:, :1], keys, keys[:, 0], 0x452821E6)
    sampling.threshold(logits, logits, logits[:, :1])


def _route() -> None:
    weights = torch.zeros(6, 128, 256, dtype=BFLOAT16).mT
    experts.grouped_matmul(weights[0].T, weights, torch.zeros(6, dtype=torch.int32))


def rows(capability: int, shapes: list[tuple]) -> Iterator[Row]:
    """Triton compiles for whatever its driver names, and nothing is launched."""
    target, built, launch = GPUTarget("cuda", capability, 32), [], triton.JITFunction.run
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: capability}
    triton.runtime.driver.set_active(SimpleNamespace(**driver, get_current_stream=lambda device: 0))
    triton.JITFunction.run = lambda *given, **named: built.append(launch(*given, **named | {"warmup": True}))
    calls = {f"{each[2]} in {str(each[3]).removeprefix('torch.')}": partial(_attend, *each) for each in shapes}
    try:
        for case, call in (calls | {"sampling": _sample, "experts": _route}).items():
            call()
            while built:
                yield {"capability": str(capability), "case": case} | _needs(built.pop(0))
    finally:
        triton.JITFunction.run = launch


def _needs(kernel: Any) -> Row:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "kernel": kernel.name,
        "shared memory": str(kernel.metadata.shared),
        "registers": usage["REG"],
        "spilled bytes": usage["STACK"],
        "loads ahead": "yes" if "cp.async.cg" in kernel.asm["ptx"] else "no",
    }


if __name__ == "__main__":
    shapes = USUAL + OTHERS * ("--all" in sys.argv)
    print(table([row for each in filter(str.isdigit, sys.argv) for row in rows(int(each), shapes)]))
