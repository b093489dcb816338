"""Calls of a snapshot's fast step, which takes tokens and the cache's tables, and no tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias, cast, runtime_checkable

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from fdecode.core.base.counts import note_call
from fdecode.core.base.pytrees import evolve
from fdecode.core.cache.keyvalues import KeyValues
from fdecode.core.cache.layout import Numbers, Table
from fdecode.core.cache.pool import Pool, Rows
from fdecode.core.model.model import Model
from fdecode.core.state.per_token import EMBEDDED
from fdecode.core.state.state import State

PerToken: TypeAlias = Sequence[int] | Numbers


class Attended(NamedTuple):
    """Each token attends to its `lengths` entries of the flattened `table`, from its `starts` on."""

    table: Numbers | Table
    starts: PerToken
    lengths: PerToken


class StepTokens(NamedTuple):
    ids: PerToken
    positions: PerToken
    written: PerToken  # each token's number, or 0 if it is stored already
    own: Attended  # by number
    across: Attended | None = None  # by row and column of `encoded`, flattened
    encoded: Sequence[Rows] = ()  # the keys and values of an encoder's output


@runtime_checkable
class FastStep(Protocol):
    """A method returns None if the model's own code must run these tokens instead."""

    def __call__(
        self, tokens: StepTokens, pool: Pool, kept: Numbers | None = None
    ) -> Float[Tensor, "kept vocab"] | None:
        """The logits of the `kept` tokens, or of all."""

    def body(self, tokens: StepTokens, pool: Pool) -> Float[Tensor, "tokens width"] | None:
        """Run up to the last attention, and so fill the cache. Returns what each token's logits follow from."""

    def tail(self, hidden: Float[Tensor, "tokens width"]) -> Float[Tensor, "tokens vocab"]:
        """The logits, from a copy of some rows of `body`'s result, which this overwrites."""
        ...


def fast_step_for(model: Model, states: Sequence[State]) -> FastStep | None:
    """The model's fast step, if it has one, and a packed call of these states gives it only ids and positions."""
    if model.parts.fast_step is None or torch.is_autocast_enabled("cpu"):
        return None
    rescaling = model.parts.rescaling
    for state in states:
        prompt = state.prompt
        if prompt.inputs or prompt.options or prompt.types or prompt.positions is not None:
            return None
        if state.record.keeps_activations:
            return None
        if rescaling is not None and int(state.length.max()) > rescaling.after:
            return None
    return cast(FastStep, model.parts.fast_step)


def run_decode_step(model: Model, state: State) -> tuple[Float[Tensor, "batch 1 vocab"], State] | None:
    """The fast step's call for live, distinct rows that each lack one token, or None for any other.

    It needs no plan. That matters, since a step drives Python's own data out of the processor's caches.
    """
    cache = state.cache
    if cache is None or cache.pending is None or len(cache.pending) != 1 or cache.rows is not None:
        return None
    if (step := fast_step_for(model, [state])) is None:
        return None
    past, rows = cache.kv, cache.pending[0].tolist()
    if not isinstance(past, KeyValues) or not isinstance(pool := past.store, Pool) or len(rows[0]) > 1:
        return None
    ids, cached = [row[0] for row in rows], cache.cached_length.tolist()
    distinct = len(ids) == 1 or len(set(zip(past.table[:, -1].tolist(), ids, strict=True))) == len(ids)
    if not distinct or any(state.finish_reason.tolist()):
        return None
    embedded = state.record.per_token.get(EMBEDDED)
    if embedded is not None and embedded.gather(1, state.new_length[:, None] - 1).any():
        return None
    with pool.lock:
        written = pool.new_numbers(len(ids))
        kv = KeyValues(pool, table := np.concatenate([past.table, written[:, None]], axis=1))
        pool.place_anywhere(written, lambda: room_for([state]))
    width, offset = table.shape[1], model.signature.position_offset
    starts = [row * width - 1 - length for row, length in enumerate(cached, 1)]
    own = Attended(table, starts, lengths := np.array([length + 1 for length in cached], np.int64))
    if (logits := step(StepTokens(ids, [length + offset for length in cached], written, own), pool)) is None:
        return None
    note_call(len(ids))
    cache = evolve(cache, kv=kv, mask=torch.from_numpy(table > 0), cached_length=torch.from_numpy(lengths), pending=())
    return logits.unsqueeze(1), evolve(state, cache=cache)


def room_for(states: Sequence[State]) -> int:
    """How many more tokens a pool that must grow should have room for: a share of the rows, within their budgets."""
    room = 0
    for state in states:
        budget = (state.max_new_tokens - state.new_length) * ~state.finished
        room += int(budget.minimum((state.length // 8).clamp(min=max(32, 128 // state.batch_size))).sum())
    return room
