"""Cut a packed call's rows into pieces for the recurrent layers, which take `[rows, n]` tokens and each row's state.

A piece ends wherever a state is needed. Pieces of one length whose states are ready make one call of the layer:

    a b c | d e        first `a b c`, beside `w x y`,
          | f g        and then `d e` beside `f g`, from the state after `c`
    w x y
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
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
class _Run:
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
        if len(set(reaches.values())) > _MOST_LENGTHS:
            step = 1 << (max(reaches.values()).bit_length() - 1)
            reaches = {run: step for run, reach in reaches.items() if reach >= step}
        calls: dict[tuple[int, bool], list[Piece]] = {}
        for run, count in reaches.items():
            calls.setdefault((count, not run.parent), []).append(piece := run.take(count, ends[run]))
            known.update(piece.slots[-1 - back] for back in piece.stops)
        yield from calls.values()
        runs = [run for run in runs if run.done < len(run.tokens)]


def _run_of(segment: Segment, start: int, tokens: list[int]) -> _Run:
    return _Run(segment.slots.item(start - 1) if start else 0, start, tokens, segment.slots[start:].tolist())


def _runs(batch: Batch, recurrence: Recurrence) -> list[_Run]:
    """Each stops at its end and wherever another row goes on, and as far as the cap allows, where one may later."""
    runs, kept, interval = [], set(batch.kept), interval_for(recurrence.state_bytes)
    lasting, trails = list[tuple[_Run, int]](), list[tuple[_Run, int, Stop]]()
    for segment in batch.segments:
        (_, count, offset), start = segment, len(segment.slots) - segment.queries
        runs.append(run := _run_of(segment, start, [*range(offset, offset + count)]))
        checked = len(kept.intersection(run.tokens))
        is_prompt = count > 1 and checked == 1
        trail = checked if TRAIL < checked <= MOST_RECORDED else TRAIL
        run.stop_at(count, Stop(is_prompt or (start + count) % interval == 0, trail))
        if run.parent in batch.checkpoints:
            batch.checkpoints[run.parent].go_on(batch.store.checkpoints.clock, begins_turn=count > 1 >= checked)
        if count == 1:
            continue
        for end in (end for end, slot in enumerate(run.slots[:-1], 1) if slot in batch.parents):
            run.stop_at(end, Stop(lasts=checked <= 1))
        if rerun := next((end for end, token in enumerate(run.tokens) if batch.slots[token]), 0):
            lasting += [(run, rerun)] * (rerun > TRAIL + trail)  # where it was rewound to, or left a donor
        if recurrence.resumes or run.parent:  # or the rest would have to go token by token
            lasting += [(run, end) for end in range(interval - start % interval, count, interval)]
        for back in range(1, min(count, 1 + trail)) if checked else ():
            trails.append((run, count - back, Stop(is_prompt and back == 1)))
    room = 0 if torch.is_grad_enabled() else room_for(recurrence.state_bytes)
    for run, end in lasting[:room]:
        run.stop_at(end, Stop(lasts=True))
    for run, end, stop in trails if 2 * len(trails) <= room else ():
        run.stop_at(end, stop)
    return runs


def _runs_of_a_pass(batch: Batch, recurrence: Recurrence) -> list[_Run]:
    """Rows part only on a grid, and run the few shared tokens after that again. So all pieces have even lengths.

    That keeps them off a layer's path for one token, whose GPU kernels have no backward pass. A scan that cannot
    resume runs whole rows.
    """
    places = {slot: token for token, slot in enumerate(_slots_of(batch))}
    runs = []
    for segment in batch.segments:
        slots = segment.slots.tolist()
        cached = next(at for at, slot in enumerate(slots) if slot in places)
        shared = len(slots) - segment.queries - cached
        start = cached + (shared - shared % _GRID if recurrence.resumes else 0)
        runs.append(run := _run_of(segment, start, [places[slot] for slot in slots[start:]]))
        if len(run.tokens) % 2:
            run.tokens.append(run.tokens[-1])
            run.slots.append(0)
    parents = {run.parent for run in runs} - {0}
    for run in runs:
        run.stops = {end: Stop() for end, slot in enumerate(run.slots, 1) if slot in parents}
    return runs


def _slots_of(batch: Batch) -> list[int]:
    return [slot for segment in batch.segments for slot in segment.slots[-segment.queries :].tolist()]
