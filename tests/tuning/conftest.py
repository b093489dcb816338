import platform

import pytest
import torch

from fdecode.tuning.layers import linear
from fdecode.tuning.native.build import load_kernels
from tests.support.rotation import sitting_out

# For each set of instructions: what the processor must have, and the flags that take away what it has beyond that.
INSTRUCTIONS = {
    "native": ((), ""),
    "AVX2": (("avx2", "fma3"), "-mno-avx512f -mno-avxvnni"),
    "AVX2 with VNNI": (("avx_vnni",), "-mno-avx512f"),
    "AVX-512": (("avx512_bw",), "-mno-avx512vnni -mno-avx512bf16"),
    "AVX-512 with VNNI": (("avx512_bw", "avx512_vnni"), "-mno-avx512bf16"),
    "SSE": ((), "-mno-avx"),
}
_SITTING_OUT = sitting_out(list(INSTRUCTIONS)[1:], 1, "kernels")  # one draw for all tests, since each set is compiled


@pytest.fixture(autouse=True)
def _tune_tiny_layers_too(monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST", 0)


@pytest.fixture(params=[pytest.param(each, marks=[pytest.mark.slow] * (each in _SITTING_OUT)) for each in INSTRUCTIONS])
def kernels(request, monkeypatch):
    needed, flags = INSTRUCTIONS[request.param]
    if flags and not (platform.machine() == "x86_64" and all(map(torch.cpu.get_capabilities().get, needed))):
        pytest.skip(f"this processor has no {request.param}")
    if flags:
        monkeypatch.setenv("CXX", f"c++ {flags}")
    return load_kernels()


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)
