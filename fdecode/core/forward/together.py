"""Run many states in one model call."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.errors import DecodeError, check_count
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import is_traced, require_values
from fdecode.core.cache.cache import UNLIMITED
from fdecode.core.forward.dense import run_dense
from fdecode.core.forward.encoder import ensure_encoded
from fdecode.core.forward.forward import (
    check_pair,
    forward,
    freedom_of,
    in_grad_mode,
    quick_operators,
    with_next_logits,
    without_stale_logits,
)
from fdecode.core.forward.members import combined_logits, members_of, with_members
from fdecode.core.forward.packed import default_chunk, is_packable, open_jobs, run_packed
from fdecode.core.forward.packed_calls import Chunk
from fdecode.core.forward.packing import pack
from fdecode.core.forward.rescaled import is_rescaled
from fdecode.core.forward.splitting import advance, no_cache_error, reused_lengths, with_usable_cache
from fdecode.core.model.model import Freedom, Model, check_model
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.ops.join import concat_rows
from fdecode.core.ops.rows import select_rows
from fdecode.core.state.host import host_copies, host_copy
from fdecode.core.state.identity import kinds_of_input
from fdecode.core.state.state import State


def forward_all(model: Model, states: Iterable[State], *, max_tokens: int | None = None) -> list[State]:
    """`forward` for each of the states, in one model call if the model is [packed](models.md#what-is-shared).

    The states may differ in their stops, eos ids, records and extras. With `max_tokens` it runs no more than that,
    nearest to done first. A state that was not completed comes back with `logits` None, and keeps what did run in its
    cache: call again until all have logits. Tokens that must run together, such as an image's, may pass the limit.

    >>> states = [fd.init(counter, prompt, max_new_tokens=1) for prompt in ([1, 2, 3], [7])]
    >>> [state.logits is not None for state in fd.forward_all(counter, states, max_tokens=2)]
    [False, True]
    """
    check_model(model)
    if not isinstance(states, Iterable):
        raise DecodeError(f"`states` must be a list of states, got a {type(states).__name__}.")
    states, version = list(states), model.weights.version()
    for state in states:
        check_pair(model, state, version)
    if max_tokens is not None:
        check_count("max_tokens", max_tokens)
        for state in states:
            require_values(state.new_length, "`max_tokens`", "Leave it out.")
    if is_traced() and max_tokens is None:
        return [forward(model, state) for state in states]
    return in_grad_mode(model, lambda: _forward_all(model, states, version, max_tokens or UNLIMITED))


def _forward_all(model: Model, states: list[State], version: WeightsVersion, limit: int) -> list[State]:
    states = [without_stale_logits(state, version) if state.batch_size else forward(model, state) for state in states]
    waiting = [index for index, state in enumerate(states) if state.logits is None]
    host_copies([states[index] for index in waiting])  # one wait for all that planning will read
    if limit < UNLIMITED:
        missing = _missing(model, [states[index] for index in waiting], version)
        waiting = [index for _, index in sorted(zip(missing, waiting, strict=True))]
    results = dict(zip(waiting, _run_in_order(model, [states[at] for at in waiting], version, limit), strict=True))
    return [results.get(index, state) for index, state in enumerate(states)]


def _run_in_order(model: Model, states: list[State], version: WeightsVersion, limit: int) -> list[State]:
    if model.parts.combination is not None:
        return _run_members(model, states, version, limit)
    states, packed, left = list(states), _packed(model, states), limit
    groups: dict[Hashable, list[int]] = {}
    for index, state in enumerate(states):
        if limit < UNLIMITED:
            _check_room(state, limit, packed=packed[index])
        groups.setdefault(kinds_of_input(state) if packed[index] else index, []).append(index)
    for group in groups.values():
        if packed[group[0]]:
            with quick_operators(model, Freedom.PACK):
                results, ran = _run_packed(model, [states[index] for index in group], version, left)
        else:
            results, ran = _run_dense(model, states[group[0]], version, left, is_first=left == limit)
        for index, result in zip(group, results, strict=True):
            states[index] = result
        if limit < UNLIMITED and (left := left - ran) <= 0:
            break
    return states


def _run_members(model: Model, states: list[State], version: WeightsVersion, limit: int) -> list[State]:
    """Each member has the whole limit. All take the states in one order, so the first always gets nearer to done."""
    states = [state if state.cache else ensure_encoded(model, state, version) for state in states]
    ran = [in_grad_mode(each[0], partial(_run_in_order, *each, limit)) for each in _by_member(model, states, version)]
    results = []
    for state, *members in zip(states, *ran, strict=True):
        state, logits = with_members(model, state, version, members), [each.logits for each in members]
        is_done = all(each is not None for each in logits)
        results.append(with_next_logits(combined_logits(model, logits)[:, None], state, version) if is_done else state)
    return results


def _by_member(
    model: Model, states: list[State], version: WeightsVersion
) -> list[tuple[Model, list[State], WeightsVersion]]:
    views = zip(*(members_of(model, state, version) for state in states), strict=True)
    return [(own[0].model, [each.state for each in own], own[0].version) for own in views]


def _packed(model: Model, states: Sequence[State]) -> list[bool]:
    packs = freedom_of(model) is Freedom.PACK
    return [packs and is_packable(state) and not is_rescaled(model, state) for state in states]


def _check_room(state: State, limit: int, *, packed: bool) -> None:
    skips_finished = packed and "hidden_states" not in state.record.kinds
    rows = int((~host_copy(state).finished).sum()) if skips_finished else state.batch_size
    if rows > limit:
        raise DecodeError(
            f"`max_tokens` is {limit}, but a state has {rows} rows, which get their logits in one call. Raise it, or "
            "split the state with `fd.select_rows`."
        )


def _missing(model: Model, states: list[State], version: WeightsVersion) -> list[int]:
    """How many tokens each state needs to have run."""
    if model.parts.combination is not None:
        return list(map(sum, zip(*(_missing(*each) for each in _by_member(model, states, version)), strict=True)))
    return [
        sum(row.own for row in pack(open_jobs(model, [state], version)[1]))
        if packed
        else state.batch_size * int((state.length - reused_lengths(state)).max())
        for state, packed in zip(states, _packed(model, states), strict=True)
    ]


def _run_packed(model: Model, states: Sequence[State], version: WeightsVersion, limit: int) -> tuple[list[State], int]:
    store, jobs = open_jobs(model, states, version)
    rows = pack(jobs)
    totals = np.cumsum([row.own for row in rows])[np.cumsum([state.batch_size for state in states]) - 1]
    if (complete := int((totals <= limit).sum())) < len(jobs):
        # The others take what they share with those that run. Their last tokens wait, since no logits could be kept.
        ends = (np.maximum(job.start, np.array(job.end) - 1).tolist() for job in jobs[complete:])
        begun = [
            replace(job, end=end, wanted=job.wanted[:, :0]) for job, end in zip(jobs[complete:], ends, strict=True)
        ]
        rows = pack([*jobs[:complete], *begun], limit)
    chunk = default_chunk(states) if limit == UNLIMITED else Chunk()
    results = run_packed(model, store, rows, version, chunk)
    done = [with_next_logits(*result, version) for result in results[:complete]]
    return [*done, *(result.state for result in results[complete:])], sum(row.own for row in rows)


def _run_dense(
    model: Model, state: State, version: WeightsVersion, limit: int, *, is_first: bool
) -> tuple[list[State], int]:
    if limit == UNLIMITED:
        return [forward(model, state)], 0
    state = with_usable_cache(model, state if state.cache else ensure_encoded(model, state, version))
    reused, block, step = reused_lengths(state), state.prompt.block_length, limit // state.batch_size
    step = step if state.cache is None else min(step, state.cache.kv.max_query_length())
    end = (reused + step).minimum(state.length)
    rescaled = is_rescaled(model, state)
    end = state.length if rescaled else end if block is None else end.maximum(block)
    cost = state.batch_size * int((end - reused).max())
    if not step or (cost > limit and not is_first):
        return [state], 0
    if rescaled:
        return [forward(model, state)], cost
    if torch.equal(end, state.length):
        return [with_next_logits(*run_dense(model, state, version), version)], cost
    end = end.minimum(state.length - 1 if block is None else block.maximum(state.length - 1))
    advanced = _advance_rows(model, state, version, end)
    if reused_lengths(advanced).sum() > reused.sum():
        return [advanced], cost
    if is_first:
        raise no_cache_error(state, limit)
    return [state], cost


def _advance_rows(model: Model, state: State, version: WeightsVersion, end: Int[Tensor, "batch"]) -> State:
    """Rows that run unequally many tokens run apart, since a recurrent state cannot take padding back."""
    counts = end - reused_lengths(state)
    if (counts == counts[0]).all():
        return with_usable_cache(model, advance(model, state, version, end))
    rows = [select_rows(state, [row]) for row in range(state.batch_size)]
    rows = [
        advance(model, row, version, own[None]) if count else row
        for row, own, count in zip(rows, end, counts, strict=True)
    ]
    return with_usable_cache(model, evolve(state, cache=concat_rows(rows).cache))
