"""While a decode step is traced, replace its attention calls with faster equivalents."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fdecode.core.base.torch_internals import PyTree
from fdecode.tuning.native.build import define_operator

_shared_attention = define_operator(
    "shared_attention",
    "Tensor query, Tensor keys, Tensor values, Tensor bias, Tensor sharing",
    lambda query, keys, values, bias, sharing: query.new_empty(query.shape[0], query.shape[1] * values.shape[3]),
)


class OneQueryAttention(TorchFunctionMode):
    """`cached` pairs each tensor of the cache with its `Sharing`, as a tensor."""

    def __init__(self, cached: Sequence[tuple[Shaped[Tensor, "..."], Int[Tensor, "2"] | None]]) -> None:
        super().__init__()
        self.cached = cached
        self.repeats: list[tuple[Shaped[Tensor, "..."], Shaped[Tensor, "..."]]] = []
        self.biases: list[tuple[Shaped[Tensor, "..."], Shaped[Tensor, "..."]]] = []

    def __torch_function__(
        self, func: Callable[..., PyTree], types: object, args: PyTree = (), kwargs: PyTree = None
    ) -> PyTree:
        if func is nn.functional.scaled_dot_product_attention and len(args) == 3 and args[0].ndim == 4:
            options = dict(kwargs or {})
            if args[0].shape[2] == 1 and not options.pop("dropout_p", 0) and not options.pop("is_causal", False):
                return self._attend(args[0], *(_find(each, self.repeats, each) for each in args[1:]), **options)
        result = func(*args, **kwargs or {})
        if func is Tensor.reshape and _repeats_heads(args[0], result):
            self.repeats.append((result, args[0].select(2, 0)))
        return result

    def _attend(
        self,
        query: Float[Tensor, "batch heads 1 dim"],
        keys: Float[Tensor, "batch _ width dim"],
        values: Float[Tensor, "batch _ width out"],
        attn_mask: Shaped[Tensor, "..."] | None = None,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Float[Tensor, "batch heads 1 out"]:
        (batch, heads, _, dim), (_, groups, width, _) = query.shape, keys.shape
        bias = self._bias(attn_mask, query, width).expand(batch, heads, 1, width)
        sharing = self._sharing(keys)
        if sharing is not None and sharing is self._sharing(values) and query.is_cpu and query.dtype is torch.float32:
            scaled = (query * (dim**-0.5 if scale is None else scale)).contiguous()
            return _shared_attention(scaled, keys, values, bias, sharing).view(batch, heads, 1, -1)
        # The heads that share keys become queries of one head.
        query, bias = query.reshape(batch, groups, -1, dim), bias.reshape(batch, groups, heads // groups, width)
        mixed = nn.functional.scaled_dot_product_attention(query, keys, values, bias, scale=scale)
        return mixed.reshape(batch, heads, 1, -1)

    def _bias(
        self, mask: Shaped[Tensor, "..."] | None, query: Float[Tensor, "..."], width: Any
    ) -> Float[Tensor, "..."]:
        """What to add to the scores. Layers that are given one mask share it."""
        if mask is None:
            return query.new_zeros(width)
        if (bias := _find(mask, self.biases, None)) is None:
            bias = torch.where(mask, 0, -torch.inf) if mask.dtype is torch.bool else mask
            bias = bias.expand(*bias.shape[:-1], width).to(query.dtype).contiguous()
            self.biases.append((mask, bias))
        return bias

    def _sharing(self, tensor: Float[Tensor, "batch heads width dim"]) -> Int[Tensor, "2"] | None:
        """That of the cached tensor whose first positions these are."""
        for whole, sharing in self.cached:
            same_storage = tensor.untyped_storage() is whole.untyped_storage()
            if same_storage and tensor.storage_offset() == whole.storage_offset():
                same = all(tensor.stride(axis) == whole.stride(axis) for axis in range(4) if axis != 1)
                return sharing if same else None
        return None


def _repeats_heads(before: Shaped[Tensor, "..."], after: Shaped[Tensor, "..."]) -> bool:
    """Whether `after` is `x[:, :, None].expand(b, heads, copies, n, dim).reshape(b, heads * copies, n, dim)`."""
    if (before.ndim, after.ndim) != (5, 4) or before.stride(2) != 0:
        return False
    return all(before.shape[axis] == after.shape[axis] for axis in (0, -2, -1))


def _find(tensor: Shaped[Tensor, "..."], pairs: Sequence[tuple[object, PyTree]], default: PyTree) -> PyTree:
    return next((value for key, value in pairs if key is tensor), default)
