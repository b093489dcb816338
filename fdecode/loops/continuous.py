"""Continuous batching: a finished row makes room for the next prompt."""

from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import groupby, islice
from typing import NamedTuple

from fdecode.core.public import DecodeError, State, concat_rows, select_rows, without_cache
from fdecode.extend import check_count, check_state, trim


class _Rows(NamedTuple):
    indices: list[int]  # each row's place among the prompts
    state: State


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
        prompts: States from `init`, alike as `concat_rows` needs, and read only when there is room. Each row is one
            prompt.
        batch_size: The most rows that run at once.
    """
    check_count("batch_size", batch_size)
    if not isinstance(prompts, State | Iterable):
        raise DecodeError(f"`prompts` must be an iterable of states from `fd.init`, got {type(prompts).__name__}.")
    return _results(step, _one_by_one([prompts] if isinstance(prompts, State) else prompts), batch_size)


def _results(step: Callable[[State], State], waiting: Iterator[_Rows], batch_size: int) -> Iterator[tuple[int, State]]:
    running: list[_Rows] = []
    while True:
        # New prompts are prefilled on their own. Then they have a cache to join, and one token to run like the rest.
        while newcomers := list(islice(waiting, batch_size - sum(len(rows.indices) for rows in running))):
            for _, alike in groupby(newcomers, lambda rows: rows.state.logits is None):  # a mixed join drops logits
                running += yield from _advance(step, list(alike))
            newcomers.clear()  # lets go of their caches
        if not running:
            return
        running = yield from _advance(step, running)


def _one_by_one(prompts: Iterable[State]) -> Iterator[_Rows]:
    index = 0
    for state in prompts:
        check_state(state)
        for row in range(state.batch_size):
            yield _Rows([index], state if state.batch_size == 1 else select_rows(state, [row]))
            index += 1


def _advance(step: Callable[[State], State], parts: list[_Rows]) -> Generator[tuple[int, State], None, list[_Rows]]:
    """Step the parts as one batch, yield the rows that end, and return the others."""
    indices = [index for part in parts for index in part.indices]
    state = concat_rows([part.state for part in parts])
    parts.clear()  # lets go of their caches
    state = step(state)
    if not isinstance(state, State) or state.batch_size != len(indices):
        raise DecodeError("`step` must return a `State` with the rows that it was given. Run a search with `fd.run`.")
    live = []
    for row, finished in enumerate(state.finished.tolist()):
        if finished:
            yield indices[row], trim(select_rows(without_cache(state), [row]))
        else:
            live.append(row)
    if len(live) == len(indices):
        return [_Rows(indices, state)]
    return [_Rows([indices[row] for row in live], trim(select_rows(state, live)))] if live else []
