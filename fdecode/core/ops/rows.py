"""Reorder, drop and repeat rows."""

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.convert import TensorLike, as_integers, as_tensor
from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve, take_rows
from fdecode.core.base.tracing import is_readable
from fdecode.core.ops.noise import selected_keys
from fdecode.core.state.state import State, check_state

_PER_ROW = ("new_ids", "new_length", "max_new_tokens", "finish_reason", "record", "extras", "logits")


def select_rows(state: State, rows: TensorLike, *, keep_keys: bool = False) -> State:
    """The given rows, by indices or a bool mask, with their caches.

    Copies of a row get fresh random keys, and so sample independently. With `keep_keys` they all draw alike.

    >>> fd.select_rows(fd.init(counter, [[1], [2]], max_new_tokens=1), [1, 1, 0]).ids.tolist()
    [[2], [2], [1]]
    """
    check_state(state)
    if not isinstance(keep_keys, bool):
        raise DecodeError(f"`keep_keys` must be True or False, for all rows; got {keep_keys!r}.")
    rows = _as_indices(rows, state.batch_size, state.device)
    return evolve(
        state,
        **take_rows({name: getattr(state, name) for name in _PER_ROW}, rows),
        prompt=state.prompt.select(rows),
        key=state.key.index_select(0, rows) if keep_keys else selected_keys(state.key, rows),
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
