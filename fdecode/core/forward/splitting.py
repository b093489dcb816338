"""Split work that cannot be packed into several `[batch, n]` calls: by rows, and a long row in chunks."""

from collections.abc import Iterator

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.transfers import fetch
from fdecode.core.forward.apart import run_apart
from fdecode.core.forward.dense import run_dense
from fdecode.core.forward.packed import Result
from fdecode.core.forward.packed_calls import Chunk
from fdecode.core.forward.plan import plan_call
from fdecode.core.model.model import Model
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.ops.turns import first_tokens
from fdecode.core.state.host import host_copy
from fdecode.core.state.state import State

# Another call has its own cost, so this much padding is free: in a call's new tokens, and in each row's past.
_FREE_QUERIES, _FREE_POSITIONS = 256, 2048


def run_split(model: Model, state: State, version: WeightsVersion, chunk: Chunk) -> Result:
    """Rows of very different lengths run apart. A `chunk` that counts all rows is the user's, and must be kept."""
    state = state if chunk.by_row else with_usable_cache(model, state)
    if state.batch_size == 1 or len(groups := list(_groups(host_copy(state), chunk))) == 1:
        return _run_in_chunks(model, state, version, chunk)
    return Result(*run_apart(lambda rows, _: _run_in_chunks(model, rows, version, chunk), state, groups))


def reused_lengths(state: State) -> Int[Tensor, "batch"]:
    """How many of each row's tokens the next `[batch, n]` call need not run."""
    return torch.zeros_like(state.new_length) if state.cache is None else state.cache.reusable(state.length - 1)


def with_usable_cache(model: Model, state: State) -> State:
    """The state, without its cache if the next call could not go on from it."""
    if state.cache is None or plan_call(model, first_tokens(state, reused_lengths(state) + 1)).kv is not None:
        return state
    return evolve(state, cache=None)


def _groups(state: State, chunk: Chunk) -> Iterator[list[int]]:
    lengths = state.length.tolist()
    missing = (state.length - reused_lengths(state)).tolist()
    if state.cache is not None and not state.cache.kv.is_pooled():  # then a row's past may cost nothing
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


def _run_in_chunks(model: Model, state: State, version: WeightsVersion, chunk: Chunk) -> Result:
    if state.batch_size == 1 and not chunk.by_row:
        state = with_usable_cache(model, state)
    while state.batch_size == 1 and (length := int(host_copy(state).length)) > chunk.size:
        step = chunk.size if state.cache is None else min(chunk.size, state.cache.kv.max_query_length())
        block = 0 if state.prompt.block_length is None else int(fetch(state.prompt.block_length))
        if (end := max(block, step + (0 if state.cache is None else int(fetch(state.cache.cached_length))))) >= length:
            break
        if (advanced := advance(model, state, version, state.new_length.new_tensor([end]))).cache is None:
            if chunk.by_row:
                break
            raise no_cache_error(state, chunk.size)
        state = advanced
    return Result(*run_dense(model, state, version))


def advance(model: Model, state: State, version: WeightsVersion, end: Int[Tensor, "batch"]) -> State:
    """The state with each row's first `end` tokens in its cache."""
    cache = run_dense(model, first_tokens(state, end), version)[1].cache
    return evolve(state, cache=cache and evolve(cache, pending=None))


class CannotSplit(DecodeError):
    """The rows cannot run in parts as small as were asked for."""


def no_cache_error(state: State, limit: int) -> DecodeError:
    return CannotSplit(
        f"These rows cannot run in parts of {limit} tokens: the model keeps no cache, or none for rows of unequal "
        f"lengths. The longest has {int(state.length.max())}. Raise `chunk` or `max_tokens`, or give each row a state."
    )
