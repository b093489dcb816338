"""A weight that stays in its file until it is used, and is then read a few rows at a time.

It stays there through what loading a checkpoint does to it: a cast, or stacking experts. So a snapshot can be made of a
model that would not fit in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from fdecode.core.base.torch_internals import (
    PyTree,
    TorchOperator,
    is_in_place,
    make_wrapper_subclass,
    no_torch_function,
    to_copy,
    tree_map_only,
)
from fdecode.core.base.transfers import CPU

aten = torch.ops.aten

Read: TypeAlias = Callable[[int, int], Shaped[Tensor, "_rows ..."]]
"""Gives the rows from one index up to another, along the first axis."""


class Deferred(Tensor):
    """Any operator that it does not put off gets a plain tensor, which is not kept. So its views are copies."""

    read: Read
    __torch_function__ = no_torch_function  # pyright: ignore[reportAssignmentType]

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, read: Read) -> Deferred:
        weight = make_wrapper_subclass(cls, shape, dtype=dtype, device=CPU)
        weight.read = read
        return weight

    def __deepcopy__(self, memo: dict[int, object]) -> Shaped[Tensor, "..."]:
        return nn.Parameter(self.whole(), requires_grad=False) if isinstance(self, nn.Parameter) else self.whole()

    def whole(self) -> Shaped[Tensor, "..."]:
        return self.read(0, len(self)).contiguous()

    def rows(self, first: int, end: int) -> Deferred:
        return Deferred((end - first, *self.shape[1:]), self.dtype, lambda a, b: self.read(first + a, first + b))

    @classmethod
    def __torch_dispatch__(cls, func: TorchOperator, types: object, args: PyTree = (), kwargs: PyTree = None) -> PyTree:  # pyright: ignore
        if is_in_place(func) and isinstance(args[0], cls):
            raise NotImplementedError(f"`{func}` would write into a weight that is still in its file")
        options, operator = kwargs or {}, func.overloadpacket
        match args:
            case (Deferred() as weight, 0, int(index)) if operator is aten.select:
                return weight.read(at := range(len(weight))[index], at + 1)[0].contiguous()
            case (Deferred() as weight, int(size)) if operator is aten.split:
                return [weight.rows(at, min(at + size, len(weight))) for at in range(0, len(weight), size)]
            case (parts,) if (
                operator is aten.stack and _are_deferred(parts) and len({each.shape for each in parts}) == 1
            ):
                shape = len(parts), *parts[0].shape
                return cls(shape, parts[0].dtype, lambda a, b: torch.stack([each.whole() for each in parts[a:b]]))
            case _ if _keeps_rows_apart(operator, args, options):
                like = func(*tree_map_only(cls, _on_meta, args), **options | _staying_on_meta(options))
                return cls(
                    like.shape,
                    like.dtype,
                    lambda a, b: func(*tree_map_only(cls, lambda each: each.read(a, b), args), **options),
                )
        args, options = tree_map_only(cls, cls.whole, (args, options))
        return func(*args, **options)


def _keeps_rows_apart(operator: object, arguments: PyTree, options: dict[str, PyTree]) -> bool:
    if operator in (aten.detach, aten.alias, aten.clone, to_copy):
        return options.get("device") in (None, CPU)
    first, *axes = arguments
    if operator is aten.cat:
        return _are_deferred(first) and bool(axes) and axes[0] % first[0].ndim > 0
    return operator is aten.transpose and all(axis % first.ndim for axis in axes)


def _are_deferred(parts: Sequence[Shaped[Tensor, "..."]]) -> bool:
    return all(isinstance(each, Deferred) and each.dtype is parts[0].dtype for each in parts)


def _on_meta(weight: Deferred) -> Shaped[Tensor, "..."]:
    return torch.empty(weight.shape, dtype=weight.dtype, device="meta")


def _staying_on_meta(options: dict[str, PyTree]) -> dict[str, PyTree]:
    return {"device": "meta"} if "device" in options else {}
