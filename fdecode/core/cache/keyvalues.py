"""The KV cache of a batch: a table of its rows' tokens, and the store that has their keys, values and checkpoints."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.base.torch_internals import AttributeKey, PyTree, register_pytree_node
from fdecode.core.base.tracing import is_traced
from fdecode.core.base.transfers import fetch
from fdecode.core.cache.cache import UNLIMITED, KVCache
from fdecode.core.cache.checkpoints import Checkpoint, Stack
from fdecode.core.cache.plain import Plain
from fdecode.core.cache.pool import Pool
from fdecode.core.cache.slots import Block, Buffer, Rows, Table, Writes, right_aligned
from fdecode.core.cache.tape import Tape
from fdecode.core.model.packing import Recurrence

Store: TypeAlias = Pool | Tape

MOST_RECORDED = 64  # tokens in one scan, which then holds a whole state for each


def may_write_in_place() -> bool:
    return not is_traced() and not torch.is_grad_enabled()


class KeyValues(KVCache):
    """Selecting, cropping and joining change the table alone. Under a transform it has no store, but a plain form."""

    _plain: Plain

    def __init__(self, store: Store, table: Table, extends: KeyValues | None = None) -> None:
        self.store: Store | None = store
        self.table = table  # a pool that shrinks replaces it
        self.owns_room = extends is not None  # whether the array that it is a view of has spare columns for it
        store.hold(self, extends)

    @staticmethod
    def of(plain: PyTree) -> KeyValues:
        """From a `Plain`, though a transform may put anything in its place."""
        node = object.__new__(KeyValues)
        node.store, node._plain = None, plain
        return node

    def plain(self) -> Plain:
        """Its plain form, which no later write will touch."""
        if self.store is None:
            return self._plain
        with self.store.lock:
            block, last = Block(self.table), self.last_checkpoints()
            tensors = {index: block.gather(buffer) for index, buffer in sorted(self.store.current().items())}
        return Plain.of(tensors, Stack(last).copies() if last else {}, self.recurrence(), block.table.shape)

    def layer(self, index: int) -> tuple[Rows, Rows]:
        """A copy of one layer's keys and values."""
        if self.store is None:
            return self._plain.layers()[2 * index], self._plain.layers()[2 * index + 1]
        with self.store.lock:
            block, buffers = Block(self.table), self.store.current()
            return block.gather(buffers[2 * index]), block.gather(buffers[2 * index + 1])

    def slots(self) -> Table:
        """Its table. In the plain form, every position counts as a token of its own."""
        if self.store is not None:
            return self.table
        rows, width = self._plain.shape()
        return 1 + np.arange(rows * width).reshape(rows, width)

    def recurrence(self) -> Recurrence | None:
        return self._plain.recurrence if self.store is None else self.store.checkpoints.recurrence

    def last_checkpoints(self) -> list[Checkpoint]:
        """Those after its last position, or none if any is lacking. A row with padding there borrows another's."""
        assert self.store is not None
        with self.store.lock:
            slots, held = self.table[:, -1:].ravel().tolist(), self.store.checkpoints
            some = max(slots, default=0)
            found = [each for slot in slots if (each := held.by_slot.get(slot or some))]
        held.await_writes(found)
        return found if len(found) == len(slots) else []

    def can_go_on(self) -> bool:
        if self.recurrence() is None:
            return True
        return len(self._plain.states if self.store is None else self.last_checkpoints()) > 0

    def reruns(self, back: list[int], width: int) -> list[int]:
        if self.recurrence() is None:
            return back
        if self.store is None:
            return [width if dropped or not self._plain.states else 0 for dropped in back]
        with self.store.lock:
            latest = self.store.checkpoints.latest
            return [width - latest(row, width - dropped)[0] for row, dropped in zip(self.table, back, strict=True)]

    def max_query_length(self) -> int:
        if (recurrence := self.recurrence()) is None or recurrence.resumes:
            return UNLIMITED
        return MOST_RECORDED if recurrence.records else 1

    def _with_table(self, change: Callable[[Table], Table]) -> KeyValues:
        assert self.store is not None
        with self.store.lock:
            return KeyValues(self.store, change(self.table))

    def extended(self, columns: Table | list[list[int]]) -> KeyValues:
        """With further columns. The first to extend a table takes its spare room, so a decode step copies no table."""
        assert self.store is not None
        with self.store.lock:
            (rows, width), end = self.table.shape, self.table.shape[1] + len(columns[0])
            room, self.owns_room = self.table.base if self.owns_room else None, False
            if room is None or room.shape[1] < end:
                room = np.empty((rows, end + end // 8 + 16), np.int64)
                room[:, :width] = self.table
            room[:, width:end] = columns
            return KeyValues(self.store, room[:, :end], extends=self)

    def is_table(self) -> bool:
        return self.store is not None

    def stores(self) -> list[Store]:
        return [] if self.store is None else [self.store]

    def max_rewind(self, width: int) -> int:
        return UNLIMITED

    def select(self, rows: Int[Tensor, "rows"]) -> KeyValues:
        if self.store is None or is_traced():
            return KeyValues.of(self.plain().select(rows))
        return self._with_table(lambda table: table[fetch(rows).numpy()])

    def only(self, kept: Bool[Tensor, "batch width"]) -> KeyValues:
        return self._with_table(lambda table: table[:, table.shape[1] - kept.shape[1] :] * kept.cpu().numpy())

    def crop(self, back: list[int], width: int, new_width: int) -> KeyValues:
        if self.store is None:
            return KeyValues.of(self._plain.crop(back, new_width))
        spans = [slice(max(0, width - dropped - new_width), width - dropped) for dropped in back]
        return self._with_table(lambda table: right_aligned(list(map(operator.getitem, table, spans)), new_width))

    def blank(self, rows: int, width: int) -> KeyValues:
        if self.store is not None:
            return KeyValues(self.store, np.zeros((rows, width), np.int64))
        return KeyValues.of(self._plain.blank(rows, width))

    def join(self, others: Sequence[KVCache]) -> KeyValues | None:
        parts = [part for part in (self, *others) if isinstance(part, KeyValues)]
        if len(parts) <= len(others):
            return None
        if self.store is None or any(part.store is not self.store for part in parts):
            if is_traced() or all(part.store is None for part in parts):
                return KeyValues.of(self.plain().join([part.plain() for part in parts[1:]]))
            parts = in_one_store(parts)[1]
        return parts[0]._with_table(lambda _: np.concatenate([part.table for part in parts]))

    def __reduce__(self) -> tuple[object, ...]:
        if self.store is None:
            return KeyValues.of, (self._plain,)
        contents, (table,) = _compact([self])
        alone = {slot: replace(each, place=each.alone()) for slot, each in contents.checkpoints.items()}
        return _restored, (contents._replace(checkpoints=alone), table)


def in_one_store(parts: Sequence[KeyValues], default: Callable[[], Pool] = Pool) -> tuple[Store, list[KeyValues]]:
    """A store that the next call may add to, and the parts with their tokens in it.

    That is the largest of their pools, or else the `default`. Under autograd it is a new tape.
    """
    pools = [part.store for part in parts if isinstance(part.store, Pool)]
    if not torch.is_grad_enabled() and len(pools) == len(parts) and len(set(pools)) == 1:
        return pools[0], list(parts)
    largest = max(pools, key=lambda pool: pool.allocator.capacity, default=None)
    store = Tape() if torch.is_grad_enabled() else largest or default()
    strangers: dict[object, list[KeyValues]] = {}
    for part in parts:
        if part.store is not store:
            strangers.setdefault(part.store or part, []).append(part)
    moved: dict[KeyValues, KeyValues] = {}
    for group in strangers.values():
        moved |= zip(group, _copied_to(store, *_compact(group)), strict=True)
    return store, [moved.get(part, part) for part in parts]


class _Contents(NamedTuple):
    """Some tokens of a store, numbered from 1."""

    buffers: dict[int, Buffer]
    checkpoints: dict[int, Checkpoint]
    recurrence: Recurrence | None


def _compact(parts: Sequence[KeyValues]) -> tuple[_Contents, list[Table]]:
    """The tokens of parts with one store, each once, and their tables."""
    store, recurrence = parts[0].store, parts[0].recurrence()
    if store is None:
        plain = parts[0].plain()
        rows, width = plain.shape()
        buffers = {index: each.transpose(0, 1).flatten(1, 2) for index, each in plain.layers().items()}
        last = {(row + 1) * width: Checkpoint((plain.states, row), width) for row in range(rows) if plain.states}
        return _Contents(buffers, last, recurrence), [parts[0].slots()] * len(parts)
    with store.lock:
        slots = np.unique(np.concatenate([[0], *(part.table.ravel() for part in parts)]))
        block, checkpoints = Block(slots[None, 1:]), store.checkpoints.among(slots) if recurrence else {}
        buffers = {index: block.gather(buffer)[0] for index, buffer in store.current().items()}
        return _Contents(buffers, checkpoints, recurrence), [np.searchsorted(slots, part.table) for part in parts]


def _copied_to(store: Store, contents: _Contents, tables: Sequence[Table]) -> list[KeyValues]:
    with store.lease() as lease:
        slots = lease.claim(max(int(table.max(initial=0)) for table in tables), lambda: 0)
        writes = Writes(slots.tolist())
        for index, buffer in contents.buffers.items():
            store.write(index, writes, buffer)
        copies = [KeyValues(store, np.append(0, slots)[table]) for table in tables]
        if contents.recurrence is not None:
            moved = {slots.item(number - 1): each for number, each in contents.checkpoints.items()}
            store.checkpoints.keep(moved, contents.recurrence)
        return copies


def _restored(contents: _Contents, table: Table) -> KeyValues:
    with torch.no_grad():
        return _copied_to(Pool(), contents, [table])[0]


def _children(node: KeyValues) -> list[PyTree]:
    return [Plain({}, {}, None) if node.store is not None and torch.compiler.is_compiling() else node.plain()]


def _unflatten(children: Iterable[PyTree], context: None) -> KeyValues:
    return KeyValues.of(next(iter(children)))


register_pytree_node(
    KeyValues,
    lambda node: (_children(node), None),
    _unflatten,
    flatten_with_keys_fn=lambda node: ([(AttributeKey("_plain"), *_children(node))], None),  # pyright: ignore
)
