"""The cache: a memo of each row's first tokens.

Editing a state only updates the bookkeeping here. The model's tensors move in `forward`, when it is known what for.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor
from torch.utils import _pytree

from fdecode.core.errors import DecodeError
from fdecode.core.tree import evolve, pytree, static, take_rows
from fdecode.core.weights import Stamp

UNLIMITED = sys.maxsize


class Memory(ABC):
    """What a model keeps between calls, for a batch of equally many columns. A verb gives None where it cannot serve.

    The caller then recomputes, which is always right.
    """

    @abstractmethod
    def reach(self, width: int) -> int:
        """How many of its `width` columns `crop` can take back."""

    @abstractmethod
    def select(self, rows: Int[Tensor, "rows"]) -> Memory | None:
        """The given rows."""

    @abstractmethod
    def crop(self, back: list[int], width: int, new_width: int) -> Memory | None:
        """Drop each row's last `back[row]` columns, and right-align what is left in `new_width` columns."""

    @abstractmethod
    def join(self, others: Sequence[Any]) -> Memory | None:
        """Its rows, then those of the others, which have the same width."""

    def longest_feed(self) -> int:
        """How many columns one call may add to it."""
        return UNLIMITED

    def open(self) -> Any:
        """What the model's `fn` takes as its cache."""
        return self


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Cache:
    """A row's tokens start at its first unmasked column. Columns after the `seen` valid ones hold junk."""

    memory: Memory
    mask: Bool[Tensor, "batch width"]
    seen: Int[Tensor, "batch"]
    # The columns appended since, as long as every live row ends at the last column and took a token from each.
    # The next call then needs no planning, and so no value on the host.
    pending: tuple[Int[Tensor, "batch 1"], ...] | None
    stamp: Stamp = static()
    left_padding: bool = static()  # whether its model lets rows start at different columns
    differentiable: bool = static()
    rows: Int[Tensor, "batch"] | None = None  # the row of `memory` that each row reads, if not its own

    def select(self, rows: Int[Tensor, "rows"]) -> Cache:
        mask, seen, pending = take_rows((self.mask, self.seen, self.pending), rows)
        return evolve(self, mask=mask, seen=seen, pending=pending, rows=rows if self.rows is None else self.rows[rows])

    def selected_memory(self) -> Memory | None:
        return self.memory if self.rows is None else self.memory.select(self.rows)

    def forget_after(self, length: Int[Tensor, "batch"]) -> Cache:
        return evolve(self, seen=torch.minimum(self.seen, length), pending=None)

    def __repr__(self) -> str:
        return f"Cache(columns={self.mask.shape[-1]})"


@pytree
@dataclass(frozen=True, eq=False)
class TreeMemory(Memory):
    """A user's own cache. It is kept flat, so that a model that appends to the list it is given harms no state."""

    leaves: list[Any]
    structure: Any = static()
    length_axis: int | None = static()

    def open(self) -> Any:
        return _pytree.tree_unflatten(self.leaves, self.structure) if self.structure else self.leaves[0]

    def reach(self, width: int) -> int:
        return 0 if self.length_axis is None and self.leaves else UNLIMITED

    def select(self, rows: Int[Tensor, "rows"]) -> Memory:
        return take_rows(self, rows)

    def crop(self, back: list[int], width: int, new_width: int) -> Memory | None:
        axis = self.length_axis
        if axis is None:
            return None if self.leaves else self
        return _pytree.tree_map_only(Tensor, lambda leaf: crop_rows(leaf, back, new_width, axis), self)

    def join(self, others: Sequence[Any]) -> Memory | None:
        return join_rows([self, *others])


def as_memory(cache: Any, mask: Bool[Tensor, "batch width"], length_axis: int | None) -> Memory | None:
    """Take in the cache that a model's `fn` returned."""
    if cache is None or isinstance(cache, Memory):
        return cache
    leaves, structure = ([cache], None) if isinstance(cache, Tensor) else _pytree.tree_flatten(cache)
    batch, width = mask.shape
    for leaf in leaves:
        if leaf is None:
            continue
        if not isinstance(leaf, Tensor) or leaf.ndim == 0 or leaf.shape[0] != batch:
            found = f"shape {list(leaf.shape)}" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
            raise DecodeError(f"The cache that `fn` returns must hold tensors with {batch} rows first, got {found}.")
        if length_axis is not None and not (-leaf.ndim < length_axis < leaf.ndim and leaf.shape[length_axis] == width):
            raise DecodeError(
                f"`cache_length_axis` is {length_axis}, but after {width} columns `fn` returned a cached tensor of "
                f"shape {list(leaf.shape)}. Name the right axis, or none."
            )
    return TreeMemory(leaves, structure, length_axis)


def crop_rows(
    tensor: Shaped[Tensor, "batch ..."], back: list[int], new_width: int, axis: int
) -> Shaped[Tensor, "batch ..."]:
    """`Memory.crop` for one tensor: a view if the rows agree, otherwise a copy."""
    end = tensor.shape[axis] - back[0]
    if len(set(back)) == 1 and new_width <= end:
        return tensor.narrow(axis, end - new_width, new_width)
    shape = list(tensor.shape)
    shape[axis] = new_width
    return shift_rows(tensor, back, tensor.new_empty(shape), axis)


def shift_rows(
    tensor: Shaped[Tensor, "batch ..."], back: list[int], into: Shaped[Tensor, "batch ..."], axis: int
) -> Shaped[Tensor, "batch ..."]:
    """Write each row, less its last columns, at the right end of `into`. A slice copy a row beats `gather` tenfold."""
    new_width = into.shape[axis]
    for row, dropped in enumerate(back):
        end = tensor.shape[axis] - dropped
        count = min(end, new_width)
        into[row : row + 1].narrow(axis, new_width - count, count).copy_(
            tensor[row : row + 1].narrow(axis, end - count, count)
        )
        if count < new_width:  # masked, but a NaN there would still reach the output
            into[row : row + 1].narrow(axis, 0, new_width - count).zero_()
    return into


def join_rows(trees: Sequence[Any]) -> Any:
    """Join trees along the batch, or give None unless they agree in all else."""
    flat = [_pytree.tree_flatten(tree) for tree in trees]
    layouts = [([getattr(leaf, "shape", ())[1:] for leaf in leaves], structure) for leaves, structure in flat]
    if any(layout != layouts[0] for layout in layouts):
        return None
    return _pytree.tree_map(lambda *leaves: None if leaves[0] is None else torch.cat(leaves), *trees)
