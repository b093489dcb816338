"""Attention that reads a prompt's keys and values once for all its beams or samples, not once for each.

On a CPU, reading them is most of what attention costs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from fdecode.core.base.torch_internals import PyTree, without_torch_function

_LEAST_SAVED = 256  # positions not read, under which the extra operations cost more


class Sharing(NamedTuple):
    """Each run of `copies` rows has the same first `length` positions."""

    copies: int
    length: int


def find_sharing(lineage: Int[Tensor, "batch width"]) -> Sharing | None:
    """`lineage` is equal wherever two rows' entries are."""
    batch, width = lineage.shape
    if not lineage.is_cpu or batch * width < _LEAST_SAVED:
        return None
    origins = lineage.numpy()
    copies = int((origins[:, 0] == origins[0, 0]).cumprod().sum())
    if copies == 1 or batch % copies:
        return None
    groups = origins.reshape(-1, copies, width)
    length = int((groups == groups[:, :1]).all((0, 1)).cumprod().sum())
    return Sharing(copies, length) if (copies - 1) * length >= _LEAST_SAVED else None


class SharedKeys(Tensor):
    """Keys that know their `Sharing`. Only `scaled_dot_product_attention` notices; all else sees a plain tensor."""

    sharing: Sharing

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: PyTree = (), kwargs: PyTree = None
    ) -> object:
        with without_torch_function():
            if func is torch.nn.functional.scaled_dot_product_attention and len(args) == 3 and type(args[1]) is cls:
                options = dict(kwargs or {})
                if not options.pop("dropout_p", 0) and not options.pop("is_causal", False):
                    return _attend(*args, **options)
            return func(*args, **kwargs or {})


def with_sharing(
    keys: Float[Tensor, "batch heads width dim"], sharing: Sharing
) -> Float[Tensor, "batch heads width dim"]:
    if keys.dtype not in (torch.float32, torch.float64):  # in half precision, the fused kernel is more exact
        return keys
    shared = keys.as_subclass(SharedKeys)
    shared.sharing = sharing
    return shared


def _attend(
    query: Float[Tensor, "batch heads n dim"],
    keys: SharedKeys,
    values: Float[Tensor, "batch _ width out"],
    attn_mask: Shaped[Tensor, "..."] | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Float[Tensor, "batch heads n out"]:
    (copies, length), (batch, heads, n, dim) = keys.sharing, query.shape
    query = (query * (dim**-0.5 if scale is None else scale)).reshape(batch, keys.shape[1], -1, dim)

    def shared_matmul(left: Float[Tensor, "..."], shared: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
        """All copies' rows of `left`, against the first copy's matrix."""
        stacked = left.unflatten(0, (-1, copies)).transpose(1, 2).flatten(2, 3)
        return (stacked @ shared[::copies]).unflatten(2, (copies, -1)).transpose(1, 2).flatten(0, 1)

    scores = torch.cat([shared_matmul(query, keys[:, :, :length].mT), query @ keys[:, :, length:].mT], dim=-1)
    if attn_mask is not None:
        by_head = scores.view(batch, heads, n, -1)
        by_head += torch.where(attn_mask, 0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask
    weights = scores.softmax(-1)
    mixed = shared_matmul(weights[..., :length], values[:, :, :length]) + weights[..., length:] @ values[:, :, length:]
    return mixed.reshape(batch, heads, n, -1)
