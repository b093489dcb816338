"""Reorder, drop and repeat rows, and attach the user's own tensors to them."""

from __future__ import annotations

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.convert import TensorLike, as_integers, as_tensor
from fdecode.core.errors import DecodeError
from fdecode.core.noise import selected_keys
from fdecode.core.state import State, check_state
from fdecode.core.tracing import is_readable
from fdecode.core.tree import evolve, take_rows

_PER_ROW = ("new_ids", "new_length", "max_new_tokens", "finish_reason", "record", "extras", "logits")


def select_rows(state: State, rows: TensorLike) -> State:
    """The given rows, by indices or a bool mask, with their caches. Copies of a row sample independently.

    >>> fd.select_rows(fd.init(counter, [[1], [2]], max_new_tokens=1), [1, 1, 0]).ids.tolist()
    [[2], [2], [1]]
    """
    check_state(state)
    rows = _as_indices(rows, state.batch_size, state.new_length.device)
    return evolve(
        state,
        **take_rows({name: getattr(state, name) for name in _PER_ROW}, rows),
        prompt=state.prompt.select(rows),
        key=selected_keys(state.key, rows),
        cache=None if state.cache is None else state.cache.select(rows),
    )


def _as_indices(rows: TensorLike, batch: int, device: torch.device) -> Int[Tensor, "rows"]:
    rows = as_tensor(rows, "rows", device)
    if rows.ndim != 1:
        raise DecodeError(f"`rows` must be a list of indices or a bool mask, got shape {list(rows.shape)}.")
    if rows.dtype == torch.bool:
        if rows.shape[0] != batch:
            raise DecodeError(f"`rows` is a mask of {rows.shape[0]} entries, but the state has {batch} rows.")
        return rows.nonzero().flatten()
    rows = as_integers(rows, "rows", device)
    outside = (rows < -batch) | (rows >= batch)
    if is_readable(rows) and outside.any():
        raise DecodeError(f"`rows` holds {int(rows[outside][0])}, but the state has {batch} rows.")
    return rows.where(rows >= 0, rows + batch)


def with_extras(state: State, /, **tensors: TensorLike) -> State:
    """Set entries of `extras`: batch-first tensors that follow their rows. None removes an entry.

    >>> state = fd.with_extras(fd.init(counter, [[1], [2]], max_new_tokens=1), reward=[0.5, 1.0])
    >>> fd.select_rows(state, [1]).extras["reward"].tolist()
    [1.0]
    """
    check_state(state)
    extras = dict(state.extras)
    for name, value in tensors.items():
        if value is None:
            extras.pop(name, None)
            continue
        extras[name] = tensor = as_tensor(value, name, state.new_length.device).clone()
        if tensor.ndim == 0 or tensor.shape[0] != state.batch_size:
            raise DecodeError(
                f"`{name}` must have one entry for each of {state.batch_size} rows, got {list(tensor.shape)}."
            )
    return evolve(state, extras=extras)
