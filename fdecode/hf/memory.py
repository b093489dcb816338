"""A transformers model's cache, as immutable data."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.cache import UNLIMITED, Memory, join_rows
from fdecode.core.keyvalues import KeyValues, Slots, may_write_in_place
from fdecode.core.shapes import leaves_in_place, stack_padded
from fdecode.core.shared_prefix import Sharing, find_sharing
from fdecode.core.tree import evolve, pytree, static, take_rows
from fdecode.hf.recurrent import LONGEST_HISTORY, Recurrent


@pytree
@dataclass(frozen=True, eq=False)
class Cross:
    """The keys and values of an encoder's output. They are computed once, and beams do not move them."""

    slots: Slots
    origin: Int[Tensor, "batch"]  # equal among the copies of one row

    def select(self, rows: Int[Tensor, "rows"]) -> Cross:
        return self if leaves_in_place(self.origin, rows) else take_rows(self, rows)

    def sharing(self) -> Sharing | None:
        width = self.slots[0].shape[2] if self.slots else 0
        return find_sharing(self.origin[:, None].expand(-1, width)) if may_write_in_place() else None


@pytree
@dataclass(frozen=True, eq=False)
class LayerMemory(Memory):
    """For models whose cache layers are all of kinds that we know."""

    attention: KeyValues
    recurrent: Recurrent | None
    cross: Cross | None
    windows: tuple[int | None, ...] = static()  # by layer

    def reach(self, width: int) -> int:
        reach = UNLIMITED if self.recurrent is None else self.recurrent.history
        for slot, view in self.attention.views.items():
            if (window := self.windows[slot // 2]) is not None and view.shape[2] < width:
                reach = min(reach, view.shape[2] - (window - 1))
        return reach

    def longest_feed(self) -> int:
        return UNLIMITED if self.recurrent is None else LONGEST_HISTORY

    def select(self, rows: Int[Tensor, "rows"]) -> Memory:
        cross = None if self.cross is None else self.cross.select(rows)
        return LayerMemory(self.attention.select(rows), take_rows(self.recurrent, rows), cross, self.windows)

    def crop(self, back: list[int], width: int, new_width: int) -> Memory:
        recurrent = None if self.recurrent is None else self.recurrent.crop(back)
        return evolve(self, attention=self.attention.crop(back, width, new_width), recurrent=recurrent)

    def join(self, others: Sequence[Any]) -> Memory:
        parts = [self, *others]
        recurrent, cross = None, None
        if self.recurrent is not None:
            recurrent = join_rows([part.recurrent for part in parts])
        if self.cross is not None:
            slots = {slot: stack_padded([part.cross.slots[slot] for part in parts]) for slot in self.cross.slots}
            rows = sum(len(part.cross.origin) for part in parts)
            cross = Cross(slots, torch.arange(rows, device=self.cross.origin.device))
        return LayerMemory(self.attention.join([part.attention for part in others]), recurrent, cross, self.windows)


@pytree
@dataclass(frozen=True, eq=False)
class OpaqueMemory(Memory):
    """A cache of the model's own making. Nothing is assumed of it: it is copied, and goes on a token at a time."""

    cache: Any = static()

    def open(self) -> Any:
        return copy.deepcopy(self.cache)

    def reach(self, width: int) -> int:
        return 0

    def longest_feed(self) -> int:
        return 1

    def select(self, rows: Int[Tensor, "rows"]) -> None:
        return None

    def crop(self, back: list[int], width: int, new_width: int) -> None:
        return None

    def join(self, others: Sequence[Any]) -> None:
        return None
