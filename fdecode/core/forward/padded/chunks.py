"""Split work that cannot be packed into several padded calls: by rows, and a long row in chunks."""

from collections.abc import Iterator

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.transfers import mirrored
from fdecode.core.forward.padded.call import run_padded
from fdecode.core.forward.padded.plan import plan_call
from fdecode.core.forward.rows import Chunk, run_apart
from fdecode.core.model.model import Model
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.ops.join import concat_rows
from fdecode.core.ops.rows import select_rows
from fdecode.core.ops.turns import first_tokens
from fdecode.core.state.host import host_copy
from fdecode.core.state.state import Result, State, with_results_of

# Another call has its own cost, so this much padding is free: in a call's new tokens, and in each row's past.
_FREE_QUERIES, _FREE_POSITIONS = 256, 2048


class CannotSplit(DecodeError):
    """The rows cannot run in parts as small as were asked for."""


def run_in_chunks(model: Model, state: State, version: WeightsVersion, chunk: Chunk) -> Result:
    """Rows of very different lengths run apart. A `chunk` that counts all rows is the user's, and must be kept."""
    state = state if chunk.by_row else _with_usable_cache(model, state)
    if state.batch_size > 1 and len(groups := list(_groups(host_copy(state), chunk))) > 1:
        return run_apart(lambda rows, _: run_in_chunks(model, rows, version, chunk), state, groups)
    while state.batch_size == 1 and (length := int(host_copy(state).length)) > chunk.size:
        if int(end := _next_end(state, chunk.size)) == length:
            break
        if (advanced := _advance(model, state, version, end)).cache is None:
            if chunk.by_row:
                break
            raise _cannot_split(state, chunk.size)
        state = advanced
    return run_padded(model, state, version)


def run_part(
    model: Model, state: State, version: WeightsVersion, limit: int, *, must_advance: bool
) -> tuple[list[Result], int]:
    """Run as much as fits in `limit` tokens, and say how many that were. If it `must_advance`, it may run more."""
    known = host_copy(state := _with_usable_cache(model, state))
    reused, end = _reused(known), _next_end(state, step := limit // state.batch_size)
    cost, block = state.batch_size * int((end - reused).max()), known.prompt.media_ends()
    if not step or (cost > limit and not must_advance):
        return [Result(None, state)], 0
    if torch.equal(end, known.length):
        return [run_padded(model, state, version)], cost
    end = end.minimum(known.length - 1 if block is None else block.maximum(known.length - 1))
    advanced = _with_usable_cache(model, _advance(model, state, version, end))
    if _reused(host_copy(advanced)).sum() > reused.sum():
        return [Result(None, advanced)], cost
    if must_advance:
        raise _cannot_split(state, limit)
    return [Result(None, state)], cost


def padded_tokens(state: State) -> int:
    """How many tokens one call would run, padding included."""
    known = host_copy(state)
    return state.batch_size * int((known.length - _reused(known)).max())


def _reused(state: State) -> Int[Tensor, "batch"]:
    """How many of each row's tokens the next call need not run."""
    return torch.zeros_like(state.new_length) if state.cache is None else state.cache.reusable(state.length - 1)


def _next_end(state: State, step: int) -> Int[Tensor, "batch"]:
    """On the host, how far each row gets by `step` more tokens. Those that must run together are not parted."""
    known, step = host_copy(state), step if state.cache is None else min(step, state.cache.kv.max_query_length())
    end = (_reused(known) + step).minimum(known.length)
    return end if (bound := known.prompt.media_ends()) is None else end.maximum(bound)


def _advance(model: Model, state: State, version: WeightsVersion, end: Int[Tensor, "batch"]) -> State:
    """The state with each row's first `end` tokens in its cache."""
    counts = (end - _reused(host_copy(state))).tolist()
    if len(set(counts)) == 1:
        return with_results_of(
            state, run_padded(model, first_tokens(state, mirrored(end, state.device)), version).state
        )
    # Rows that run unequally many tokens run apart, since a recurrent state cannot take padding back.
    rows = zip((select_rows(state, [row]) for row in range(state.batch_size)), end[:, None], counts, strict=True)
    rows = [_advance(model, row, version, own) if count else row for row, own, count in rows]
    return with_results_of(state, concat_rows(rows))


def _with_usable_cache(model: Model, state: State) -> State:
    """The state, without its cache if the next call could not go on from it."""
    if state.cache is None or plan_call(model, first_tokens(state, _reused(state) + 1)).kv is not None:
        return state
    return evolve(state, cache=None)


def _groups(state: State, chunk: Chunk) -> Iterator[list[int]]:
    lengths = state.length.tolist()
    missing = (state.length - _reused(state)).tolist()
    if state.cache is not None and not state.cache.kv.stores():  # then a row's past may cost nothing
        lengths = missing
    if state.cache is not None and max(missing) > state.cache.kv.max_query_length():
        missing = lengths = state.length.tolist()
    group: list[int] = []
    query = width = needed = 0
    for row in sorted(range(len(lengths)), key=lambda row: -missing[row] * lengths[row]):
        query, width, needed = max(query, missing[row]), max(width, lengths[row]), needed + missing[row]
        padded = query * (len(group) + 1)
        wasteful = padded > 1.25 * needed + _FREE_QUERIES or width > 4 * lengths[row] + _FREE_POSITIONS
        if group and (wasteful or (query if chunk.by_row else padded) > chunk.size):
            yield sorted(group)
            group, query, width, needed = [], missing[row], lengths[row], missing[row]
        group.append(row)
    yield sorted(group)


def _cannot_split(state: State, limit: int) -> DecodeError:
    return CannotSplit(
        f"These rows cannot run in parts of {limit} tokens: the model keeps no cache, or none for rows of unequal "
        f"lengths. The longest has {int(state.length.max())}. Raise `chunk` or `max_tokens`, or give each row a state."
    )
