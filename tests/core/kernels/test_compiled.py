"""The kernels compile for real GPUs. That needs a process without the interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.kernels import interpreted

ROOT = Path(__file__).parents[3]
SHARED_MEMORY = 99 * 1024  # of a block, on the least of the GPUs from 8.0 on


def python(*arguments, **variables):
    environment = {name: each for name, each in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


@pytest.mark.parametrize("shapes", [(), pytest.param(("--all",), marks=pytest.mark.slow)])
@pytest.mark.parametrize("capability", ["80", "90"])
@pytest.mark.rotates(1)
def test_they_compile_for_capabilities_8_and_9_and_fit(capability, shapes, tmp_path):
    interpreted()
    lines = python("-m", "bench.gpu.compiled", capability, *shapes, TRITON_CACHE_DIR=str(tmp_path)).splitlines()
    names, _, *cells = (line.strip("| ").split(" | ") for line in lines)
    rows = [dict(zip(names, each, strict=True)) for each in cells]
    kernels = "_store", "_read", "_merge", "_draw", "_threshold", "_grouped_matmul"
    assert {(row["capability"], row["kernel"]) for row in rows} == {(capability, each) for each in kernels}
    assert max(int(row["shared memory"]) for row in rows) <= SHARED_MEMORY
    # Without the hint that a buffer is aligned, attention would load two bytes at a time.
    assert all(row["loads ahead"] == "yes" for row in rows if row["kernel"] == "_read" and "16" in row["case"][-2:])


def test_importing_fdecode_and_sampling_on_a_cpu_need_no_triton():
    program = """
import sys, torch
sys.modules["triton"] = None
import fdecode as fd
print(fd.generate(fd.wrap(torch.nn.Embedding(9, 9)), [[1]], max_new_tokens=2, do_sample=True, top_p=0.9).shape[1])
"""
    assert python("-c", program) == "3\n"
