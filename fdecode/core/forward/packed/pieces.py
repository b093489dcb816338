"""Cut a packed call's rows into pieces for the recurrent layers, which take `[rows, n]` tokens and each row's state.

A piece ends wherever a state is needed. Pieces of one length whose states are ready make one call of the layer:

    a b c | d e        first `a b c`, beside `w x y`,
          | f g        and then `d e` beside `f g`, from the state after `c`
    w x y
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fdecode.core.cache.checkpoints import TRAIL, interval_for, room_for
from fdecode.core.cache.keyvalues import MOST_RECORDED
from fdecode.core.forward.packed.batch import Batch, Segment
from fdecode.core.model.packing import Recurrence

_GRID = 8  # tokens between the places where rows may part in a pass that keeps no cache
_MOST_LENGTHS = 8  # with more among the pieces that are ready, they go on together by powers of two


class Stop(NamedTuple):
    """A place where a row's state is kept."""

    lasts: bool = False
    trail: int = TRAIL


class Piece(NamedTuple):
    parent: int  # the slot of the token before it, or 0 at the start of a row
    start: int  # its first token's index in the row
    tokens: list[int]  # their indices in the batch
    slots: list[int]  # and their slots, or 0 for padding
    stops: dict[int, Stop]  # by how many of its tokens follow


@dataclass(slots=True, eq=False)
class Run:
    """A row's tokens in the batch, of which the first `done` have been given to pieces."""

    parent: int
    start: int
    tokens: list[int]
    slots: list[int]
    stops: dict[int, Stop] = field(default_factory=dict)  # by how many of its tokens come before
    done: int = 0

    def stop_at(self, end: int, stop: Stop) -> None:
        old = self.stops.get(end, stop)
        self.stops[end] = Stop(old.lasts or stop.lasts, max(old.trail, stop.trail))

    def reach(self, recurrence: Recurrence, ends: list[int]) -> int:
        """How many tokens its next piece can have. A convolution's state can be had anywhere within one."""
        left = len(self.tokens) - self.done
        if not recurrence.scans:
            return left
        if self.parent and not recurrence.resumes:
            return min(left, MOST_RECORDED if recurrence.records else 1)
        end = first = ends[at] if (at := bisect_right(ends, self.done)) < len(ends) else len(self.tokens)
        while recurrence.records and end + 1 in self.stops and end + 1 - first < MOST_RECORDED:
            end += 1
        return end - self.done

    def take(self, count: int, ends: list[int]) -> Piece:
        first, end = self.done, self.done + count
        stops = {end - at: self.stops[at] for at in ends[bisect_right(ends, first) : bisect_right(ends, end)]}
        piece = Piece(self.parent, self.start + first, self.tokens[first:end], self.slots[first:end], stops)
        self.parent, self.done = self.slots[end - 1], end
        return piece


def pieces_of(batch: Batch, recurrence: Recurrence) -> Iterator[list[Piece]]:
    """The calls of each recurrent layer, in order. Their pieces are equally long, and all or none start a row."""
    runs = _runs(batch, recurrence) if batch.keeps_cache else _runs_of_a_pass(batch, recurrence)
    ends, known = {run: sorted(run.stops) for run in runs}, {0, *batch.checkpoints}
    while runs:
        reaches = {run: run.reach(recurrence, ends[run]) for run in runs if run.done or run.parent in known}
        assert reaches, "the planner starts each row at a checkpoint"
        if recurrence.resumes and len(set(reaches.values())) > _MOST_LENGTHS:
            step = 1 << (max(reaches.values()).bit_length() - 1)
            reaches = {run: step for run, reach in reaches.items() if reach >= step}
        calls: dict[tuple[int, bool], list[Piece]] = {}
        for run, count in reaches.items():
            calls.setdefault((count, not run.parent), []).append(piece := run.take(count, ends[run]))
            known.update(piece.slots[-1 - back] for back in piece.stops)
        yield from calls.values()
        runs = [run for run in runs if run.done < len(run.tokens)]


def runs_of(batch: Batch, recurrence: Recurrence) -> list[Run]:
    """For a kernel that can stop after any token: each row's own tokens, whole, after the row that it goes on from."""
    if batch.keeps_cache:
        return _runs(batch, recurrence._replace(resumes=True))
    return _stopped_at_forks([_run_of(each, len(each.slots) - each.queries, {}) for each in batch.segments])


def _run_of(segment: Segment, start: int, places: Mapping[int, int]) -> Run:
    """From `start`, which may be among the tokens that another row runs for it. `places` has those, by their slots."""
    slots = segment.slots[start:].tolist()
    shared = [places[slot] for slot in slots[: -segment.queries]]
    own = range(segment.offset, segment.offset + segment.queries)
    return Run(segment.slots.item(start - 1) if start else 0, start, [*shared, *own], slots)


def _places(batch: Batch) -> dict[int, int]:
    slots = (slot for each in batch.segments for slot in each.slots[-each.queries :].tolist())
    return {slot: token for token, slot in enumerate(slots)}


def _runs(batch: Batch, recurrence: Recurrence) -> list[Run]:
    runs, parents, places = [], Counter(batch.parents), {} if recurrence.resumes else _places(batch)
    for segment in batch.segments:
        start = len(segment.slots) - segment.queries
        # A scan that cannot resume is quicker over a short shared prefix again than over the rest token by token.
        if places and 0 < start < segment.queries and all(slot in places for slot in segment.slots[:start].tolist()):
            parents[segment.slots.item(start - 1)] -= 1
            start = 0
        runs.append(_run_of(segment, start, places))
    _add_stops(runs, batch, +parents, recurrence)
    return runs


def _add_stops(runs: list[Run], batch: Batch, parents: Container[int], recurrence: Recurrence) -> None:
    """Each stops at its end and wherever another row goes on, and as far as the cap allows, where one may later."""
    kept, interval = set(batch.kept), interval_for(recurrence.state_bytes)
    lasting, trails = list[tuple[Run, int]](), list[tuple[Run, int, Stop]]()
    for run in runs:
        count, wanted = len(run.tokens), len(kept.intersection(run.tokens))
        is_draft, is_prompt = wanted > 1, count > 1 and wanted == 1
        trail = wanted if TRAIL < wanted <= MOST_RECORDED else TRAIL
        run.stop_at(count, Stop(is_prompt or (run.start + count) % interval == 0, trail))
        if run.parent in batch.checkpoints:
            batch.checkpoints[run.parent].go_on(batch.store.checkpoints.clock, begins_turn=count > 1 and not is_draft)
        if count == 1:
            continue
        for end in (end for end, slot in enumerate(run.slots[:-1], 1) if slot in parents):
            run.stop_at(end, Stop(lasts=not is_draft))
        # Tokens that run again are stored already. After those, the row was rewound or left its donor.
        reruns = next((at for at, token in enumerate(run.tokens) if batch.slots[token]), 0)
        if reruns > TRAIL + trail:
            lasting.append((run, reruns))
        if recurrence.resumes or run.parent:  # or the rest would have to go token by token
            lasting += [(run, end) for end in range(interval - run.start % interval, count, interval)]
        if wanted:
            trails += [(run, count - back, Stop(is_prompt and back == 1)) for back in range(1, min(count, 1 + trail))]
    room = 0 if torch.is_grad_enabled() else room_for(recurrence.state_bytes)
    for run, end in lasting[:room]:
        run.stop_at(end, Stop(lasts=True))
    for run, end, stop in trails if 2 * len(trails) <= room else ():
        run.stop_at(end, stop)


def _runs_of_a_pass(batch: Batch, recurrence: Recurrence) -> list[Run]:
    """Rows part only on a grid, and run the few shared tokens after that again. So all pieces have even lengths.

    That keeps them off a layer's path for one token, whose GPU kernels have no backward pass. A scan that cannot
    resume runs whole rows, which are padded by up to a quarter so that fewer lengths differ.
    """
    places, runs = _places(batch), []
    for segment in batch.segments:
        cached = next(at for at, slot in enumerate(segment.slots.tolist()) if slot in places)
        shared = len(segment.slots) - segment.queries - cached
        runs.append(run := _run_of(segment, cached + (shared - shared % _GRID if recurrence.resumes else 0), places))
        multiple = 2 if recurrence.resumes else 1 << max(1, len(run.tokens).bit_length() - 3)
        padding = -len(run.tokens) % multiple
        run.tokens += run.tokens[-1:] * padding
        run.slots += [0] * padding
    return _stopped_at_forks(runs)


def _stopped_at_forks(runs: list[Run]) -> list[Run]:
    parents = {run.parent for run in runs} - {0}
    for run in runs:
        run.stops = {end: Stop() for end, slot in enumerate(run.slots, 1) if slot in parents}
    return runs
