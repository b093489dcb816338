"""Requests whose rows share one state, so that one call of their step moves them all."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

from fdecode.core.public import DecodeError, State, concat_rows, select_rows
from fdecode.extend import cached_length, eos_mask, is_rowwise, to_host, trim
from fdecode.loops.decoding import Decoding
from fdecode.loops.run import finished_rows
from fdecode.loops.scheduler import Need
from fdecode.steps.assisted.state import AssistedState

Step = Callable[[Any], Decoding]  # it takes the kind of state that it was given with


@dataclass(eq=False)
class Request:
    step: Step | None  # None if it asks only for a `forward`
    steps: int = 0  # taken so far
    joins: bool = True  # whether it may be stepped in one batch with others
    shares_calls: bool = True  # whether it may be in one model call with others
    refusals: int = 0  # how often a join that looked possible was refused
    eos: tuple[int, ...] | None = None  # its state's, once they have been looked up
    runs_whole: bool = False  # its prefills cannot be cut
    runs_ahead: bool = False  # its `forward` is run for it, before its step is called
    drafts: bool = False  # its step is `assisted_step`, whose call is made for it
    search: AssistedState | None = None  # set aside while the prompt runs, as any other request's does


@dataclass(frozen=True, eq=False)
class Batch:
    """One request with its state, or several requests with a row each."""

    requests: tuple[Request, ...]
    state: Decoding
    alone: bool = False  # its next `forward` shares no call
    was_cut: bool = False  # its last `forward` did not get to the logits
    rest: Callable[[], Decoding] | None = None  # of its step, if the engine has run a part of that

    @cached_property
    def rows(self) -> int:
        return self.state.finished.numel()

    @cached_property
    def known(self) -> State:
        """Its state on the host, if that is a `State`."""
        return to_host(cast(State, self.state))[0]

    @cached_property
    def cached(self) -> list[int]:
        """How many tokens of each row are in the cache."""
        return cached_length(self.known).tolist() if isinstance(self.state, State) else []

    @cached_property
    def missing(self) -> list[int]:
        """How many tokens of each live row must run before it has logits."""
        state = self.state
        if not isinstance(state, State) or state.logits is not None:
            return []
        rows = zip(self.known.length.tolist(), self.cached, self.known.finish_reason.tolist(), strict=True)
        return [max(1, length - cached) for length, cached, finished in rows if not finished]

    @property
    def is_prefill(self) -> bool:
        return max(self.missing, default=0) > 1

    @property
    def is_decode(self) -> bool:
        """Whether it is sure to run one token of each row at most. Some models run finished rows too."""
        return self.is_ready or (self.missing == [1] * self.rows and not self.was_cut)

    @property
    def is_ready(self) -> bool:
        """Whether its step can be called."""
        return not self.lacks_logits or not self.requests[0].runs_ahead

    @property
    def lacks_logits(self) -> bool:
        """A search never does, since its step begins with no `forward`."""
        return isinstance(self.state, State) and self.state.logits is None

    @property
    def runs_whole(self) -> bool:
        """Whether it is a prefill that must not be cut. A record would have only the last part."""
        return not self.is_decode and (self.requests[0].runs_whole or records_activations(self.state))

    @property
    def has_drafts(self) -> bool:
        return self.requests[0].drafts and self.requests[0].search is None

    @cached_property
    def need(self) -> Need:
        """It counts padding, which only some models run."""
        if self.has_drafts:  # which get the tokens that are left
            is_prefill = Batch(self.requests, self.state.state).is_prefill
            return Need(self.rows, self.rows, alone=is_prefill or not self.requests[0].shares_calls)
        tokens = self.rows * max(self.missing, default=1) if self.lacks_logits else 0
        shares = isinstance(self.state, State) and self.requests[0].shares_calls
        return Need(self.rows, tokens, alone=self.alone or self.runs_whole or not shares)

    def stepped(self) -> Batch:
        state = self.rest() if self.rest else cast(Step, self.requests[0].step)(self.state)
        if len(self.requests) > 1:
            check_rows(state, len(self.requests))
        return Batch(self.requests, state)

    def finished(self) -> list[bool]:
        """For each request."""
        finished = finished_rows(self.state)
        return finished if len(self.requests) > 1 else [all(finished)]

    def only(self, places: Sequence[int]) -> Batch:
        """The requests at these places, of which there must be some."""
        if len(places) == len(self.requests):
            return self
        state = trim(select_rows(cast(State, self.state), places, keep_keys=True))
        return Batch(tuple(self.requests[place] for place in places), state)

    def apart(self) -> list[Batch]:
        return [self.only([place]) for place in range(len(self.requests))]


def request_for(step: Step | None, state: Decoding) -> Request:
    """It may share a state with others only if all that would see their rows treats each alone."""
    own = (state.stop, *(each.fn for each in state.record.trackers)) if isinstance(state, State) else ()
    return Request(step, joins=all(map(is_rowwise, (step, *own))) and not records_activations(state))


def records_activations(state: Decoding) -> bool:
    return isinstance(state, State) and state.record.keeps_activations


def check_rows(stepped: object, rows: int) -> None:
    if not isinstance(stepped, State) or stepped.batch_size != rows:
        raise DecodeError("`step` must return a `State` with the rows that it was given. Run a search with `fd.run`.")


def merge(batches: list[Batch], max_rows: int, max_tokens: int) -> list[Batch]:
    """The batches, with those that can be stepped together joined, each in the place of its first part."""
    batches = [part for batch in batches for part in (batch.apart() if _must_part(batch, max_tokens) else [batch])]
    if len(batches) < 2:
        return batches
    groups: list[list[Batch]] = []
    filling: dict[Hashable, list[Batch]] = {}
    for batch in batches:
        group = filling.get(kind := _kind(batch))
        if group is None or not _fit([*group, batch], max_rows, max_tokens):
            groups.append(group := [])
            filling[kind] = group
        group.append(batch)
    return [batch for group in groups for batch in _joined(group, max_tokens)]


def _must_part(batch: Batch, max_tokens: int) -> bool:
    """Without a cache, a batch needs more tokens at each step. And a step may give it a stop that is not rowwise."""
    return batch.need.tokens > max_tokens or (len(batch.requests) > 1 and not is_rowwise(cast(State, batch.state).stop))


def _kind(batch: Batch) -> Hashable:
    """Only batches that agree in this are tried together. `concat_rows` has the last word."""
    request, state = batch.requests[0], batch.state
    if request.step is None or not request.joins or batch.need.alone or batch.rows != len(batch.requests):
        return batch
    assert isinstance(state, State)
    if not is_rowwise(state.stop):
        return batch
    # A mixed join would drop logits or caches, or pad decode steps to the length of a prompt.
    phase = batch.lacks_logits, batch.is_prefill, any(batch.cached)
    extras = frozenset((name, tensor.dtype) for name, tensor in state.extras.items())
    if request.eos is None:
        request.eos = tuple(eos_mask(state).nonzero().flatten().tolist())
    functions = map(_identity, (request.step, state.stop, *state.record.trackers))
    return phase, extras, request.eos, state.record.kinds, request.refusals, *functions


def _identity(value: object) -> Hashable:
    """The same for two `partial`s of equal parts, since a step is often written where it is passed."""
    if type(value) is partial:
        return tuple(map(_identity, (value.func, *value.args, *value.keywords.values()))), tuple(value.keywords)
    try:
        hash(value)
    except TypeError:
        return id(value), None
    return value


def _fit(batches: list[Batch], max_rows: int, max_tokens: int) -> bool:
    rows = sum(batch.rows for batch in batches)
    return rows <= max_rows and rows * max(batch.need.tokens // batch.rows for batch in batches) <= max_tokens


def _joined(batches: list[Batch], max_tokens: int) -> list[Batch]:
    """One batch, and then those that could not join it.

    Their refusal changes their kind, so the next turn tries them with each other, and not with this batch again.
    """
    if len(batches) > 2 and (whole := _concat(batches, max_tokens)):
        return [whole]
    first, refused = batches[0], []
    for other in batches[1:]:
        if pair := _concat([first, other], max_tokens):
            first = pair
        else:
            refused.append(other)
    for request in (request for other in refused for request in other.requests):
        request.refusals += 1
    return [first, *refused]


def _concat(batches: list[Batch], max_tokens: int) -> Batch | None:
    """None if the states are unlike, or if the join costs them more of their caches than one call can make up for."""
    with contextlib.suppress(Exception):  # comparing users' stops and inputs may raise anything
        state = concat_rows([cast(State, batch.state) for batch in batches])
        joined = Batch(tuple(request for batch in batches for request in batch.requests), state)
        return joined if joined.need.tokens <= max_tokens else None
    return None
