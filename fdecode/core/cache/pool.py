"""The pool: every token's keys and values, written once, and shared by all the tables that name the token's slot.

It grows by a factor when it is full, and slots keep their numbers. Once it is mostly empty and no call is running, it
shrinks. Only that renumbers slots.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from itertools import starmap
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.base.cuda import Streams
from fdecode.core.base.errors import OutOfMemory
from fdecode.core.base.locks import fork_safe_lock, run_if_free
from fdecode.core.base.memory import (
    clear_if_out_of_memory,
    is_out_of_memory,
    may_run_operators,
    return_to_gpu,
    return_to_system,
)
from fdecode.core.base.torch_internals import inference_mode
from fdecode.core.base.transfers import CPU
from fdecode.core.cache.allocator import Allocator, Holder
from fdecode.core.cache.checkpoints import Checkpoints
from fdecode.core.cache.slots import Buffer, Index, Numbers, Writes, token_bytes

T = TypeVar("T")

_SMALL = 256  # tokens: a pool that has never held more does not shrink
_LEAST_ROOM = 512  # tokens, if so many may follow
_MOST_IDLE = 2**29  # bytes of old buffers that a GPU keeps while the pool grows
_NO_SLOTS = np.zeros((1, 0), np.int64)

_pools: weakref.WeakValueDictionary[Hashable, Pool] = weakref.WeakValueDictionary()
_owners: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()  # the identity of each one's weights
_lock = fork_safe_lock()


def pool_for(weights: Hashable) -> Pool:
    """The pool in which packed calls on these weights begin, which lives as long as a state uses it."""
    with _lock:
        return _pools.get(weights) or _pools.setdefault(weights, Pool())


def note_owner(stores: Iterable[object], identity: str) -> None:
    with _lock:
        _owners.update(dict.fromkeys(stores, identity))


def pools_of(identity: str) -> list[Pool]:
    """Those that living states have from these weights, also from before an update."""
    with _lock:
        return [pool for pool, owner in _owners.items() if owner == identity and isinstance(pool, Pool)]


class EntryForm(NamedTuple):
    """What a token has in one buffer."""

    heads: int
    dim: int
    dtype: torch.dtype


def form_of(buffer: Buffer) -> EntryForm:
    return EntryForm(len(buffer), buffer.shape[2], buffer.dtype)


class Buffers(dict[int, Buffer]):
    """A pool has new ones whenever a buffer moves, so each kernel may keep their `addresses` here."""

    @cached_property
    def addresses(self) -> dict[object, object]:
        return {}


class Lease:
    """A call's hold on a pool, which keeps the slots that it has claimed. Until it ends, no slot is renumbered.

    It ends when it is dropped, or sooner with its `with` block, since an exception may keep it alive for long.
    """

    def __init__(self, pool: Pool) -> None:
        self.store, self.table = pool, _NO_SLOTS

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, *_: object) -> None:
        self.store.leases.discard(weakref.ref(self))

    def claim(self, count: int, budget: Callable[[], int]) -> Numbers:
        """Slots for new tokens. If the pool must grow, it is told how many more tokens may follow."""
        with self.store.lock:
            if len(self.store.allocator.free) < count:
                self.store.make_room(count, budget())
            self.table = self.store.allocator.take(count)[None]
            self.store.checkpoints.forget(self.table[0])
        return self.table[0]


class Pool:
    """Hold `lock` or a lease from reading a table until a holder has what was derived from it."""

    def __init__(self) -> None:
        self.lock, self.allocator, self.buffers = fork_safe_lock(), Allocator(), Buffers()
        self.leases: set[weakref.ref[Holder]] = set()
        self.streams, self.checkpoints = Streams(), Checkpoints(self.lock)

    def hold(self, holder: Holder, extends: Holder | None = None) -> None:
        with self.lock:  # a sweep under way could see neither it nor what it was derived from
            self.allocator.add(holder, self._on_drop, extends)

    def lease(self) -> Lease:
        with self.lock:
            self.leases.add(self.allocator.add(lease := Lease(self), self._on_drop))
        return lease

    def write(self, index: int, writes: Writes, new: Shaped[Tensor, "heads tokens dim"]) -> Buffer:
        """Store one layer's keys or values of a call's tokens, and return the buffer to read them from."""
        with self.lock:
            if (buffer := self.buffers.get(index)) is None:
                buffer = self._allocate(index, new.new_zeros(len(new), 1, new.shape[2]), self.allocator.capacity)
            self.streams.join(buffer.device, [buffer])
            if new.dtype is not buffer.dtype:  # as after autocast. Nothing is rounded, so no state affects another
                new = new.to(torch.promote_types(buffer.dtype, new.dtype))
                if new.dtype is not buffer.dtype:
                    buffer = self._allocate(index, buffer.to(new.dtype), buffer.shape[1])
            buffer.index_copy_(1, writes.slots.on(buffer.device), writes.tokens.select(new, 1))
        return buffer

    def current(self) -> Buffers:
        """The buffers, for work on this thread's stream. Hold the lock."""
        for buffer in self.buffers.values():
            self.streams.join(buffer.device, [buffer])
        return self.buffers

    def run_kernel(
        self, forms: Mapping[int, EntryForm], kernel: Callable[[Buffers], T], device: torch.device = CPU
    ) -> T:
        """Run a kernel that writes the buffers itself.

        A GPU's is only queued, so it keeps the lock. A CPU's runs without, and again if the buffers move meanwhile.
        """
        with self.lock:
            for index in () if len(self.buffers) == len(forms) else forms.keys() - self.buffers.keys():
                heads, dim, dtype = forms[index]
                self._allocate(index, torch.zeros(heads, 1, dim, dtype=dtype, device=device), self.allocator.capacity)
            buffers = self.buffers
            if device != CPU:
                self.streams.join(device, buffers.values())
                return kernel(buffers)
        result = kernel(buffers)
        with self.lock:
            return result if self.buffers is buffers else kernel(self.buffers)

    def tidy(self, *, coming: int = 0, ends_call: bool = False) -> None:
        """Drop checkpoints, if with those `coming` they pass the cap, or what was last kept by over an eighth."""
        if (checkpoints := self.checkpoints).by_slot:
            with self.lock:
                checkpoints.clock += ends_call
                if len(checkpoints.by_slot) + coming > checkpoints.next_tidy:
                    self._tidy(coming)

    def _tidy(self, coming: int = 0) -> None:
        if self.checkpoints.by_slot:
            tables = [holder.table for holder in self.allocator.living() if not isinstance(holder, Lease)]
            self.checkpoints.tidy(tables, self.allocator.capacity, coming)

    def usage(self) -> tuple[int, int]:
        """The bytes of its living tokens, and of all its slots, each with those of its checkpoints."""
        with self.lock:
            self._tidy()
            size, states = token_bytes(self.buffers), len(self.checkpoints.by_slot) * self.checkpoints.state_bytes
            return size * (int(self.allocator.sweep().sum()) - 1) + states, size * self.allocator.capacity + states

    def make_room(self, count: int, budget: int) -> None:
        """Sweep, and grow unless that frees plenty. Buffers move one at a time, so the pool is never held twice."""
        allocator, old = self.allocator, self.allocator.capacity
        needed = int(allocator.sweep().sum()) + count
        if needed + old // 8 <= old:
            return
        capacity = max(old + old // 4, needed + min(budget, max(needed // 2, _LEAST_ROOM)))
        try:
            freed = 0  # the old buffers are too small to be used again
            for index in list(self.current()):
                freed += self.buffers[index].nbytes
                device = self._allocate(index, self.buffers[index], capacity).device
                if device != CPU and freed >= _MOST_IDLE:
                    return_to_gpu(device)
                    freed = 0
        except OutOfMemory:
            for index in [index for index, buffer in self.buffers.items() if buffer.shape[1] > old]:
                self._allocate(index, self.buffers[index], old)
            raise
        allocator.capacity = capacity
        allocator.free = np.concatenate([allocator.free, np.arange(old, capacity)])
        return_to_system(freed)

    def _allocate(self, index: int, old: Buffer, capacity: int) -> Buffer:
        self.buffers = Buffers(self.buffers | {index: (buffer := _resized(old, capacity))})
        return buffer

    def _on_drop(self, gone: weakref.ref[Holder]) -> None:
        """Python calls this when a table or a lease goes, on any thread and at any point of any code."""
        self.allocator.drop(gone)
        self.leases.discard(gone)
        # Tables that go while it shrinks find the lock taken, so it looks again.
        while self.allocator.until_sweep <= 0 and not self.leases and self.allocator.holders:
            try:
                with clear_if_out_of_memory():
                    if not run_if_free(self.lock, self._shrink):
                        return
            except OutOfMemory:
                return

    def _shrink(self) -> bool:
        """If two thirds of what it has held are free, move the tokens into a smaller pool, and renumber every table.

        Returns whether it may be worth another try.
        """
        if self.leases or not may_run_operators():
            return False
        self._tidy()
        allocator, holders = self.allocator, self.allocator.living()
        count = int((used := allocator.sweep()).sum())
        if allocator.highest <= max(_SMALL, 3 * count):
            return allocator.until_sweep > 0
        kept, renumbered, capacity = Index(np.flatnonzero(used).tolist()), used.cumsum() - 1, count + count // 4
        old = self.current()
        buffers = Buffers({index: _resized(buffer, capacity, kept) for index, buffer in old.items()})
        changes = [(holder, "table", renumbered.take(holder.table)) for holder in holders]
        changes += [(self, "buffers", buffers), (allocator, "capacity", capacity), (allocator, "highest", count)]
        changes += [(allocator, "free", np.arange(count, capacity)), (allocator, "until_sweep", capacity // 8)]
        moved = {renumbered.item(slot): each for slot, each in self.checkpoints.by_slot.items() if used[slot]}
        changes += [(self.checkpoints, "by_slot", moved)]
        list(starmap(setattr, changes))  # no Python runs in between, so no interrupt can leave it half done
        freed, old = len(used) * token_bytes(old), None
        return_to_system(freed)
        return True


def _resized(old: Buffer, capacity: int, kept: Index | None = None) -> Buffer:
    """A buffer of so many slots, which begins with the `kept` ones of the old, or with as many as fit."""
    try:
        with inference_mode(False):  # torch would forbid later writes into a tensor that was made in inference mode
            entries = old[:, :capacity] if kept is None else kept.select(old, 1)
            buffer = old.new_empty(len(old), capacity, old.shape[2])
            buffer[:, : entries.shape[1]] = entries
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(
            f"The KV cache cannot grow to {capacity:,} tokens, since {old.device} is out of memory. Every state is "
            "still good. Drop those that you no longer need, or run fewer or shorter rows."
        ) from None
    return buffer
