"""The fast step's checkpoints. Each is one block of memory, which has the states of all the recurrent layers."""

from __future__ import annotations

import math
import mmap
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import UInt8

from fdecode.core.base.memory import WORTH_MAPPING
from fdecode.core.cache.checkpoints import Checkpoint, StateName, States
from fdecode.tuning.native.arena import huge_pages
from fdecode.tuning.native.kernels import FORMATS, StateForm
from fdecode.tuning.step.recurrent import StateUse

_LINE = 64  # bytes


class _View(NamedTuple):
    name: StateName
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Block(States):
    """The states of one row, as views of the memory at `address`."""

    __slots__ = ("address", "uses")
    address: int
    uses: Mapping[StateName, StateUse]

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)


class Blocks:
    """Makes the blocks of one program, and uses their memory again.

    A decode step drops as many as it makes, and fresh pages would cost more than its work on them. No more are kept
    spare than the last call made, nor than are in use.
    """

    def __init__(self, uses: Mapping[StateName, StateUse]) -> None:
        self.uses, self.forms, self.views = uses, list[StateForm](), list[_View]()
        self.size = self.largest = self.most_spare = 0
        self.lent, self.spare = set[int](), list[mmap.mmap]()
        for name, (shape, dtype, is_transposed, corrects) in uses.items():
            heads, *plane = (1, *shape)[-3:]
            sizes = plane[::-1] if is_transposed else plane
            self.forms.append(StateForm(self.size, heads, *sizes, FORMATS[dtype], is_transposed, corrects))
            strides = torch.empty(1, *shape, device="meta").stride()
            self.views.append(_View(name, dtype, (1, *shape), strides, self.size // dtype.itemsize))
            size = math.prod(shape) * dtype.itemsize
            self.size, self.largest = self.size + size + -size % _LINE, max(self.largest, size)
        self.dtypes = {use.dtype for use in uses.values()}

    def new(self) -> Block:
        memory = np.empty(self.size, np.uint8) if self.size < WORTH_MAPPING else self._lend()
        flat = {dtype: torch.frombuffer(memory, dtype=dtype) for dtype in self.dtypes}
        block = Block(
            {name: flat[dtype].as_strided(shape, strides, at) for name, dtype, shape, strides, at in self.views}
        )
        block.address, block.uses = memory.ctypes.data, self.uses
        return block

    def of(self, checkpoint: Checkpoint) -> Block:
        """One that the module's own code has made is copied."""
        states, row = checkpoint.place
        if isinstance(states, Block) and (states.uses is self.uses or states.uses == self.uses):
            return states
        for name, own in (block := self.new()).items():
            own.copy_(states[name][row])
        return block

    def _lend(self) -> UInt8[np.ndarray, "size"]:
        try:
            pages = self.spare.pop()
        except IndexError:
            pages = huge_pages(self.size)
        self.lent.add(id(pages))
        weakref.finalize(memory := np.frombuffer(pages, np.uint8), self._take_back, pages)  # with its last tensor
        return memory

    def _take_back(self, pages: mmap.mmap) -> None:
        self.lent.discard(id(pages))
        self.spare.append(pages)
        del self.spare[min(self.most_spare, len(self.lent)) :]
