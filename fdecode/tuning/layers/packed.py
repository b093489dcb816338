"""Linear layers whose weights are laid out once for oneDNN's kernels, where those are the faster ones."""

import ctypes
import functools

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.base.torch_internals import onednn
from fdecode.tuning.layers.linear import LaidOutLinear, is_worth_laying_out
from fdecode.tuning.layers.trial import faster_kind

_BATCH_HINT = 8  # a layout chosen for one row is slow for several; this one is as fast for one
_BLOCK = 64


class PackedLinear(LaidOutLinear):
    def __init__(self, weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, "outputs"] | None) -> None:
        packed = onednn.pack(weight.detach().contiguous(), _BATCH_HINT)
        super().__init__(weight, bias, packed.to_dense)
        self.packed, self.kernel = packed, onednn.linear()

    def forward(self, inputs: Float[Tensor, "*rows inputs"]) -> Float[Tensor, "*rows outputs"]:
        return self.kernel(inputs, self.packed, self.bias, "none", [], "")


class BaggedLinear(PackedLinear):
    """One row's matmul is a weighted sum of the packed weight's lines, which `embedding_bag` may read faster."""

    def __init__(self, weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, "outputs"] | None) -> None:
        super().__init__(weight, bias)
        self.blocks, self.lines = -(-self.out_features // _BLOCK), _lines_of(self.packed, weight)
        if self.lines is not None:
            self.indices, self.offsets = _bags(self.blocks, self.in_features)

    def forward(self, inputs: Float[Tensor, "*rows inputs"]) -> Float[Tensor, "*rows outputs"]:
        *shape, width = inputs.shape
        if self.lines is None or inputs.numel() != width or inputs.dtype is not torch.float32:
            return super().forward(inputs)
        scales = inputs.expand(self.blocks, *shape, width).reshape(-1)
        sums = torch.embedding_bag(self.lines, self.indices, self.offsets, False, 0, False, scales, True)[0]
        sums = sums.as_strided((*shape, self.out_features), (*[self.out_features] * len(shape), 1))
        return sums if self.bias is None else sums.add_(self.bias)


def _lines_of(packed: object, weight: Float[Tensor, "outputs inputs"]) -> Float[Tensor, "lines block"] | None:
    """A view of the packed weight's memory, if oneDNN has laid it out as `[outputs / 64, inputs, 64]`."""
    (outputs, inputs), (address, size) = weight.shape, onednn.memory(packed)
    if weight.dtype is not torch.float32 or size != -(-outputs // _BLOCK) * _BLOCK * inputs * 4:
        return None
    memory = (ctypes.c_char * size).from_address(address)
    memory.owner = packed  # pyright: ignore[reportAttributeAccessIssue]
    blocks = torch.frombuffer(memory, dtype=torch.float32).view(-1, inputs, _BLOCK)
    pairs = zip(blocks, weight.split(_BLOCK), strict=True)
    fits = all(torch.equal(block.T[: len(rows)], rows) for block, rows in pairs)
    return blocks.view(-1, _BLOCK) if fits else None


@functools.cache
def _bags(blocks: int, inputs: int) -> tuple[Int[Tensor, "lines"], Int[Tensor, "bounds"]]:
    return torch.arange(blocks * inputs, dtype=torch.int32), torch.arange(blocks + 1, dtype=torch.int32) * inputs


def pack(weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, "outputs"] | None) -> PackedLinear | None:
    """The `Layout` that needs no compiler."""
    fits = is_worth_laying_out(weight) and weight.dtype in (torch.float32, torch.bfloat16)
    kinds = _working_kinds(weight.dtype) if fits else ()
    kind = faster_kind(kinds, weight) if kinds else None
    return None if kind is None else kind(weight, bias)


@functools.cache
def _working_kinds(dtype: torch.dtype) -> tuple[type[PackedLinear], ...]:
    """The operators are private to torch, and depend on its build and on the processor: try them."""
    return tuple(kind for kind in (PackedLinear, BaggedLinear) if _works(kind, dtype))


def _works(kind: type[PackedLinear], dtype: torch.dtype) -> bool:
    weight = torch.arange(6, dtype=dtype).reshape(3, 2)
    try:
        return torch.equal(kind(weight, None)(weight), weight @ weight.T)
    except (AttributeError, RuntimeError):
        return False
