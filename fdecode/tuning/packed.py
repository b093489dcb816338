"""Linear layers whose weights are laid out once for oneDNN's kernels, where those are the faster ones."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from fdecode.tuning.linear import LaidOutLinear, is_worth_laying_out

_BATCH_HINT = 8  # a layout chosen for one row is slow for several; this one is as fast for one
_TRIAL_WEIGHTS = 2**23  # too many for a core's caches, as a model's are
_TRIAL_ROUNDS = 5
_NOISE = 1.15  # times that differ by less count as equal


class PackedLinear(LaidOutLinear):
    def __init__(self, weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, "outputs"] | None) -> None:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _BATCH_HINT)
        super().__init__(weight, bias, packed.to_dense)
        self.packed, self.kernel = packed, torch.ops.mkldnn._linear_pointwise.default

    def forward(self, inputs: Float[Tensor, "*rows inputs"]) -> Float[Tensor, "*rows outputs"]:
        return self.kernel(inputs, self.packed, self.bias, "none", [], "")


def pack(weight: Float[Tensor, "outputs inputs"], bias: Float[Tensor, "outputs"] | None) -> PackedLinear | None:
    """The `Layout` that needs no compiler."""
    if not is_worth_laying_out(weight) or not _can_pack(weight.dtype):
        return None
    outputs, inputs = weight.shape
    tried = min(outputs, max(1, _TRIAL_WEIGHTS // inputs))
    return PackedLinear(weight, bias) if _is_faster(tried, inputs, weight.dtype, weight.is_contiguous()) else None


@functools.cache
def _can_pack(dtype: torch.dtype) -> bool:
    """The operators are private to torch, and depend on its build and on the processor: try them."""
    weight = torch.arange(6, dtype=dtype).reshape(3, 2)
    try:
        return torch.equal(PackedLinear(weight, None)(weight), weight @ weight.T)
    except (AttributeError, RuntimeError):
        return False


@functools.cache
def _is_faster(outputs: int, inputs: int, dtype: torch.dtype, by_rows: bool) -> bool:
    """Time both kernels on this processor. Packing must win at one row or at eight, and lose at neither."""
    like = torch.empty(outputs, inputs, dtype=dtype) if by_rows else torch.empty(inputs, outputs, dtype=dtype).T
    weights = [torch.ones_like(like) for _ in range(min(64, max(1, _TRIAL_WEIGHTS // like.numel())))]
    default = [functools.partial(nn.functional.linear, weight=weight) for weight in weights]
    packed = [PackedLinear(weight, None).forward for weight in weights]
    gains = [_gain(default, packed, torch.ones(rows, inputs, dtype=dtype)) for rows in (1, 8)]
    return max(gains) > _NOISE and min(gains) > 1 / _NOISE


def _gain(
    old: Sequence[Callable[..., Any]], new: Sequence[Callable[..., Any]], inputs: Float[Tensor, "rows inputs"]
) -> float:
    """The best time of the old layers over that of the new, from interleaved rounds."""

    def seconds(layers: Sequence[Callable[..., Any]]) -> float:
        started = time.perf_counter()
        for layer in layers:
            layer(inputs)
        return time.perf_counter() - started

    before, after = zip(*((seconds(old), seconds(new)) for _ in range(_TRIAL_ROUNDS)), strict=True)
    return min(before) / min(after)
