"""A head's KV cache. Entry `i` of a row belongs to the target's token `i`, so rows may move on unequally."""

from collections.abc import Mapping
from typing import TypeAlias

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fdecode.core.cache.slots import Rows

Entries: TypeAlias = Mapping[int, tuple[Rows, Rows]]
"""Keys and values, by layer. A memo holds them, and nothing writes into those."""


class HeadCache:
    """What a head's layers are given as their cache in one round. It writes into a copy of the `old` entries.

    A draft leaves entries past its row's end. The next round overwrites those that it reads.
    """

    def __init__(self, old: Entries, width: int) -> None:
        self.old, self.width, self.entries = old, width, dict[int, tuple[Rows, Rows]]()

    def at(self, index: Int[Tensor, "batch n"]) -> "HeadCache":
        """Say where the next call's tokens belong. Padding, which is -1, goes to a last entry that no mask shows."""
        self.index = index.where(index >= 0, self.width)
        return self

    def distances(self, index: Int[Tensor, "batch n"]) -> Int[Tensor, "batch 1 n _width"]:
        """How far each entry lies before each of these tokens."""
        return index.clamp(min=0)[:, None, :, None] - torch.arange(self.width + 1, device=index.device)

    def update(self, keys: Rows, values: Rows, layer: int, *_: object, **__: object) -> tuple[Rows, Rows]:
        if layer not in self.entries:
            own = self.old.get(layer, (keys[:, :, :0], values[:, :, :0]))
            first, second = (torch.constant_pad_nd(each, (0, 0, 0, self.width + 1 - each.shape[2])) for each in own)
            self.entries[layer] = first, second
        for into, new in zip(self.entries[layer], (keys, values), strict=True):
            into.scatter_(2, self.index[:, None, :, None].expand_as(new), new.to(into))
        return self.entries[layer]


def additive(seen: Bool[Tensor, "batch 1 n width"], dtype: torch.dtype) -> Float[Tensor, "batch 1 n width"]:
    """The kind of mask that both eager attention and SDPA take."""
    return torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)
