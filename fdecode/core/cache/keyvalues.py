"""The self-attention cache of a batch: a table of its rows' tokens, and the store that has their keys and values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.base.torch_internals import AttributeKey, PyTree, register_pytree_node
from fdecode.core.base.tracing import is_traced
from fdecode.core.base.transfers import fetch, send
from fdecode.core.cache.cache import UNLIMITED, KVCache, crop_rows
from fdecode.core.cache.pool import Pool
from fdecode.core.cache.slots import Block, Buffer, Rows, Table, Writes, right_aligned
from fdecode.core.cache.tape import Tape

Store: TypeAlias = Pool | Tape


def may_write_in_place() -> bool:
    return not is_traced() and not torch.is_grad_enabled()


class KeyValues(KVCache):
    """Selecting, cropping and joining change the table alone.

    Transforms need plain batch-first tensors. In that form there is no store, and every change copies.
    """

    _tensors: dict[int, Rows]  # in the plain form

    def __init__(self, store: Store, table: Table, extends: KeyValues | None = None) -> None:
        self.store: Store | None = store
        self.table = table  # a pool that shrinks replaces it
        self.owns_room = extends is not None  # whether the array that it is a view of has spare columns for it
        store.hold(self, extends)

    @staticmethod
    def plain(tensors: PyTree) -> KeyValues:
        """From `Rows` by index, though a transform may put anything in place of those."""
        node = object.__new__(KeyValues)
        node.store, node._tensors = None, tensors
        return node

    def tensors(self) -> dict[int, Rows]:
        """Its plain form, which no later write will touch."""
        if self.store is None:
            return self._tensors
        with self.store.lock:
            block = Block(self.table)
            return {index: block.gather(buffer) for index, buffer in sorted(self.store.current().items())}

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
            return KeyValues.plain({index: each[send(rows, each.device)] for index, each in self.tensors().items()})
        return self._with_table(lambda table: table[fetch(rows).numpy()])

    def only(self, kept: Bool[Tensor, "batch width"]) -> KeyValues:
        return self._with_table(lambda table: table[:, table.shape[1] - kept.shape[1] :] * kept.cpu().numpy())

    def crop(self, back: list[int], width: int, new_width: int) -> KeyValues:
        if self.store is None:
            return KeyValues.plain(
                {index: crop_rows(each, back, new_width, 2) for index, each in self._tensors.items()}
            )
        spans = [slice(max(0, width - dropped - new_width), width - dropped) for dropped in back]
        return self._with_table(lambda table: right_aligned(list(map(operator.getitem, table, spans)), new_width))

    def blank(self, rows: int, width: int) -> KeyValues:
        if self.store is not None:
            return KeyValues(self.store, np.zeros((rows, width), np.int64))
        shapes = {index: (rows, each.shape[1], width, each.shape[3]) for index, each in self._tensors.items()}
        return KeyValues.plain({index: self._tensors[index].new_zeros(shape) for index, shape in shapes.items()})

    def join(self, others: Sequence[KVCache]) -> KeyValues | None:
        parts = [part for part in (self, *others) if isinstance(part, KeyValues)]
        if len(parts) <= len(others):
            return None
        if self.store is None or any(part.store is not self.store for part in parts):
            if is_traced() or all(part.store is None for part in parts):
                tensors = [part.tensors() for part in parts]
                return KeyValues.plain({index: torch.cat([each[index] for each in tensors]) for index in tensors[0]})
            parts = in_one_store(parts)[1]
        return parts[0]._with_table(lambda _: np.concatenate([part.table for part in parts]))

    def __reduce__(self) -> tuple[object, ...]:
        if self.store is None:
            return KeyValues.plain, ({index: each.clone() for index, each in self._tensors.items()},)
        buffers, (table,) = _compact([self])
        return _restored, (buffers, table)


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


def _compact(parts: Sequence[KeyValues]) -> tuple[dict[int, Buffer], list[Table]]:
    """The tokens of parts with one store, each once, and their tables, numbered from 1 in that order."""
    store = parts[0].store
    if store is None:
        tensors = parts[0].tensors()
        rows, _, width, _ = next(iter(tensors.values())).shape
        table = 1 + np.arange(rows * width).reshape(rows, width)
        return {index: each.transpose(0, 1).flatten(1, 2) for index, each in tensors.items()}, [table] * len(parts)
    with store.lock:
        slots = np.unique(np.concatenate([[0], *(part.table.ravel() for part in parts)]))
        block = Block(slots[None, 1:])
        buffers = {index: block.gather(buffer)[0] for index, buffer in store.current().items()}
        return buffers, [np.searchsorted(slots, part.table) for part in parts]


def _copied_to(store: Store, buffers: dict[int, Buffer], tables: Sequence[Table]) -> list[KeyValues]:
    with store.lease() as lease:
        slots = lease.claim(max(int(table.max(initial=0)) for table in tables), lambda: 0)
        writes = Writes(slots.tolist())
        for index, buffer in buffers.items():
            store.write(index, writes, buffer)
        return [KeyValues(store, np.append(0, slots)[table]) for table in tables]


def _restored(buffers: dict[int, Buffer], table: Table) -> KeyValues:
    with torch.no_grad():
        return _copied_to(Pool(), buffers, [table])[0]


def _children(node: KeyValues) -> list[PyTree]:
    if node.store is None:
        return [node._tensors]
    return [{} if torch.compiler.is_compiling() else node.tensors()]


def _unflatten(children: Iterable[PyTree], context: None) -> KeyValues:
    return KeyValues.plain(next(iter(children)))


register_pytree_node(
    KeyValues,
    lambda node: (_children(node), None),
    _unflatten,
    flatten_with_keys_fn=lambda node: ([(AttributeKey("_tensors"), *_children(node))], None),  # pyright: ignore
)
