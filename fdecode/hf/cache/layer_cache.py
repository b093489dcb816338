"""A transformers model's cache, as immutable data."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.pytrees import evolve, take_rows
from fdecode.core.base.shapes import only_swaps_copies, stack_padded
from fdecode.core.cache.cache import UNLIMITED, KVCache
from fdecode.core.cache.keyvalues import KeyValues, Store, may_write_in_place
from fdecode.core.cache.slots import Rows
from fdecode.core.forward.padded.split import SplitRows, find_sharing
from fdecode.extend import state_dataclass, static


@state_dataclass
class Cross:
    """The keys and values of an encoder's output, or of images. They are computed once, and beams do not move them."""

    slots: dict[int, Rows]
    origin: Int[Tensor, "batch"]  # equal among the copies of one row
    of_encoder: bool = static()
    per_image: int | None = static()  # how many keys each image has, if a mask says which images a token sees

    def join(self, others: Sequence[Cross]) -> Cross | None:
        """Rows with fewer keys are padded, if a mask will hide that."""
        parts = [self, *others]
        fullest = max(parts, key=lambda part: len(part.slots))
        shapes = {tuple(each.shape[1:] for each in part.slots.values()) for part in parts}
        if len(shapes) > 1 and not self.of_encoder and any(part.slots and not part.per_image for part in parts):
            return None

        def slot_of(part: Cross, slot: int) -> Rows:
            return part.slots[slot] if part.slots else fullest.slots[slot].new_zeros(len(part.origin), 1, 0, 1)

        slots = {slot: stack_padded([slot_of(part, slot) for part in parts]) for slot in fullest.slots}
        origin = torch.arange(sum(len(part.origin) for part in parts), device=self.origin.device)
        return evolve(fullest, slots=slots, origin=origin)

    def select(self, rows: Int[Tensor, "rows"]) -> Cross:
        return self if only_swaps_copies(self.origin, rows) else take_rows(self, rows)

    def for_reading(self) -> list[Rows]:
        """The tensors in order. The copies of one row read the first copy's."""
        tensors = list(self.slots.values())
        if tensors and may_write_in_place() and self.origin.is_cpu:
            table = (self.origin[:, None] + 1).expand(-1, tensors[0].shape[2]).numpy()
            if (sharing := find_sharing(table)) and sharing.length == table.shape[1]:
                return [SplitRows(each[:: sharing.copies], each[:, :, :0], each) for each in tensors]
        return tensors


@state_dataclass
class LayerCache(KVCache):
    """For models that also attend across, to an encoder's output or to images."""

    attention: KeyValues
    cross: Cross

    def max_rewind(self, width: int) -> int:
        return UNLIMITED

    def stores(self) -> list[Store]:
        return self.attention.stores()

    def select(self, rows: Int[Tensor, "rows"]) -> KVCache:
        return LayerCache(self.attention.select(rows), self.cross.select(rows))

    def crop(self, back: list[int], width: int, new_width: int) -> KVCache:
        return evolve(self, attention=self.attention.crop(back, width, new_width))

    def join(self, others: Sequence[Any]) -> KVCache | None:
        if (cross := self.cross.join([part.cross for part in others])) is None:
            return None
        attention = self.attention.join([part.attention for part in others])
        return None if attention is None else LayerCache(attention, cross)


@state_dataclass
class OpaqueCache(KVCache):
    """A cache of the model's own making. Nothing is assumed of it: it is copied, and goes on a token at a time."""

    cache: object = static()

    def open(self) -> object:
        return copy.deepcopy(self.cache)

    def max_rewind(self, width: int) -> int:
        return 0

    def max_query_length(self) -> int:
        return 1

    def select(self, rows: Int[Tensor, "rows"]) -> None:
        return None

    def crop(self, back: list[int], width: int, new_width: int) -> None:
        return None

    def join(self, others: Sequence[KVCache]) -> None:
        return None
