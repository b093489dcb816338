"""The self-attention cache of a batch: a table of its rows' tokens, and the store that has their keys and values."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.base.torch_internals import AttributeKey, PyTree, register_pytree_node
from fdecode.core.base.tracing import is_traced
from fdecode.core.base.transfers import fetch, send
from fdecode.core.cache.cache import UNLIMITED, KVCache, crop_rows
from fdecode.core.cache.layout import Table
from fdecode.core.cache.pool import Block, Entries, Pool, Rows, pool_for
from fdecode.core.cache.tape import Tape

Store: TypeAlias = Pool | Tape


def may_write_in_place() -> bool:
    return not is_traced() and not torch.is_grad_enabled()


class KeyValues(KVCache):
    """Selecting, cropping and joining change the table alone.

    Transforms need plain batch-first tensors. In that form there is no store, and every change copies.
    """

    _tensors: dict[int, Rows]  # in the plain form

    def __init__(self, store: Store, table: Table) -> None:
        self.store: Store | None = store
        self.table = table
        store.hold(self)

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
        copies = {index: self.store.copy_of(index, self.table.ravel()) for index in self.store.indices()}
        return {index: entries.unflatten(1, self.table.shape).transpose(0, 1) for index, entries in copies.items()}

    def is_table(self) -> bool:
        return self.store is not None

    def is_pooled(self) -> bool:
        return self.store is not None

    def max_rewind(self, width: int) -> int:
        return UNLIMITED

    def select(self, rows: Int[Tensor, "rows"]) -> KeyValues:
        if self.store is None or is_traced():
            return KeyValues.plain({index: each[send(rows, each.device)] for index, each in self.tensors().items()})
        return KeyValues(self.store, self.table[fetch(rows).numpy()])

    def only(self, kept: Bool[Tensor, "batch width"]) -> KeyValues:
        assert self.store is not None
        return KeyValues(self.store, self.table[:, self.table.shape[1] - kept.shape[1] :] * kept.cpu().numpy())

    def crop(self, back: list[int], width: int, new_width: int) -> KeyValues:
        if self.store is None:
            return KeyValues.plain(
                {index: crop_rows(each, back, new_width, 2) for index, each in self._tensors.items()}
            )
        ends = [width - dropped for dropped in back]
        rows = [row[max(0, end - new_width) : end] for row, end in zip(self.table, ends, strict=True)]
        return KeyValues(self.store, right_aligned(rows, new_width))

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
        assert parts[0].store is not None
        return KeyValues(parts[0].store, np.concatenate([part.table for part in parts]))

    def __reduce__(self) -> tuple[object, ...]:
        if self.store is None:
            return KeyValues.plain, ({index: each.clone() for index, each in self._tensors.items()},)
        entries, (table,) = _compact([self])
        return _restored, (entries, table)


def right_aligned(rows: Sequence[Int[np.ndarray, "_"]], width: int) -> Table:
    table = np.zeros((len(rows), width), np.int64)
    for into, row in zip(table, rows, strict=True):
        into[width - len(row) :] = row
    return table


def in_one_store(parts: Sequence[KeyValues], weights: Hashable = None) -> tuple[Store, list[KeyValues]]:
    """A store that the next call may add to, and the parts with their tokens in it.

    That is the largest of their pools, or else that of the `weights`. Under autograd it is a new tape.
    """
    by_store: dict[int, list[KeyValues]] = {}
    for part in parts:
        by_store.setdefault(id(part.store or part), []).append(part)
    store: Store = Tape({})
    if not torch.is_grad_enabled():
        pools = [part.store for part in parts if isinstance(part.store, Pool)]
        largest = max(pools, key=lambda pool: len(pool.layout.token_in), default=None)
        store = largest or (Pool() if weights is None else pool_for(weights))
    moved: dict[int, KeyValues] = {}
    for group in by_store.values():
        if group[0].store is not store:
            moved |= zip(map(id, group), _copied_to(store, *_compact(group)), strict=True)
    return store, [moved.get(id(part), part) for part in parts]


def _compact(parts: Sequence[KeyValues]) -> tuple[dict[int, Entries], list[Table]]:
    """The tokens of parts with one store, each once, and their tables, numbered from 1 in that order."""
    store = parts[0].store
    if store is None:
        tensors = parts[0].tensors()
        rows, _, width, _ = next(iter(tensors.values())).shape
        table = 1 + np.arange(rows * width).reshape(rows, width)
        return {index: each.transpose(0, 1).flatten(1, 2) for index, each in tensors.items()}, [table] * len(parts)
    tokens = np.unique(np.concatenate([[0], *(part.table.ravel() for part in parts)]))
    entries = {index: store.copy_of(index, tokens[1:]) for index in store.indices()}
    return entries, [np.searchsorted(tokens, part.table) for part in parts]


def _copied_to(store: Store, entries: dict[int, Entries], tables: Sequence[Table]) -> list[KeyValues]:
    with store.lock:
        tokens = store.new_numbers(max(int(table.max(initial=0)) for table in tables))
        parts = [KeyValues(store, np.append(0, tokens)[table]) for table in tables]
        store.place(tokens, [tokens[None]] if len(tokens) else [], 0)
    block = Block(tokens[None])
    for index, each in entries.items():
        store.write(index, block, each[None])
    store.vouch_for(block, [each[None] for each in entries.values()])
    return parts


def _restored(entries: dict[int, Entries], table: Table) -> KeyValues:
    with torch.no_grad():
        return _copied_to(Pool(), entries, [table])[0]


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
