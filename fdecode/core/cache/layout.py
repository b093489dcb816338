"""Which slot of a pool holds which token. This is bookkeeping on the host, and touches no keys or values.

A token has a number, which tables hold and which never changes, and a slot, which changes when the pool is repacked.
Number 0 is padding, and slot 0 holds zeros for it. Attention reads *blocks*: tables of numbers, a row to a sequence.
Where those rows lie in evenly spaced runs of slots, called *lanes*, a block is a view of the pool:

    slots   0 | a b c d . . . | e f . . . . . | . . .       `.` is free: each lane has room to grow.

In memory, slots come in pages of `[heads, page, dim]`. Mostly there is one page. For a model with its own attention,
each lane is a page, so that it can merge the batch and the heads without a copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Int

Numbers: TypeAlias = Int[np.ndarray, "_tokens"]
Table: TypeAlias = Int[np.ndarray, "_rows _width"]


class Piece(NamedTuple):
    """Some rows of a block: lanes from slot `start` on, or scattered tokens if `start` is 0."""

    rows: slice
    start: int = 0
    stride: int = 0


class Layout:
    def __init__(self, capacity: int, numbers: int, page: int | None = None) -> None:
        self.page = page or capacity
        capacity += -capacity % self.page
        self.token_in = np.zeros(capacity, np.int64)  # 0 if the slot is free
        self.slot_of = np.zeros(numbers, np.int64)  # 0 until the token is placed
        self.suspect = np.zeros(capacity, bool)  # it may hold a NaN, which no mask would hide

    def offsets(self, slots: Int[np.ndarray, "... n"], heads: int) -> Int[np.ndarray, "... heads n"]:
        """Where each head of each slot is, among the rows of a buffer."""
        pages, within = np.divmod(slots[..., None, :], self.page)
        return (pages * heads + np.arange(heads)[:, None]) * self.page + within

    def place_after_neighbours(self, block: Table) -> bool:
        """Put each unplaced token where it continues its row's run, if that slot is free. Says whether all were."""
        slots = self.slot_of[block]
        rows, columns = np.nonzero((slots == 0) & (block > 0))
        starts = _starts(slots)[rows]
        tokens, wanted = block[rows, columns], starts + columns
        fits = (slots.max(1)[rows] > 0) & (wanted > 0) & (wanted < len(self.token_in))
        fits[fits] = self.token_in[wanted[fits]] == 0
        self.token_in[wanted[fits]] = tokens[fits]
        fits[fits] = self.token_in[wanted[fits]] == tokens[fits]  # forks want the same slot, and one gets it
        self.place(tokens[fits], wanted[fits])
        return bool(fits.all())

    def place(self, tokens: Numbers, slots: Numbers) -> None:
        self.suspect[slots], self.token_in[slots], self.slot_of[tokens] = True, tokens, slots

    def free_slots(self) -> Numbers:
        return np.flatnonzero(self.token_in == 0)[1:]

    def slots_for(self, tokens: Numbers) -> tuple[Numbers, Numbers]:
        """Every slot that holds one of the tokens, and the index of that token. Lanes may repeat a short prefix."""
        index = np.full(len(self.slot_of), -1)
        index[tokens], index[0] = np.arange(len(tokens)), -1
        held = index[self.token_in]
        slots = np.flatnonzero(held >= 0)
        slots = slots[held[slots].argsort()]
        return slots, held[slots]

    def pieces(self, block: Table) -> list[Piece]:
        """The block's rows, in as few pieces as it can be read in."""
        width, starts = block.shape[1], _starts(self.slot_of[block])
        slots = starts[:, None] + np.arange(width)
        holds = self.token_in.take(slots, mode="clip") == block
        if not block.all():  # under padding, any finite values will do
            holds = np.where(block > 0, holds, ~self.suspect.take(slots, mode="clip"))
        starts *= (
            holds.all(1) & (starts > 0) & (starts < len(self.token_in)) & (starts % self.page + width <= self.page)
        )
        pieces: list[Piece] = []
        for row, start in enumerate(starts.tolist()):
            rows, first, stride = pieces[-1] if pieces else Piece(slice(0, 0), -1)
            count = rows.stop - rows.start
            stride = start - first if count == 1 else stride
            even = stride > 0 and (stride % self.page == 0 or self.page == len(self.token_in))
            if start == first == 0 or (first > 0 and even and start == first + count * stride):
                pieces[-1] = Piece(slice(rows.start, row + 1), first, stride)
            else:
                pieces.append(Piece(slice(row, row + 1), start, width))
        return pieces

    def runs(self, tokens: Numbers, lengths: Numbers) -> Numbers | None:
        """The first slot of each of the rows that `tokens` has one after another, or None unless each is one run."""
        ends = lengths.cumsum()
        starts = self.slot_of[tokens[ends - 1]] - lengths + 1
        slots = np.arange(len(tokens)) + (starts - ends + lengths).repeat(lengths)
        are_runs = self.page == len(self.token_in) and np.array_equal(self.token_in.take(slots, mode="clip"), tokens)
        return starts if are_runs else None

    def repacked(self, live: Numbers, blocks: Sequence[Table], budget: int, *, paged: bool, room: int) -> Layout:
        """The blocks as lanes that may grow by `budget`, then the other live tokens side by side, then free room."""
        in_blocks = np.zeros(len(self.slot_of), bool)
        for block in blocks:
            in_blocks[block] = True
        others = live[~in_blocks[live]]
        others = others[self.slot_of[others].argsort(kind="stable")]  # what was a run stays one
        tokens, slots, end, stride = [], [], 1, 0
        for block in blocks:
            rows, columns = np.nonzero(block)
            grows = not self.slot_of[block[rows, columns]].all()
            stride = block.shape[1] + (min(budget, _spare_slots(block.shape[1])) if grows else 0)
            tokens.append(block[rows, columns])
            slots.append(end + stride * rows + columns)
            end += stride * len(block)
        tokens.append(others)
        slots.append(end + np.arange(len(others)))
        # Free room in proportion keeps the cost of repacking constant for each token.
        room = max(room, (len(others) + int(np.count_nonzero(self.slot_of[live]))) // 16)
        if paged and len(blocks) == 1 and len(blocks[0]) > 1:
            layout = Layout(end - 1 if not len(others) else end + len(others) + room, len(self.slot_of), stride)
        else:
            layout = Layout(end + len(others) + room, len(self.slot_of))
        layout.place(np.concatenate(tokens), np.concatenate(slots))
        old = self.slot_of[layout.token_in]
        layout.suspect = (layout.token_in > 0) & (self.suspect[old] | (old == 0))
        return layout


def _spare_slots(width: int) -> int:
    """How much room a lane gets to grow: half its width, and less once it is long."""
    return max(16, min(width // 2, max(256, width // 8)))


def _starts(slots: Table) -> Numbers:
    """The slot at which each row would start, if it were one run up to its last placed token."""
    last = slots.shape[1] - 1 - (slots[:, ::-1] > 0).argmax(1)
    return slots[np.arange(len(slots)), last] - last
