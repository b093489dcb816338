"""Reorder, drop and repeat rows."""

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.convert import TensorLike, as_integers, as_tensor
from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve, take_rows
from fdecode.core.base.tracing import is_readable, is_traced, on_host
from fdecode.core.base.transfers import CPU, fetch, mirrored, send
from fdecode.core.ops.noise import selected_keys
from fdecode.core.state.prompt import Prompt
from fdecode.core.state.state import State, check_state

_PER_ROW = ("new_ids", "new_length", "max_new_tokens", "finish_reason", "record", "extras", "logits")


def select_rows(state: State, rows: TensorLike, *, keep_keys: bool = False) -> State:
    """The given rows, by indices or a bool mask, with their caches.

    Copies of a row get fresh random keys, and so sample independently. With `keep_keys` they all draw alike.

    >>> fd.select_rows(fd.init(counter, [[1], [2]], max_new_tokens=1), [1, 1, 0]).ids.tolist()
    [[2], [2], [1]]
    """
    check_state(state)
    rows = _as_indices(rows, state.batch_size, state.device if is_traced() else CPU)
    rows = mirrored(rows, state.device)
    return _selected(state, rows, state.prompt.select(rows), keep_keys)


def select_among(state: State, picks: TensorLike, *, keep_keys: bool = False) -> State:
    """`select_rows` within equal groups of adjacent rows. `picks` is `[groups, n]`, and counts from each group's first.

    Where each group has copies of one prompt, as beams do, it does not wait for an accelerator. So picks that are on
    one are not checked, and those out of range count as the nearest.

    >>> state = fd.append(fd.init(counter, [[0], [0], [5], [5]], max_new_tokens=1), [1, 2, 6, 7])
    >>> fd.extend.select_among(state, [[1], [0]]).ids.tolist()
    [[0, 2], [5, 6]]
    """
    check_state(state)
    picks = as_integers(picks, "picks", None if isinstance(picks, Tensor) else CPU)
    if picks.ndim != 2 or not 0 < picks.shape[0] <= state.batch_size or state.batch_size % picks.shape[0]:
        raise DecodeError(
            f"`picks` must be [groups, n] for equal groups of {state.batch_size} rows, got {[*picks.shape]}."
        )
    groups, size = picks.shape[0], state.batch_size // picks.shape[0]
    inside = picks.clamp(0, size - 1)
    if on_host(picks) and not torch.equal(inside, picks):
        raise DecodeError(f"`picks` holds {int(picks[inside != picks][0])}, but a group has {size} rows.")
    rows = alike = (send(inside, state.device) + size * torch.arange(groups, device=state.device)[:, None]).flatten()
    if not is_traced() and not rows.is_cpu and not fetch(state.prompt.origin).view(groups, size).diff().any():
        alike = mirrored(torch.arange(groups, device=CPU).repeat_interleave(picks.shape[1]) * size, state.device)
    return _selected(state, rows, state.prompt.select(alike), keep_keys)


def _selected(state: State, rows: Int[Tensor, "rows"], prompt: Prompt, keep_keys: bool) -> State:
    if not isinstance(keep_keys, bool):
        raise DecodeError(f"`keep_keys` must be True or False, for all rows; got {keep_keys!r}.")
    return evolve(
        state,
        **take_rows({name: getattr(state, name) for name in _PER_ROW}, rows),
        prompt=prompt,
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
