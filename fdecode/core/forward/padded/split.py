"""Let a padded call read a prompt once for all its beams or samples, although the model does its own attention.

The model is handed keys and values that are only put together if it does anything but SDPA with them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.base.torch_internals import PyTree, make_wrapper_subclass, tree_map_only, without_torch_function
from fdecode.core.cache.slots import Rows, Table

_LEAST_SAVED = 256  # positions not read, under which the extra operations cost more


class Sharing(NamedTuple):
    """Each run of `copies` rows has the same first `length` positions."""

    copies: int
    length: int


def find_sharing(table: Table) -> Sharing | None:
    batch, width = table.shape
    if batch == 1 or batch * width < _LEAST_SAVED:
        return None
    first = table[np.arange(batch), (table > 0).argmax(1)]
    copies = int((first == first[0]).cumprod().sum())
    if copies == 1 or batch % copies:
        return None
    groups = table.reshape(-1, copies, width)
    length = int((groups == groups[:, :1]).all((0, 1)).cumprod().sum())
    return Sharing(copies, length) if (copies - 1) * length >= _LEAST_SAVED else None


class SplitRows(Tensor):
    """Keys or values: the positions that each run of copies has `shared`, and then each row's `own`."""

    shared: Rows
    own: Rows
    whole: Rows | None

    def __new__(cls, shared: Rows, own: Rows, whole: Rows | None = None) -> SplitRows:
        shape = (*own.shape[:2], shared.shape[2] + own.shape[2], own.shape[3])
        rows = make_wrapper_subclass(cls, shape, dtype=own.dtype, device=own.device)
        rows.shared, rows.own, rows.whole = shared, own, whole
        return rows

    def joined(self) -> Rows:
        if self.whole is None:
            own = self.own.unflatten(0, (len(self.shared), -1))
            self.whole = torch.cat([self.shared[:, None].expand(*own.shape[:2], -1, -1, -1), own], dim=3).flatten(0, 1)
        return self.whole

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: PyTree = (), kwargs: PyTree = None
    ) -> object:
        with without_torch_function():
            if func is torch.nn.functional.scaled_dot_product_attention and list(map(type, args[1:])) == [cls, cls]:
                options = dict(kwargs or {})
                # In half precision, the fused kernel is more exact.
                exact = args[0].dtype is args[1].dtype and args[0].dtype.itemsize >= 4
                if exact and not options.pop("dropout_p", 0) and not options.pop("is_causal", False):
                    return _attend(*args, **options)
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # pyright: ignore[reportIncompatibleMethodOverride]
        cls, func: Callable[..., PyTree], types: object, args: PyTree = (), kwargs: PyTree = None
    ) -> PyTree:
        args, kwargs = tree_map_only(cls, cls.joined, (args, kwargs or {}))
        return func(*args, **kwargs)


def _attend(
    query: Rows,
    keys: SplitRows,
    values: SplitRows,
    attn_mask: Shaped[Tensor, "..."] | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Rows:
    (batch, heads, n, dim), (groups, _, length, _) = query.shape, keys.shared.shape
    query = (query * (dim**-0.5 if scale is None else scale)).reshape(batch, keys.own.shape[1], -1, dim)

    def shared_matmul(left: Rows, shared: Rows) -> Rows:
        """All copies' rows of `left`, against the one matrix that they share."""
        stacked = left.unflatten(0, (groups, -1)).transpose(1, 2).flatten(2, 3)
        return (stacked @ shared).unflatten(2, (batch // groups, -1)).transpose(1, 2).flatten(0, 1)

    scores = torch.cat([shared_matmul(query, keys.shared.mT), query @ keys.own.mT], dim=-1)
    if attn_mask is not None:
        by_head = scores.view(batch, heads, n, -1)
        by_head += torch.where(attn_mask, 0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask
    weights = scores.softmax(-1)
    mixed = shared_matmul(weights[..., :length], values.shared) + weights[..., length:] @ values.own
    return mixed.reshape(batch, heads, n, -1)
