"""Turn what users pass (lists, arrays, tensors of any integer type) into clean tensors, or refuse it by name."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias, runtime_checkable

import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.shapes import first_columns
from fdecode.core.base.tracing import is_readable


@runtime_checkable
class SupportsArray(Protocol):
    def __array__(self) -> np.ndarray: ...


TensorLike: TypeAlias = Tensor | SupportsArray | int | float | Sequence[object]
"""A tensor, an array, a number or nested lists. The function that takes one checks its shape."""


def as_tensor(value: object, name: str, device: torch.device | None) -> Shaped[Tensor, "..."]:
    if isinstance(value, Tensor):
        return value.to(device)
    try:
        if isinstance(value, range):
            value = list(value)
        elif to_array := getattr(value, "__array__", None):
            value = to_array().copy()  # the caller keeps its array, which may be read-only or reversed
        return torch.as_tensor(value, device=device)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        advice = " Tokenize text first." if "str" in str(error) else ""
        raise DecodeError(f"`{name}` must be a tensor, an array or a list of numbers ({error}).{advice}") from None


def as_integers(value: object, name: str, device: torch.device | None = None) -> Int[Tensor, "..."]:
    """The argument `name`, a `TensorLike`, as an int64 tensor. Anything else is a `DecodeError`.

    >>> fd.extend.as_integers(range(3), "rows")
    tensor([0, 1, 2])
    """
    tensor = as_tensor(value, name, device)
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool):
        raise DecodeError(f"`{name}` must hold integers, got {tensor.dtype}.")
    return tensor.long()


def as_mask(value: object, name: str, like: Shaped[Tensor, "batch width"]) -> Bool[Tensor, "batch width"]:
    mask = as_tensor(value, name, like.device)
    mask = mask[None] if mask.ndim == 1 else mask
    if mask.shape != like.shape:
        raise DecodeError(f"`{name}` has shape {list(mask.shape)}, but must be {list(like.shape)} like the tokens.")
    if mask.dtype != torch.bool and is_readable(mask) and ((mask != 0) & (mask != 1)).any():
        raise DecodeError(f"`{name}` must hold only 0 and 1 (or False and True), with 1 for a token that counts.")
    return mask.bool()


def as_token_rows(
    value: object, name: str, device: torch.device
) -> tuple[Int[Tensor, "batch width"], Bool[Tensor, "batch width"] | None]:
    """Rows of ids, with a mask if they came as lists of unequal lengths. A flat sequence is one row."""
    if isinstance(value, list | tuple) and value and all(_is_row(row) for row in value):
        rows = [as_integers(row, name, device) for row in value]
        if all(row.ndim == 1 for row in rows):
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
            mask = first_columns(torch.tensor([len(row) for row in rows], device=device), ids.shape[1])
            return ids, None if mask.all() else mask
    ids = as_integers(value, name, device)
    if ids.ndim not in (1, 2) or (ids.ndim == 2 and len(ids) == 0):
        raise DecodeError(f"`{name}` must be [batch, length] with at least one row, got shape {list(ids.shape)}.")
    return torch.atleast_2d(ids), None


def _is_row(value: object) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1


def as_counts(value: object, name: str, batch: int, device: torch.device) -> Int[Tensor, "batch"]:
    """One count for all rows, or one for each."""
    counts = as_integers(value, name, device)
    if counts.ndim > 1 or (counts.ndim == 1 and counts.shape[0] != batch):
        raise DecodeError(f"`{name}` must be one integer, or one for each of {batch} rows; got {list(counts.shape)}.")
    if is_readable(counts) and (counts < 0).any():
        raise DecodeError(f"`{name}` must be at least 0, got {int(counts.min())}.")
    return counts.expand(batch).clone(memory_format=torch.contiguous_format)


def check_vocabulary(ids: Int[Tensor, "..."], name: str, vocab_size: int) -> None:
    outside = (ids < 0) | (ids >= vocab_size)
    if is_readable(outside) and outside.any():
        raise DecodeError(
            f"`{name}` holds id {int(ids[outside][0])}, outside the model's vocabulary of {vocab_size} tokens. "
            "Use the model's own tokenizer."
        )
