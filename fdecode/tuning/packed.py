"""Linear layers whose weights are laid out once for oneDNN's kernels."""

from __future__ import annotations

import functools
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils import _pytree

_BATCH_HINT = 8  # a layout chosen for one row is slow for several; this one is as fast for one
_SMALLEST = 2**16  # under this many weights, the call costs more than the kernel saves


class PackedLinear(nn.Module):
    """`nn.Linear` for inference on a CPU."""

    def __init__(self, weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, "outputs"] | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _BATCH_HINT)
        self.bias = None if bias is None else bias.detach().clone()
        self.weight = LazyWeight(self.packed, slice(0, len(weight)))
        self.kernel = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, inputs: Float[Tensor, "*rows inputs"]) -> Float[Tensor, "*rows outputs"]:
        return self.kernel(inputs, self.packed, self.bias, "none", [], "")

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedLinear:
        return self  # it never changes, and packed tensors cannot be copied


class LazyWeight(Tensor):
    """Some models ask a layer's weight for its type, and a few compute with it. Only those pay for an unpacked copy."""

    packed: Tensor
    rows: slice
    __torch_function__ = torch._C._disabled_torch_function_impl  # pyright: ignore[reportAssignmentType]

    def __new__(cls, packed: Float[Tensor, "outputs inputs"], rows: slice) -> Any:
        weight = Tensor._make_wrapper_subclass(cls, (rows.stop - rows.start, packed.shape[1]), dtype=packed.dtype)
        weight.packed, weight.rows = packed, rows
        return weight

    @functools.cached_property
    def dense(self) -> Float[Tensor, "outputs inputs"]:
        return self.packed.to_dense()[self.rows]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # pyright: ignore
        args, kwargs = _pytree.tree_map_only(cls, lambda weight: weight.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


def pack(weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, "outputs"] | None) -> PackedLinear | None:
    """The packed layer, or None where the default kernel should stay."""
    plain = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu
    return PackedLinear(weight, bias) if plain and weight.numel() >= _SMALLEST and _can_pack(weight.dtype) else None


def pack_linear(layer: nn.Module) -> nn.Module | None:
    """The tuning rule for `nn.Linear`. A subclass may compute anything, so it is left alone."""
    return pack(layer.weight, layer.bias) if type(layer) is nn.Linear else None


@functools.cache
def _can_pack(dtype: torch.dtype) -> bool:
    """The operators are private to torch, and depend on its build and on the processor: try them."""
    if dtype not in (torch.float32, torch.bfloat16):
        return False
    weight = torch.arange(6, dtype=dtype).reshape(3, 2)
    try:
        return torch.equal(PackedLinear(weight, None)(weight), weight @ weight.T)
    except (AttributeError, RuntimeError):
        return False
