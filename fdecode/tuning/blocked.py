"""Linear layers for the kernel in `product.cpp`, which is compiled for the processor that it runs on."""

from __future__ import annotations

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from fdecode.tuning.linear import LaidOutLinear, is_worth_laying_out
from fdecode.tuning.store import stored

_SOURCE = Path(__file__).with_name("product.cpp")
_FLAGS = ("-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC")
_BLOCK = 64
_MANY_ROWS = 128  # from here on, bfloat16 instructions pay for restoring the weight

# How a compiled program calls the kernel. The operator exists only to be traced.
_library = torch.library.Library("fdecode", "FRAGMENT")
_library.define(
    "blocked_product(Tensor x, Tensor blocks, Tensor bias, int outputs) -> Tensor",
    tags=[torch.Tag.needs_contiguous_strides],
)
torch.library.register_fake(
    "fdecode::blocked_product", lambda x, blocks, bias, outputs: x.new_empty(x.shape[0], outputs), lib=_library
)
C_NAMES = {
    torch.ops.fdecode.blocked_product.default: [
        "AOTITorchError aoti_torch_cpu_blocked_product("
        "AtenTensorHandle, AtenTensorHandle, AtenTensorHandle, int64_t, AtenTensorHandle*)"
    ]
}


class BlockedLinear(LaidOutLinear):
    """It sums in float32, whatever its weight's type."""

    blocks: Tensor
    start: Tensor

    def __init__(self, weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, "outputs"] | None) -> None:
        outputs, inputs = weight.shape
        padded = nn.functional.pad(weight.detach(), (0, 0, 0, -outputs % _BLOCK))
        blocks = padded.reshape(-1, _BLOCK, inputs).mT.contiguous()
        super().__init__(weight, bias, lambda: blocks.mT.reshape(-1, inputs)[:outputs])
        self.register_buffer("blocks", blocks)
        self.register_buffer("start", torch.zeros(len(padded), dtype=torch.float32))
        self.start[:outputs] = 0 if bias is None else bias.detach()
        self.bfloat16, self.kernel = weight.dtype is torch.bfloat16, load_kernel()

    def forward(self, inputs: Float[Tensor, "*rows inputs"]) -> Float[Tensor, "*rows outputs"]:
        *shape, width = inputs.shape
        if width != self.in_features or not inputs.is_cpu:  # the kernel would read beyond them
            raise RuntimeError(f"A layer of {self.in_features} inputs on the CPU got {width} on {inputs.device}.")
        blocks, start = self._buffers["blocks"], self._buffers["start"]
        assert blocks is not None and start is not None
        if torch.compiler.is_exporting():
            sums = torch.ops.fdecode.blocked_product(
                inputs.reshape(-1, width).float(), blocks, start, self.out_features
            )
            return sums.view(*shape, self.out_features).to(inputs.dtype)
        rows = inputs.numel() // width
        if self.bfloat16 and rows >= _MANY_ROWS and _has_bfloat16_instructions():
            return nn.functional.linear(inputs, self.weight.restore(), self.bias)
        given = inputs.float().contiguous()
        sums = given.new_empty(*shape, self.out_features)
        pointers = given.data_ptr(), blocks.data_ptr(), start.data_ptr(), sums.data_ptr()
        self.kernel(*pointers, rows, width, self.out_features, self.bfloat16)
        return sums if given is inputs else sums.to(inputs.dtype)


def block(weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, "outputs"] | None) -> BlockedLinear | None:
    """The `Layout` that needs a compiler."""
    return BlockedLinear(weight, bias) if is_worth_laying_out(weight) else None


@functools.cache
def _has_bfloat16_instructions() -> bool:
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


@functools.cache
def load_kernel() -> Any:
    """Raises OSError if it cannot be built."""
    # Compiled programs find it among the process's global symbols.
    library = stored(
        "product.so", [_SOURCE.read_text(), _FLAGS], _build, lambda path: ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    )
    library.fdecode_product.argtypes = [*[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 3, ctypes.c_bool]
    return library.fdecode_product


def _build(path: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise OSError(f"there is no C++ compiler `{compiler[0]}`. Install g++ or clang, or name one in CXX")
    libraries = Path(torch.__file__).with_name("lib")
    command = [*compiler, *_FLAGS, _SOURCE, f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltorch_cpu", "-o", path]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"`{compiler[0]}` failed: {done.stderr.strip()[-300:]}")
