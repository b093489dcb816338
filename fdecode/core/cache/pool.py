"""The pool: every token's keys and values, written once, and shared by all the tables that name the token.

Nothing counts references. When room runs short, the pool marks the tokens that living tables name and frees the rest.
Each change leaves it valid, so an interrupted call harms nothing: its tokens are named by no table, and are swept.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np
import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.locks import fork_safe_lock
from fdecode.core.base.torch_internals import PyTree, inference_mode
from fdecode.core.base.transfers import send
from fdecode.core.cache.layout import Layout, Numbers, Piece, Table

Entries: TypeAlias = Shaped[Tensor, "_heads _tokens _dim"]
"""One layer's keys, or its values. Layer `i` has its keys under the index `2 * i`, and its values under the next."""

Rows: TypeAlias = Shaped[Tensor, "_rows _heads _width _dim"]

PAGE = 256  # tokens, as FlashAttention 2 wants them in a block table

_FEW_TABLES = 16  # with no more than these, a sweep is cheap enough to try whenever a slot is taken
_SMALLEST_PIECE = 256  # tokens: gathering fewer costs less than another call of attention
_PATIENCE = 8  # repack once gathers have copied this many times what a repack would

_pools: weakref.WeakValueDictionary[Hashable, Pool] = weakref.WeakValueDictionary()
_lock = fork_safe_lock()


@runtime_checkable
class Holder(Protocol):
    table: Table


class Block:
    """Tokens that every layer of one call reads, or writes. It remembers where they were found."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.pieces: dict[Layout, list[Piece]] = {}
        self.runs: dict[Layout, Numbers | None] = {}
        self.addresses: dict[Hashable, PyTree] = {}  # by layout, and by the form of a buffer


class _Buffer(NamedTuple):
    layout: Layout
    heads: int
    rows: Shaped[Tensor, "heads_and_slots dim"]  # selecting along the first axis is the way that uses several threads
    form: Hashable  # equal among buffers that have their tokens at the same addresses

    def offsets(self, slots: Int[np.ndarray, "..."], spare: int = 0) -> Int[Tensor, "_"]:
        offsets = self.layout.offsets(slots, self.heads).ravel()
        return send(np.pad(offsets, (0, spare)) if spare else offsets, self.rows.device)

    def view_of(self, piece: Piece, width: int) -> tuple[Sequence[int], Sequence[int], int]:
        """The arguments of `as_strided`."""
        (rows, start, stride), page, dim = piece, self.layout.page, self.rows.shape[1]
        stride *= 1 if page == len(self.layout.token_in) else self.heads
        offset = start // page * page * self.heads + start % page
        return (rows.stop - rows.start, self.heads, width, dim), (stride * dim, page * dim, dim, 1), offset * dim


class EntryForm(NamedTuple):
    """What a token has in one buffer."""

    heads: int
    dim: int
    dtype: torch.dtype


class OpenPool:
    """The buffers, for a kernel that reads and writes them itself. Each comes with its heads, page and dim."""

    def __init__(self, layout: Layout, buffers: Sequence[_Buffer]) -> None:
        self.layout, self.checked = layout, object()  # the last forms that the buffers were found to have
        self.buffers = [(each.rows, (each.heads, layout.page, each.rows.shape[1])) for each in buffers]
        self.described: PyTree = None  # the kernel's own account of them


def pool_for(weights: Hashable) -> Pool:
    """The one pool of these weights, which lives as long as a state uses it."""
    with _lock:
        return _pools.get(weights) or _pools.setdefault(weights, Pool())


class Pool:
    """Hold `lock` from `new_numbers` until a table that names them is held, and they are placed."""

    def __init__(self) -> None:
        self.lock = fork_safe_lock()
        self.holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self.layout = Layout(1, 1)
        self.taken = np.ones(1, bool)  # by number
        self.buffers: dict[int, _Buffer] = {}
        self.gathered = 0  # tokens copied for reading since the last repack
        self.opened: OpenPool | None = None  # until a buffer moves

    def hold(self, holder: Holder) -> None:
        with self.lock:
            self.holders.add(holder)

    def indices(self) -> list[int]:
        with self.lock:
            return sorted(self.buffers)

    def new_numbers(self, count: int) -> Numbers:
        numbers = np.flatnonzero(~self.taken)[:count]
        if len(numbers) < count:
            size = len(self.taken) + max(count, len(self.taken) // 2)
            self.layout.slot_of = np.pad(self.layout.slot_of, (0, max(0, size - len(self.layout.slot_of))))
            self.taken = np.pad(self.taken, (0, size - len(self.taken)))
            return self.new_numbers(count)
        self.layout.slot_of[numbers], self.taken[numbers] = 0, True
        return numbers

    def place(self, tokens: Numbers, blocks: Sequence[Table], budget: int, *, paged: bool = False) -> None:
        """Find slots for new tokens, so that the `blocks` which they are in can grow by `budget` and be read fast."""
        layout, work = self.layout, sum(block.size for block in blocks)
        if self.gathered <= _PATIENCE * (len(layout.token_in) + work):
            if not (left := [block for block in blocks if not layout.place_after_neighbours(block)]):
                return
            if len(self.holders) <= _FEW_TABLES:  # after a rewind, the next slot holds a token that is gone
                self._sweep()
                for block in left:
                    layout.place_after_neighbours(block)
            scattered, free = tokens[layout.slot_of[tokens] == 0], layout.free_slots()
            if len(free) < len(scattered):
                self._sweep()
                free = layout.free_slots()[len(layout.token_in) // 32 :]  # so little would only bring the next sweep
            if len(free) >= len(scattered):
                layout.place(scattered, free[len(free) - len(scattered) :])  # far from the lanes
                return
        self._sweep()
        layout.slot_of[tokens] = 0
        self._repack(blocks, budget, paged=paged)

    def place_anywhere(self, tokens: Numbers, room: Callable[[], int]) -> None:
        """The same for a kernel that follows the tables. If the pool must grow, it leaves so much `room` free."""
        layout, count = self.layout, len(tokens)
        if len(free := layout.free_slots()) < count:
            self._sweep()
            if len(free := layout.free_slots()) < count + len(layout.token_in) // 32:
                return self._repack([], 0, room=room())
        layout.place(tokens, free[:count])

    def _repack(self, blocks: Sequence[Table], budget: int, *, paged: bool = False, room: int = 0) -> None:
        self.gathered, self.opened = 0, None
        self.layout = self.layout.repacked(np.flatnonzero(self.taken)[1:], blocks, budget, paged=paged, room=room)

    def lend(self, forms: Mapping[int, EntryForm], run: Callable[[OpenPool], bool]) -> bool:
        """Let a kernel `run` on the buffers, without the lock. If another thread moves them, it runs again."""
        if (opened := self.opened) is None or opened.checked is not forms:
            opened = self._open(forms)
        result = run(opened)
        with self.lock:
            return result if self.opened is opened else run(self._open(forms))

    def _open(self, forms: Mapping[int, EntryForm]) -> OpenPool:
        with self.lock:
            likes = (torch.empty(0, heads, 0, dim, dtype=dtype, device="cpu") for heads, dim, dtype in forms.values())
            buffers = dict(zip(forms, map(self._buffer, forms, likes), strict=True))
            self.opened = opened = self.opened or OpenPool(self.layout, [buffers[index] for index in sorted(forms)])
        if [(heads, dim) for _, (heads, _, dim) in opened.buffers] != [forms[index][:2] for index in sorted(forms)]:
            raise DecodeError("The module's layers have other shapes than when its cache was made. Wrap it again.")
        opened.checked = forms
        return opened

    def _sweep(self) -> None:
        live = np.zeros_like(self.taken)
        live[0] = True
        for holder in self.holders:
            live[holder.table] = True
        self.layout.token_in *= live[self.layout.token_in]
        self.taken = live

    def write(self, index: int, block: Block, new: Rows) -> None:
        """Store one layer's keys or values of the block's tokens, which are one row. Those of padding are left out."""
        with self.lock:
            buffer = self._buffer(index, new)
            if (targets := block.addresses.get(buffer.form)) is None:
                slots, sources = self._slots(block)
                chosen = index_unless_all(sources, block.table.size, new.device)
                targets = block.addresses[buffer.form] = buffer.offsets(slots), chosen
            (offsets, chosen), rows = targets, buffer.rows
            if new.dtype is not rows.dtype:  # as after autocast. Nothing is rounded, so no state affects another
                with inference_mode(False):
                    rows, self.opened = rows.to(torch.promote_types(rows.dtype, new.dtype)), None
                self.buffers[index], new = buffer._replace(rows=rows), new.to(rows.dtype)
            rows.index_copy_(0, offsets, (new if chosen is None else new.index_select(2, chosen)).flatten(0, 2))

    def vouch_for(self, block: Block, last_layer: Iterable[Rows]) -> None:
        """After a call, let the block's slots serve as padding if they are finite. A NaN would reach the last layer.

        An accelerator is not asked, which would be a wait. There only slots that were never written serve as padding.
        """
        if all(entries.is_cpu and math.isfinite(entries.sum(dtype=torch.float32)) for entries in last_layer):
            with self.lock:
                self.layout.suspect[self._slots(block)[0]] = False

    def _slots(self, block: Block) -> tuple[Numbers, Numbers]:
        if self.layout not in block.addresses:
            block.addresses[self.layout] = self.layout.slots_for(block.table[0])
        return block.addresses[self.layout]

    def read(self, index: int, block: Block, *, whole: bool = False) -> list[Rows]:
        """The block's rows in order, in one piece if `whole`. A view stays good while a table names its tokens."""
        with self.lock:
            buffer = self._buffer(index)
            if (addresses := block.addresses.get(buffer.form)) is None:
                addresses = block.addresses[buffer.form] = [
                    buffer.view_of(piece, block.table.shape[1])
                    if piece.start
                    else buffer.offsets(self.layout.slot_of[block.table[piece.rows]])
                    for piece in self._pieces(block, whole)
                ]
        rows = buffer.rows
        return [
            rows.as_strided(address[0], address[1], address[2])
            if isinstance(address, tuple)
            else rows.index_select(0, address).view(-1, buffer.heads, block.table.shape[1], rows.shape[1])
            for address in addresses
        ]

    def _pieces(self, block: Block, whole: bool) -> list[Piece]:
        if self.layout not in block.pieces:
            pieces = self.layout.pieces(block.table)
            if len(pieces) > 1 and (whole or block.table.size < _SMALLEST_PIECE * len(pieces)):
                pieces = [Piece(slice(0, len(block.table)))]
            self.gathered += sum(block.table[piece.rows].size for piece in pieces if not piece.start)
            block.pieces[self.layout] = pieces
        return block.pieces[self.layout]

    def pages(
        self, index: int, block: Block, lengths: Numbers, dtype: torch.dtype
    ) -> tuple[Shaped[Tensor, "slots page heads dim"], Numbers]:
        """A page from each slot on, and the slot at which each row begins. The block has the rows one after another.

        If every row is a run of slots, it is a view of the pool. Otherwise the rows are gathered.
        """
        with self.lock:
            buffer, layout, tokens = self._buffer(index), self.layout, block.table[0]
            if layout not in block.runs:
                block.runs[layout] = layout.runs(tokens, lengths)
                # An accelerator's repack is as quick as a gather, so it comes sooner.
                self.gathered += _PATIENCE // 2 * len(tokens) * (block.runs[layout] is None)
            rows, slots, starts = buffer.rows, len(layout.token_in), block.runs[layout]
            if starts is None or rows.dtype is not dtype:
                if (offsets := block.addresses.get(buffer.form)) is None:
                    offsets = block.addresses[buffer.form] = buffer.offsets(layout.slot_of[tokens], _spare_rows(rows))
                rows, slots, starts = rows.index_select(0, offsets).to(dtype), len(tokens), lengths.cumsum() - lengths
        dim = rows.shape[1]
        return rows.as_strided((slots, PAGE, buffer.heads, dim), (dim, dim, slots * dim, 1)), starts

    def copy_of(self, index: int, tokens: Numbers) -> Entries:
        with self.lock:
            buffer = self._buffer(index)
            offsets = buffer.offsets(buffer.layout.slot_of[tokens])
        return buffer.rows.index_select(0, offsets).unflatten(0, (buffer.heads, len(tokens)))

    def _buffer(self, index: int, like: Rows | None = None) -> _Buffer:
        """A buffer in today's layout. Each one moves when it is next used, so that the pool is never held twice."""
        old, layout = self.buffers.get(index), self.layout
        if old is not None and old.layout is layout:
            return old
        # torch would forbid later writes into a tensor that was made in inference mode.
        with inference_mode(False):
            if old is None:
                assert like is not None
                heads = like.shape[1]
                rows = like.new_zeros(heads * len(layout.token_in) + _spare_rows(like), like.shape[3])
            else:
                slots = old.layout.slot_of.take(layout.token_in, mode="clip").reshape(-1, layout.page)
                heads, rows = old.heads, old.rows.index_select(0, old.offsets(slots, _spare_rows(old.rows)))
        self.buffers[index] = buffer = _Buffer(layout, heads, rows, (layout, heads, rows.shape[1], rows.device))
        return buffer


def _spare_rows(like: Shaped[Tensor, "..."]) -> int:
    """After a buffer's last slot, so that a page can begin there."""
    return 0 if like.is_cpu else PAGE - 1


def index_unless_all(index: Numbers, size: int, device: torch.device) -> Int[Tensor, "_"] | None:
    """The index as a tensor, or None if it would select all of `size` things in their order."""
    is_all = len(index) == size and (size == 1 or (index == np.arange(size)).all())
    return None if is_all else send(index, device)
