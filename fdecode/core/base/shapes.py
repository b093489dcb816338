"""Padding, aligning and resizing of batch-first tensors."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.tracing import is_readable, is_traced
from fdecode.core.base.transfers import fetch


def resize_mask(mask: Shaped[Tensor, "batch old"], length: int) -> Shaped[Tensor, "batch new"]:
    """Crop a mask on the right, or extend it with True.

    >>> fd.resize_mask(torch.tensor([[False, True]]), 3).tolist()
    [[False, True, True]]
    """
    _check_resize("mask", mask.shape, length)
    return torch.constant_pad_nd(mask, (0, length - mask.shape[1]), True)


def resize_token_type_ids(types: Int[Tensor, "batch old"], length: int) -> Int[Tensor, "batch new"]:
    """Crop token types on the right, or extend each row with its last type.

    >>> fd.resize_token_type_ids(torch.tensor([[0, 1]]), 3).tolist()
    [[0, 1, 1]]
    """
    _check_resize("types", types.shape, length)
    if types.shape[1] == 0 and length > 0:
        raise DecodeError("`types` has no columns, so it has no last type to repeat. Give at least one.")
    return types[:, torch.arange(length, device=types.device).clamp(max=types.shape[1] - 1)]


def _check_resize(name: str, shape: torch.Size, length: int) -> None:
    if len(shape) != 2 or length < 0:
        raise DecodeError(f"`{name}` must be [batch, length] and `length` at least 0, got {list(shape)} and {length}.")


def first_columns(counts: Int[Tensor, "batch"], width: int) -> Bool[Tensor, "batch width"]:
    """The mask of left-aligned rows."""
    return torch.arange(width, device=counts.device) < counts[:, None]


def last_columns(counts: Int[Tensor, "batch"], width: int) -> Bool[Tensor, "batch width"]:
    """The mask of right-aligned rows."""
    return torch.arange(width, device=counts.device) >= width - counts[:, None]


def take_columns(
    values: Shaped[Tensor, "batch width *rest"], columns: Int[Tensor, "batch n"]
) -> Shaped[Tensor, "batch n *rest"]:
    """Gather different columns from each row. An index out of range reads the nearest edge, so the caller masks it."""
    rows = torch.arange(values.shape[0], device=columns.device)[:, None]
    return values[rows, columns.clamp(min=0).clamp(max=values.shape[1] - 1)]


def align_left(
    values: Shaped[Tensor, "batch width *rest"], mask: Bool[Tensor, "batch width"]
) -> Shaped[Tensor, "batch longest *rest"]:
    """Close each row's gaps towards the left, and drop the columns that no row needs, if the mask can be read.

    [[_, 5, _, 6],      [[5, 6],
     [_, _, 7, _]]  ->   [7, _]]
    """
    order = (~mask).argsort(dim=1, stable=True)
    return take_columns(values, order[:, : int(mask.sum(1).max())] if is_readable(mask) else order)


def align_right(
    values: Shaped[Tensor, "batch width *rest"], mask: Bool[Tensor, "batch width"]
) -> Shaped[Tensor, "batch longest *rest"]:
    """The mirror image of `align_left`."""
    return align_left(values.flip(1), mask.flip(1)).flip(1)


def common_prefix(
    first: Int[Tensor, "batch _"], second: Int[Tensor, "batch _"], limit: Int[Tensor, "batch"]
) -> Int[Tensor, "batch"]:
    """How many leading tokens each pair of rows shares, up to `limit`."""
    width = min(first.shape[1], second.shape[1])
    return (first[:, :width] == second[:, :width]).cumprod(1).sum(1).minimum(limit)


def stack_padded(
    parts: Sequence[Shaped[Tensor, "..."]], *, left: bool = False, filler: float = 0
) -> Shaped[Tensor, "..."]:
    """Join along the batch, after padding every other axis to its longest."""
    longest = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    padded = []
    for part in parts:
        missing = [most - size for most, size in zip(longest, part.shape[1:], strict=True)]
        sides = [side for count in reversed(missing) for side in ((count, 0) if left else (0, count))]
        padded.append(torch.constant_pad_nd(part, sides, filler) if any(missing) else part)
    return torch.cat(padded)


def only_swaps_copies(origin: Int[Tensor, "batch"], rows: Int[Tensor, "rows"]) -> bool:
    """Whether selecting `rows` only swaps copies of one row, as beams do. `origin` is equal among copies."""
    if origin.shape[0] != rows.shape[0] or is_traced():
        return False
    origin = fetch(origin)
    return torch.equal(origin[fetch(rows)], origin)
