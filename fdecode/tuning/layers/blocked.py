"""Linear layers for the kernel in `native/matmul.cpp`."""

import ctypes
import functools
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor, nn

from fdecode.tuning.layers.linear import LaidOutLinear, is_worth_laying_out
from fdecode.tuning.native.build import load_kernels

_BLOCK = 64
_MANY_ROWS = 128  # with this many, the work is bound by arithmetic, for which torch has bfloat16 instructions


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
        self.register_buffer("start", weight.new_zeros(len(padded), dtype=torch.float32))
        self.start[:outputs] = 0 if bias is None else bias.detach()
        self.is_bfloat16, self.kernel = weight.dtype is torch.bfloat16, _kernel()

    def forward(self, inputs: Float[Tensor, "*rows inputs"]) -> Float[Tensor, "*rows outputs"]:
        *shape, width = inputs.shape
        if width != self.in_features or not inputs.is_cpu:  # the kernel would read beyond them
            raise RuntimeError(f"A layer of {self.in_features} inputs on the CPU got {width} on {inputs.device}.")
        blocks, start, given = self.blocks, self.start, inputs.float().contiguous()
        rows = inputs.numel() // width
        if self.is_bfloat16 and rows >= _MANY_ROWS and _has_bfloat16_instructions():
            return nn.functional.linear(inputs, self.weight.restore(), self.bias)
        sums = given.new_empty(*shape, self.out_features)
        pointers = given.data_ptr(), blocks.data_ptr(), start.data_ptr(), sums.data_ptr()
        self.kernel(*pointers, rows, width, self.out_features, self.is_bfloat16)
        return sums if given is inputs else sums.to(inputs.dtype)


def block(weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, "outputs"] | None) -> BlockedLinear | None:
    """The `Layout` that needs a compiler."""
    return BlockedLinear(weight, bias) if is_worth_laying_out(weight) else None


@functools.cache
def _has_bfloat16_instructions() -> bool:
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


@functools.cache
def _kernel() -> Callable[..., int]:
    kernel = load_kernels().fdecode_matmul
    kernel.argtypes = [*[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 3, ctypes.c_bool]
    return kernel
