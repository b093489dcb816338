"""Keys and values that autograd can follow, since nothing is written in place."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext

import numpy as np
import torch

from fdecode.core.base.transfers import send
from fdecode.core.cache.layout import Numbers, Table
from fdecode.core.cache.pool import Block, Entries, Holder, Rows


class Tape:
    """Stands in for a `Pool` in one call. A token's number is its place in `entries`, whose first place is padding.

    Unless it `keeps` them, a layer's entries are dropped when the next layer writes.
    """

    lock = nullcontext()

    def __init__(self, entries: dict[int, Entries], *, keeps: bool = True) -> None:
        self.entries, self.keeps = entries, keeps
        self.size = next((each.shape[1] for each in entries.values()), 1)

    def hold(self, holder: Holder) -> None:
        """Nothing is freed before the whole tape is."""

    def indices(self) -> list[int]:
        return sorted(self.entries)

    def new_numbers(self, count: int) -> Numbers:
        self.size += count
        return np.arange(self.size - count, self.size)

    def place(self, tokens: Numbers, blocks: Sequence[Table], budget: int, *, paged: bool = False) -> None:
        """Tokens are written in the order of their numbers."""

    def write(self, index: int, block: Block, new: Rows) -> None:
        entries = new[0]
        if not self.keeps:
            self.entries = {other: kept for other, kept in self.entries.items() if other == index - 1}
        if not block.table.all():
            entries = entries[:, torch.from_numpy(block.table.ravel() > 0)]
        old = self.entries[index] if index in self.entries else entries.new_zeros(len(entries), 1, entries.shape[2])
        self.entries[index] = torch.cat([old, entries], dim=1)

    def vouch_for(self, block: Block, last_layer: Iterable[Rows]) -> None:
        """Padding is always read as zeros."""

    def read(self, index: int, block: Block, *, whole: bool = False) -> list[Rows]:
        return [self.copy_of(index, block.table.ravel()).unflatten(1, block.table.shape).transpose(0, 1)]

    def copy_of(self, index: int, tokens: Numbers) -> Entries:
        entries = self.entries[index]
        return entries.index_select(1, send(tokens, entries.device))
