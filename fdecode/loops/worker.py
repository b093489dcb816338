"""One turn of the engine: a model call for many requests, and then their steps. It knows nothing of threads."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias, TypeVar, cast

import torch

from fdecode.core.public import DecodeError, Model, State, forward_all
from fdecode.extend import CacheKeeper, cached_length, count_calls, forward_ahead, trim
from fdecode.loops.batches import Batch, Request, records_activations
from fdecode.loops.decoding import Decoding
from fdecode.loops.donors import Donors
from fdecode.loops.pauses import map_states
from fdecode.loops.queue import Queue
from fdecode.loops.run import check_no_row_failed, is_finished, model_of
from fdecode.processors.failures import collecting
from fdecode.steps.assisted.draft import Round, begin_round, begins_with_forward
from fdecode.steps.assisted.state import AssistedState
from fdecode.steps.assisted.step import check_rounds, drafts_for, end_round

T = TypeVar("T")
Watch: TypeAlias = Callable[[Decoding], bool]
"""Is given each state of a request, and says whether to go on or wait for its reader."""


@dataclass(eq=False)
class Client:
    """Whoever waits for a request."""

    future: Future[Decoding]
    watch: Watch | None
    reasons: list[str] = field(default_factory=list)  # why rows failed
    borrows: bool = True  # whether it takes prefixes from others
    lends: bool = True  # whether all of its cache comes from the engine's own calls, so that others may take it
    is_new: bool = True
    checksum: Hashable | None = None  # of the weights when its prefill began
    before_loan: Batch | None = None  # kept until its prefill is done


class Worker:
    def __init__(self, model: Model, queue: Queue, donors: Donors) -> None:
        self.model, self.queue, self.donors = model, queue, donors
        self.clients: dict[Request, Client] = {}
        self.parked: dict[Request, Batch] = {}  # until their readers have caught up
        self.tokens_reused, self.is_stepping = 0, False
        self.is_steady = False  # whether the next turn is likely to be for the same one batch as this
        self.pauses, self.has_paused = 0, False  # how many blocks of `Engine.paused` are open, and if any has been
        self.keeper, self.keeps_caches = CacheKeeper(model), False  # if all of those say so

    @property
    def is_idle(self) -> bool:
        return self.pauses > 0 or len(self.clients) == len(self.parked)

    def add(self, request: Request, state: Decoding, client: Client) -> None:
        self.clients[request] = client
        if self.has_paused and not self.pauses:  # its owner cannot know that it has missed a pause
            state = self._renewed(state, was_held=False)
        request.drafts = drafts_for(self.model, request.step, state) and self.queue.fits(state.state)
        if request.drafts and begins_with_forward(search := cast(AssistedState, state)):
            request.search, request.joins, state = search, False, search.state
        is_plain = request.step is None or request.drafts or model_of(request.step) is self.model
        request.runs_ahead = isinstance(state, State) and is_plain
        if not request.runs_ahead or records_activations(state):  # a loan would leave some activations out
            client.borrows = client.lends = False
        elif cached_length(cast(State, state)).any():  # nobody knows for certain which weights made that
            client.lends = False
        if self.model.differentiable and torch.is_grad_enabled():  # each must have a graph of its own
            request.shares_calls = client.borrows = client.lends = False
        if request.step is not None and is_finished(state):
            self._finish(request, request.search or state)
        else:
            self.queue.add(Batch((request,), state))

    def resume(self, request: Request) -> None:
        if request in self.parked:
            self.queue.put_back(self.parked.pop(request))

    def cancel(self, request: Request) -> None:
        if self.clients.pop(request, None) is not None:
            self.parked.pop(request, None)
            self.queue.drop(request)
            self.donors.drop(request)

    def pause(self, *, keep_caches: bool) -> None:
        if not self.pauses:
            self.keeper.before_change()
        self.keeps_caches = keep_caches and (self.keeps_caches or not self.pauses)
        self.pauses, self.has_paused = self.pauses + 1, True

    def unpause(self) -> None:
        """After the last pause, make every state fit for the weights, whether or not a change to them shows."""
        self.pauses -= 1
        if self.pauses:
            return
        self.keeper.after_change(keep=self.keeps_caches)
        self.donors.clear()
        for client in self.clients.values():
            client.is_new, client.checksum, client.before_loan = True, None, None

        def renewed(batch: Batch) -> Batch:
            return Batch(batch.requests, self._renewed(batch.state, was_held=True))

        self.parked = {request: renewed(batch) for request, batch in self.parked.items()}
        self.queue.map(renewed)

    def _renewed(self, state: Decoding, *, was_held: bool) -> Decoding:
        """A search that cannot be taken apart stays as it is, and its next call refuses a stale cache."""
        renewed = _attempt(partial(map_states, partial(self.keeper.renewed, was_held=was_held), state))
        return state if isinstance(renewed, BaseException) else renewed

    def clear(self) -> None:
        """Let go of every state."""
        for holder in (self.clients, self.parked, self.queue, self.donors):
            holder.clear()

    def turn(self) -> None:
        self.queue.admit()
        if any(batch.is_prefill for batch in self.queue.running):
            self._note_weights([self.clients[batch.requests[0]] for batch in self.queue.running if batch.is_prefill])
            self.queue.running = list(map(self._with_loan, self.queue.running))
        batches = self.queue.take()
        own_calls = [batch for batch in batches if not batch.requests[0].runs_ahead and not batch.has_drafts]
        checked = self._with_drafts_checked([batch for batch in batches if batch.has_drafts])
        batches = self._forward([batch for batch in batches if batch.requests[0].runs_ahead]) + checked + own_calls
        self.is_steady = len(batches) == 1 and not self.queue.running and not self.queue.could_admit(batches[0].rows)
        while batches:
            self._go_on(batches.pop(0))

    def _note_weights(self, clients: list[Client]) -> None:
        """Read the weights once for all the requests that are about to begin."""
        if new := [client for client in clients if client.is_new and client.borrows]:
            self.donors.drop_stale()
        for client in new:
            client.is_new, client.checksum = False, self.donors.checksum

    def _is_current(self, client: Client) -> bool:
        """Whether it began under the weights that the donors have."""
        return client.checksum is not None and client.checksum == self.donors.checksum

    def _with_loan(self, batch: Batch) -> Batch:
        client = self.clients[batch.requests[0]]
        if not batch.is_prefill or len(batch.requests) > 1 or not client.borrows or not self._is_current(client):
            return batch
        lent = replace(batch, state=self.donors.lend(cast(State, batch.state)))
        if lent.state is batch.state or (gain := sum(batch.missing) - sum(lent.missing)) <= 0:
            return batch
        client.before_loan = client.before_loan or batch
        self.tokens_reused += gain
        return lent

    def _forward(self, batches: list[Batch]) -> list[Batch]:
        """The batches after one model call. If that fails, they run apart, and those that fail again are ended."""
        if not batches:
            return batches
        if not isinstance(result := _attempt(partial(self._call, batches)), BaseException):
            return result
        if len(batches) > 1:
            return [each for batch in batches for each in self._forward([batch])]
        batch, request = batches[0], batches[0].requests[0]
        if len(batch.requests) > 1:
            results = [each for part in batch.apart() for each in self._forward([part])]
            self._keep_apart_unless_one_failed(batch)
            return results
        client = self.clients[request]
        if (own := client.before_loan) is not None:  # the weights may have changed since the loan
            client.before_loan, client.borrows, client.lends = None, False, False
            return [own]
        if isinstance(result, DecodeError) and not batch.is_decode and not request.runs_whole:
            request.runs_whole = True  # as it must if the model keeps no cache
            return [Batch(batch.requests, batch.state)]
        self._end(request, result)
        return []

    def _call(self, batches: list[Batch]) -> list[Batch]:
        states = [cast(State, batch.state) for batch in batches]
        limit = None if all(batch.is_decode or batch.runs_whole for batch in batches) else self.queue.max_tokens
        with count_calls() as counts:
            states = forward_all(self.model, states, max_tokens=limit)
        results, gained = [], 0
        for before, state in zip(batches, states, strict=True):
            after = Batch(before.requests, state, was_cut=state.logits is None)
            gained += (gain := sum(before.missing) - sum(after.missing))
            if gain < 0:  # the model could not go on from its cache, so another loan would only undo its progress
                self.clients[before.requests[0]].borrows = False
            for part in after.apart() if before.is_prefill and any(after.cached) else ():
                self._offer(part.requests[0], part.state)
            # What found no room beside the others, as an image that cannot be cut, has its next call to itself.
            results.append(after if after.is_ready or gain > 0 else replace(after, alone=True))
        self.tokens_reused += max(0, gained - counts.tokens)
        return results

    def _with_drafts_checked(self, batches: list[Batch]) -> list[Batch]:
        """Each request drafts by itself, and one call checks them all. If that fails, each has a call of its own."""
        most, rounds = self.queue.max_tokens // max(1, sum(batch.rows for batch in batches)) - 1, dict[Batch, Round]()
        for batch in batches:
            (request,) = batch.requests
            begin = partial(begin_round, self.model, batch.state, **cast(partial, request.step).keywords, most=most)
            if isinstance(round_ := self._as_step(self.clients[request].reasons, begin), BaseException):
                self._end(request, round_)
            else:
                rounds[batch] = round_
        checks = _attempt(partial(check_rounds, self.model, [*rounds.values()])) if rounds else []
        checks = [None] * len(rounds) if isinstance(checks, BaseException) else checks
        return [
            replace(batch, rest=partial(end_round, self.model, round_, checked))
            for (batch, round_), checked in zip(rounds.items(), checks, strict=True)
        ]

    def _go_on(self, batch: Batch) -> None:
        clients = [self.clients[request] for request in batch.requests]
        if not batch.is_ready or all(client.future.cancelled() for client in clients):
            return self.queue.put_back(batch)
        for client in clients:
            client.before_loan = None
        if batch.requests[0].step is None:
            return self._end(batch.requests[0], batch.state)
        if (search := (request := batch.requests[0]).search) is not None:
            request.search, request.runs_ahead = None, False
            return self.queue.put_back(Batch(batch.requests, replace(search, state=batch.state)))
        self._step(batch)

    def _step(self, batch: Batch) -> None:
        """Step the batch. If that fails or a processor objects, step its requests singly, to find whose fault it is."""
        is_joined = len(batch.requests) > 1
        reasons = [] if is_joined else self.clients[batch.requests[0]].reasons
        result = self._as_step(reasons, partial(self._stepped, batch))
        if is_joined and (reasons or isinstance(result, BaseException)):
            for part in batch.apart():
                self._step(part)
            self._keep_apart_unless_one_failed(batch)
        elif isinstance(result, BaseException):
            self._end(batch.requests[0], result)
        else:
            self._deliver(*result)

    def _as_step(self, reasons: list[str], run: Callable[[], T]) -> T | BaseException:
        """Run what calls a user's code."""
        self.is_stepping = True
        try:
            return _attempt(partial(collecting, reasons, run))
        finally:
            self.is_stepping = False

    def _stepped(self, batch: Batch) -> tuple[Batch, list[bool], Batch]:
        """The batch after its step, which requests have ended, and the batch for the next turn."""
        batch = batch.stepped()
        self.queue.check_size(batch.state)
        ahead = batch
        if self.is_steady and batch.requests[0].runs_ahead:
            ahead = Batch(batch.requests, forward_ahead(self.model, cast(State, batch.state)))
        return batch, batch.finished(), ahead

    def _deliver(self, batch: Batch, ended: list[bool], ahead: Batch) -> None:
        def own_state(place: int) -> Decoding:
            state = batch.only([place]).state
            return trim(cast(State, state), cache=True) if len(batch.requests) > 1 else state

        for place, request in enumerate(batch.requests):
            request.steps, watch = request.steps + 1, self.clients[request].watch
            if ended[place]:
                state = own_state(place)
                if watch is not None:
                    watch(state)
                self._finish(request, state)
            elif watch is not None and not watch(batch.only([place]).state):
                self.parked[request] = Batch((request,), own_state(place))
        leaves = [is_done or request in self.parked for request, is_done in zip(batch.requests, ended, strict=True)]
        self.queue.put_back(ahead, without=leaves)

    def _keep_apart_unless_one_failed(self, batch: Batch) -> None:
        """If each went well by itself, it was the join that failed."""
        if all(request in self.clients for request in batch.requests):
            for request in batch.requests:
                request.joins = False

    def _offer(self, request: Request, state: Decoding) -> None:
        if isinstance(state, State) and (client := self.clients[request]).lends and self._is_current(client):
            self.donors.hold(request, state)

    def _finish(self, request: Request, state: Decoding) -> None:
        error = _attempt(lambda: check_no_row_failed(state.state, self.clients[request].reasons))
        if error is None and request.steps:
            self._offer(request, state.state if request.drafts else state)
        self._end(request, state if error is None else error)

    def _end(self, request: Request, outcome: Decoding | BaseException) -> None:
        future = self.clients.pop(request).future
        with contextlib.suppress(InvalidStateError):  # it may just have been cancelled
            if isinstance(outcome, BaseException):
                self.donors.drop(request)
                future.set_exception(outcome)
            else:
                self.donors.let_go(request)
                future.set_result(outcome)


def _attempt(run: Callable[[], T]) -> T | BaseException:
    """The function's result, or what it raised."""

    # A generator's frame has no link to its caller's, so the error's traceback keeps no other request alive.
    def outcomes() -> Iterator[T | BaseException]:
        try:
            result = run()
        except KeyboardInterrupt:
            raise
        except StopIteration as error:  # which no coroutine can be given
            yield RuntimeError("A step raised StopIteration.").with_traceback(error.__traceback__)
        except BaseException as error:
            yield error
        else:
            yield result

    return next(outcomes())
