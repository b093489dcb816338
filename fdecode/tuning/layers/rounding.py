"""Round weights to small integers, with a scale for each group of them.

A weight is first brought into a form that rounds better, and a layer's inputs get the opposite change:

- At 4 bits the error is in the weights. Their columns are scaled to one size, so that a large column does not leave
  the others in its group with a step or two.
- At 8 bits it is mostly in the inputs, which are rounded too, and of which a few are far larger than the rest. A
  Hadamard transform spreads those over their group. Fixed, mixed signs keep it from gathering a group of equal inputs.
"""

import functools
from typing import NamedTuple

import torch
from jaxtyping import BFloat16, Float, Float32, UInt8
from torch import Tensor, nn

from fdecode.tuning.native.kernels import GROUP

# At 4 bits, each of these is tried as the size of a group's largest weight, in steps. Past 8 that one is clipped.
_PEAKS = (8.0, 7.3, 8.7)
_SIGNS = 0x9E3779B9  # a bit for each input of a group, in no pattern


class Rounded(NamedTuple):
    """A weight is `(code - 2 ** (bits - 1)) * scale`."""

    codes: UInt8[Tensor, "*groups size"]
    scales: BFloat16[Tensor, "*groups 1"]


def input_scales(weight: Float[Tensor, "outputs inputs"], bits: int) -> Float32[Tensor, "groups size"]:
    """What a layer's inputs are multiplied by, and its weight's columns divided by."""
    if bits == 8:
        signs = torch.tensor([_SIGNS >> bit & 1 or -1 for bit in range(GROUP)], dtype=torch.float32, device="cpu")
        return signs.repeat(-(-weight.shape[1] // GROUP), 1)
    sizes = sum(rows.float().square().sum(0) for rows in weight.split(256)) ** 0.5
    sizes = (sizes / sizes.mean()).nan_to_num(1, 1).clamp(min=2**-8)  # pyright: ignore[reportAttributeAccessIssue]
    return nn.functional.pad(sizes, (0, -len(sizes) % GROUP), value=1).view(-1, GROUP)


def rotated(
    groups: Float[Tensor, "*groups size"], bits: int, *, backwards: bool = False
) -> Float32[Tensor, "*groups size"]:
    """The groups after their Hadamard transform, if they have one at so many bits, or after its inverse."""
    return groups.float() @ (_hadamard() / GROUP if backwards else _hadamard()) if bits == 8 else groups.float()


@functools.cache
def _hadamard() -> Float32[Tensor, "size size"]:
    signs = [[(-1) ** (row & column).bit_count() for column in range(GROUP)] for row in range(GROUP)]
    return torch.tensor(signs, dtype=torch.float32, device="cpu")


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
