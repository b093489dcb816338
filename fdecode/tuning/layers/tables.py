"""Embeddings of float32, in 16 bits if that loses nothing. Beside quantized layers they are a good part of a model."""

from __future__ import annotations

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor, nn

from fdecode.core.base.torch_internals import PyTree
from fdecode.tuning.layers.adapters import deep_copy
from fdecode.tuning.layers.blocked import lossless_type
from fdecode.tuning.layers.linear import LazyWeight, is_worth_laying_out

_LOOKUPS = torch.ops.aten.embedding.default, torch.ops.aten.select.int
_ROWS = 1024  # that are copied at a time


class Table(LazyWeight):
    """A lookup widens only the rows that it takes."""

    stored: Float[Tensor, "rows width"]

    def __new__(cls, weight: Float[Tensor, "rows width"]) -> Table:
        stored = torch.empty(weight.shape, dtype=lossless_type(weight), device="cpu")
        for into, piece in zip(stored.split(_ROWS), weight.split(_ROWS), strict=True):
            into.copy_(piece)
        table = super().__new__(cls, weight.shape, weight.dtype, stored.float)
        table.stored = stored
        return table

    def __deepcopy__(self, memo: dict[int, object]) -> Table:
        return self  # it never changes

    @classmethod
    def __torch_dispatch__(
        cls, func: Callable[..., PyTree], types: object, args: PyTree = (), kwargs: PyTree = None
    ) -> PyTree:  # pyright: ignore
        if func in _LOOKUPS:
            return func(args[0].stored, *args[1:], **kwargs or {}).float()
        return super().__torch_dispatch__(func, types, args, kwargs)


class Narrowing:
    """The tuning rule for embeddings, for one snapshot. Those that are tied stay so."""

    def __init__(self) -> None:
        self.tables: dict[int, Table] = {}

    def __call__(self, layer: nn.Module) -> nn.Module | None:
        if not isinstance(layer, nn.Embedding) or layer.max_norm is not None or list(layer.children()):
            return None
        if (weight := layer.weight).dtype is not torch.float32 or not is_worth_laying_out(weight):
            return None
        if id(weight) not in self.tables:
            self.tables[id(weight)] = Table(weight.detach())
        copy = deep_copy(layer, {id(weight): None})
        del copy.weight
        copy.weight = self.tables[id(weight)]
        # Models take their type and device from their first parameter, and a snapshot may have no other.
        copy.like_weight = nn.Parameter(torch.empty(0, dtype=weight.dtype, device="cpu"))
        return copy
