"""Round weights to small integers, with a scale for each group of them."""

from typing import NamedTuple

import torch
from jaxtyping import BFloat16, Float, Float32, UInt8
from torch import Tensor

# At 4 bits, each of these is tried as the size of a group's largest weight, in steps. Past 8 that one is clipped.
_PEAKS = (8.0, 7.3, 8.7)


class Rounded(NamedTuple):
    """A weight is `(code - 2 ** (bits - 1)) * scale`."""

    codes: UInt8[Tensor, "*groups size"]
    scales: BFloat16[Tensor, "*groups 1"]


def round_groups(groups: Float[Tensor, "*groups size"], bits: int) -> Rounded:
    groups, zero = groups.float(), 2 ** (bits - 1)
    scales = (groups.abs().amax(-1, keepdim=True) / 127 if bits == 8 else _best_scales(groups)).bfloat16()
    return Rounded(_steps(groups, scales.float(), zero).add_(zero).to(torch.int32).to(torch.uint8), scales)


def _steps(
    groups: Float32[Tensor, "*groups size"], scales: Float32[Tensor, "*groups 1"], zero: int
) -> Float32[Tensor, "*groups size"]:
    inverse = scales.reciprocal().nan_to_num_(posinf=0, neginf=0)  # a group may be all zeros
    return (groups * inverse).round_().clamp_(-zero, zero - 1)


def _best_scales(groups: Float32[Tensor, "*groups size"]) -> Float32[Tensor, "*groups 1"]:
    """Of a few roundings, each with its least-squares scale, the scale of the one with the least error."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    peak = torch.where(high > -low, high, low)  # it becomes negative, since there is one more step on that side
    best, most = torch.zeros_like(peak), torch.zeros_like(peak)
    for size in _PEAKS:
        steps = _steps(groups, peak / -size, 8)
        overlap = (steps * groups).sum(-1, keepdim=True)
        scales = overlap / steps.square_().sum(-1, keepdim=True).clamp_(min=1)
        explained = scales * overlap
        best, most = best.where(explained <= most, scales), most.maximum(explained)
    return best
