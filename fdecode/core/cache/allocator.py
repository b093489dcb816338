"""Which slots of a pool are free. This is bookkeeping on the host, and touches no keys or values.

Nothing counts references to a slot. A sweep marks the slots that living tables name, and frees the rest. So an
interrupted call harms nothing: no table names its slots any more, and the next sweep frees them.
"""

import weakref
from collections.abc import Callable
from typing import Protocol, runtime_checkable

import numpy as np
from jaxtyping import Bool

from fdecode.core.cache.slots import Numbers, Table


@runtime_checkable
class Holder(Protocol):
    table: Table


class Allocator:
    def __init__(self) -> None:
        self.capacity, self.highest = 1, 0  # the latter of the slots that were ever taken
        self.free: Numbers = np.zeros(0, np.int64)  # in order, so that a prompt mostly gets consecutive slots
        self.holders: dict[weakref.ref[Holder], int] = {}  # each with the most slots that it could free by going
        self.until_sweep = 0  # another sweep is worth its cost once tables with so many entries have gone

    def take(self, count: int) -> Numbers:
        taken, self.free = self.free[:count], self.free[count:]
        self.highest = max(self.highest, taken.item(-1) if count else 0)
        return taken

    def add(
        self, holder: Holder, on_drop: Callable[[weakref.ref[Holder]], None], extends: Holder | None = None
    ) -> weakref.ref[Holder]:
        """Keep the holder's slots for as long as it lives. One that it `extends` can then free nothing by itself."""
        self.holders[reference := weakref.ref(holder, on_drop)] = holder.table.size
        if extends is not None:
            self.holders[weakref.ref(extends)] = 0
        return reference

    def drop(self, gone: weakref.ref[Holder]) -> None:
        self.until_sweep -= self.holders.pop(gone, 0)

    def living(self) -> list[Holder]:
        return [holder for each in list(self.holders) if (holder := each()) is not None]

    def sweep(self) -> Bool[np.ndarray, "capacity"]:
        """Free what no table names, and return which slots are still in use."""
        used, work = np.zeros(self.capacity, bool), self.capacity
        used[0] = True
        for holder in self.living():
            used[holder.table] = True
            self.holders[weakref.ref(holder)] = holder.table.size
            work += holder.table.size
        self.free, self.until_sweep = np.flatnonzero(~used), work // 8
        return used
