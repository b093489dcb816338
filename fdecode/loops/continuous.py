"""Continuous batching: a finished row makes room for the next prompt."""

import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import cast

from fdecode.core.public import DecodeError, State, select_rows, without_cache
from fdecode.extend import check_count, check_state, trim
from fdecode.loops.batches import Batch, Request, check_rows, request_for
from fdecode.loops.queue import Queue


def run_continuous(
    step: Callable[[State], State], prompts: Iterable[State], *, batch_size: int = 8
) -> Iterator[tuple[int, State]]:
    """Decode any number of prompts, `batch_size` at a time, and yield each one's index and state as soon as it ends.

    A result is a state of one row, without a cache. It is what `run` gives for that prompt alone. A row that fails
    is yielded like any other, so that the rest go on: `completions` raises for it.

    >>> prompts = (fd.init(counter, [start], max_new_tokens=n) for start, n in [(0, 5), (4, 1), (7, 2)])
    >>> results = fd.run_continuous(partial(fd.greedy_step, counter), prompts, batch_size=2)
    >>> [(index, *fd.completions(state)) for index, state in results]
    [(1, [5]), (2, [8, 9]), (0, [1, 2, 3, 4, 5])]

    Args:
        step: From a `State` to a `State` with the same rows. Settings that differ by prompt go in `extras`.
        prompts: States from `init`, which are read only when there is room. Each row is one prompt. Those that
            `concat_rows` accepts are stepped together, if the step, its processor and their stop are `rowwise`.
        batch_size: The most rows that run at once.
    """
    check_count("batch_size", batch_size)
    if not isinstance(prompts, State | Iterable):
        raise DecodeError(f"`prompts` must be an iterable of states from `fd.init`, got {type(prompts).__name__}.")
    return _results(step, _one_by_one([prompts] if isinstance(prompts, State) else prompts), batch_size)


def _results(step: Callable[[State], State], prompts: Iterator[State], batch_size: int) -> Iterator[tuple[int, State]]:
    queue, numbered = Queue(batch_size, sys.maxsize), enumerate(prompts)
    indices: dict[Request, int] = {}
    while True:
        for index, state in islice(numbered, batch_size - len(indices)):
            indices[request := request_for(step, state)] = index
            queue.add(Batch((request,), state))
        if not indices:
            return
        state = None  # lets go of its cache
        queue.admit()
        picked = queue.take()
        while picked:
            for request, row in _advance(queue, picked.pop(0).stepped()):
                yield indices.pop(request), row


def _one_by_one(prompts: Iterable[State]) -> Iterator[State]:
    for state in prompts:
        check_state(state)
        for row in range(state.batch_size):
            yield state if state.batch_size == 1 else select_rows(state, [row])


def _advance(queue: Queue, batch: Batch) -> list[tuple[Request, State]]:
    """Put the live rows of a batch that has been stepped back in the queue, and return the others."""
    check_rows(batch.state, len(batch.requests))
    finished, state = batch.finished(), without_cache(cast(State, batch.state))
    queue.put_back(batch, without=finished)
    return [(batch.requests[row], trim(select_rows(state, [row]))) for row, ended in enumerate(finished) if ended]
