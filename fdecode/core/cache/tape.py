"""Keys and values that autograd can follow, since nothing is written in place."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.cache.allocator import Holder
from fdecode.core.cache.checkpoints import Checkpoints
from fdecode.core.cache.slots import Buffer, Numbers, Writes


class Tape:
    """Stands in for a `Pool` and its lease, in one call. Tokens are written in the order of their slots.

    Unless it `keeps` them, a layer's buffers are dropped when the next layer writes.
    """

    lock = nullcontext()

    def __init__(self, *, keeps: bool = True) -> None:
        self.buffers: dict[int, Buffer] = {}
        self.keeps, self.size, self.checkpoints = keeps, 1, Checkpoints(self.lock)

    @property
    def store(self) -> Tape:
        return self

    def hold(self, holder: Holder, extends: Holder | None = None) -> None:
        """Nothing is freed before the whole tape is."""

    def tidy(self, *, coming: int = 0, ends_call: bool = False) -> None:
        """Autograd holds the states of recurrent layers anyway."""

    def lease(self) -> AbstractContextManager[Tape]:
        return nullcontext(self)

    def claim(self, count: int, budget: Callable[[], int]) -> Numbers:
        self.size += count
        return np.arange(self.size - count, self.size)

    def write(self, index: int, writes: Writes, new: Shaped[Tensor, "heads tokens dim"]) -> Buffer:
        if not self.keeps:
            self.buffers = {other: kept for other, kept in self.buffers.items() if other == index - 1}
        old = self.buffers[index] if index in self.buffers else new.new_zeros(len(new), 1, new.shape[2])
        self.buffers[index] = torch.cat([old, writes.tokens.select(new, 1)], dim=1)
        return self.buffers[index]

    def current(self) -> dict[int, Buffer]:
        return self.buffers
