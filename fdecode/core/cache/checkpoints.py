"""The states of recurrent layers, each under the slot of the token that it follows.

A row can go on only from a checkpoint, and the tokens after that run again. So dropping one costs nothing but time.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.base.cuda import Streams
from fdecode.core.base.memory import is_worth_mapping, lasting_copy, return_to_system
from fdecode.core.cache.slots import Numbers, Table
from fdecode.core.model.packing import Recurrence

StateName: TypeAlias = tuple[int, str, int]
"""A layer, "conv" or "scan", and which of that layer's states it is."""

States: TypeAlias = dict[StateName, Shaped[Tensor, "_rows ..."]]

MOST_BYTES, LEAST_ROOM = 900 * 10**6, 32  # the cap is so many bytes, or so many checkpoints if that is more
TRAIL = 2  # those before a row's last: after a rewind by one, the token before that runs again for its logits
_RUNNING = 8  # calls. A row's last checkpoint, if one of those made it, is not counted and never dropped


def room_for(state_bytes: int) -> int:
    """How many checkpoints fit under the cap."""
    return max(LEAST_ROOM, MOST_BYTES // max(1, state_bytes))


def interval_for(state_bytes: int) -> int:
    """How many tokens apart they are kept. Up to 512, that makes them cost at most 16 kB a token."""
    return next((tokens for tokens in (64, 128, 256) if state_bytes <= tokens * 2**14), 512)


def bytes_of(states: States) -> int:
    """Of one row."""
    return sum(each.nbytes // len(each) for each in states.values())


class CacheUnusable(Exception):
    """A call cannot go on from a cache after all, for lack of a checkpoint. The arguments say whose, by index."""


@dataclass(slots=True, eq=False)
class Checkpoint:
    place: tuple[States, int]  # the rows of one call share their tensors, and it has one row of those
    length: int  # of the row up to it
    trail: int = TRAIL  # how many of the tokens before it keep theirs, while it is a row's last
    lasts: bool = False  # whether it is kept once its row has gone on
    is_continued: bool = False
    is_copied_out: bool = False
    is_reserved: bool = False  # for a call that was cut short. Until one goes on from it, it is outside the cap
    made: int = 0  # the call that last ended at it
    used: int = 0  # and that which last did so or went on from it

    def go_on(self, clock: int, *, begins_turn: bool = False) -> None:
        """It lasts if it ends a turn, or if it is a fork: another row has gone on from it before."""
        self.lasts = self.lasts or begins_turn or self.is_continued
        self.is_continued, self.is_reserved, self.used = True, False, clock

    def alone(self) -> tuple[States, int]:
        """A place that keeps no other row alive."""
        states, row = self.place
        return {name: lasting_copy(each[row : row + 1]) for name, each in states.items()}, 0


class Stack:
    """Checkpoints as the rows of a batch. In a decode step those are mostly one run of the last step's."""

    def __init__(self, checkpoints: Iterable[Checkpoint]) -> None:
        self.runs: list[tuple[States, int, int]] = []
        for states, row in (each.place for each in checkpoints):
            goes_on = self.runs and self.runs[-1][0] is states and self.runs[-1][2] == row
            self.runs.append((states, self.runs.pop()[1] if goes_on else row, row + 1))

    def parts(self, name: StateName) -> list[Shaped[Tensor, "_ ..."]]:
        return [states[name][first:end] for states, first, end in self.runs]

    def copy_of(self, name: StateName) -> Shaped[Tensor, "rows ..."]:
        """A layer may write into it."""
        return torch.cat(self.parts(name))

    def copies(self) -> States:
        return {name: self.copy_of(name) for name in sorted(self.runs[0][0])}


class Checkpoints:
    """Those of one store, under its `lock`. `recurrence` is None until a model with recurrent layers has written."""

    def __init__(self, lock: AbstractContextManager[object]) -> None:
        self.lock, self.streams = lock, Streams()
        self.by_slot: dict[int, Checkpoint] = {}
        self.recurrence: Recurrence | None = None
        self.clock = self.state_bytes = self.next_tidy = 0

    def latest(self, slots: Numbers, most: int) -> tuple[int, Checkpoint | None]:
        """How many of a row's first `most` tokens a call can go on from, and the checkpoint after those."""
        for length in range(most, 0, -1):
            if (checkpoint := self.by_slot.get(slots.item(length - 1))) is not None:
                return length, checkpoint
        return 0, None

    def await_writes(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Make them safe to use on this thread's CUDA stream."""
        blocks = {id(states): states for states, _ in (each.place for each in checkpoints)}
        tensors = [each for states in blocks.values() for each in states.values()]
        with self.lock:
            for device in {each.device for each in tensors}:
                self.streams.join(device, tensors)

    def keep(self, made: Mapping[int, Checkpoint], recurrence: Recurrence) -> None:
        """A `recurrence` that a trial has found takes the place of a padded call's guess."""
        self.await_writes(made.values())
        with self.lock:
            if self.recurrence is None or recurrence.is_tried:
                self.recurrence = recurrence
            for slot, checkpoint in made.items():
                kept = self.by_slot.setdefault(slot, checkpoint)
                kept.lasts, kept.made, kept.used = kept.lasts or checkpoint.lasts, self.clock, self.clock
                self.state_bytes = self.state_bytes or bytes_of(kept.place[0])

    def among(self, slots: Numbers) -> dict[int, Checkpoint]:
        """For another store: those of these slots, by their index."""
        found = {at: replace(each) for at, slot in enumerate(slots.tolist()) if (each := self.by_slot.get(slot))}
        self.await_writes(found.values())
        return found

    def forget(self, slots: Numbers) -> None:
        """These slots are about to hold other tokens."""
        for slot in slots.tolist() if self.by_slot else ():
            self.by_slot.pop(slot, None)

    def tidy(self, tables: Sequence[Table], capacity: int, coming: int = 0) -> None:
        """Drop those that the rows of these tables have no use for, and then those over the cap."""
        by_slot, room = self.by_slot, room_for(self.state_bytes)
        previous, running, trails, spare = dict[int, int](), set[int](), set[int](), set[int]()
        for chain in self._chains(tables, capacity):
            previous.update(zip(chain, [0, *chain], strict=False))
            last = by_slot[chain[-1]]
            trail = [slot for slot in chain[-1 - last.trail : -1] if last.length - by_slot[slot].length <= last.trail]
            is_running = self.clock - last.made <= _RUNNING
            (running if is_running else spare).add(chain[-1])
            (trails if is_running else spare).update(trail)
        # Trails are kept for all the rows that run or for none, since a part of a call's rows would have to be copied.
        # Short ones count at their full length, or they would be kept and dropped in turn.
        at_full_length = sum(by_slot[slot].trail for slot in running - trails)
        running.update(slot for slot in previous if by_slot[slot].is_reserved)
        trails = trails - running if 2 * max(len(trails - running), at_full_length) <= room else set[int]()
        spare = spare.union(slot for slot in previous if by_slot[slot].lasts) - running - trails
        kept = running | trails | spare
        excess = len(trails) + len(spare) - room * 7 // 8 if len(trails) + len(spare) > room else 0
        if excess:
            self._evict(kept, spare, previous, excess)
        for slot in by_slot.keys() - kept:
            del by_slot[slot]
        self.next_tidy = min(len(kept) * 9 // 8 + coming, room + min(len(running), room // 4))
        self._copy_out(spare)
        return_to_system(excess * self.state_bytes)

    def _chains(self, tables: Sequence[Table], capacity: int) -> Iterator[list[int]]:
        """For each row that has any, the slots of its checkpoints."""
        has = np.zeros(capacity, bool)
        has[list(self.by_slot)] = True
        for table in tables:
            marks = has[table]
            found, ends = table[marks].tolist(), marks.sum(1).cumsum().tolist()
            yield from (found[first:end] for first, end in zip([0, *ends], ends, strict=False) if first < end)

    def _evict(self, kept: set[int], spare: set[int], previous: Mapping[int, int], count: int) -> None:
        """The first to go has the fewest tokens to rebuild it from, for each call since it was used."""

        def worth(slot: int) -> float:
            own, before = self.by_slot[slot], previous[slot]
            while before and before not in kept:
                before = previous[before]
            tokens = own.length - self.by_slot[before].length if before else own.length
            return tokens / (1 + self.clock - own.used)

        queue = sorted((worth(slot), slot) for slot in spare)
        while count and queue:
            then, slot = heapq.heappop(queue)
            if (now := worth(slot)) > then:  # the one before it has gone
                heapq.heappush(queue, (now, slot))
            else:
                kept.remove(slot)
                count -= 1

    def _copy_out(self, spare: set[int]) -> None:
        """Those whose tensors also hold rows that have been dropped, and large ones that may now rest for long."""
        counts = Counter(id(each.place[0]) for each in self.by_slot.values())

        def must_move(slot: int, states: States) -> bool:
            rests = slot in spare and any(map(is_worth_mapping, states.values())) and _rows_of(states) == 1
            return rests or counts[id(states)] < _rows_of(states)

        own = [each for slot, each in self.by_slot.items() if not each.is_copied_out and must_move(slot, each.place[0])]
        self.await_writes(own)
        for checkpoint in sorted(own, key=lambda each: id(each.place[0])):
            checkpoint.place, checkpoint.is_copied_out = checkpoint.alone(), True


def _rows_of(states: States) -> int:
    return len(next(iter(states.values())))
