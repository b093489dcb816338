"""Linear layers that read the same input, computed in one product. At small batches a call costs more than its work."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from fdecode.tuning.linear import LaidOutLinear, Layout, LazyWeight


class _Product(threading.local):
    """The parts of the last product that have not been asked for yet. Each thread has its own."""

    def __init__(self) -> None:
        self.source: Any = lambda: None
        self.version = 0
        self.parts: list[Any] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> _Product:
        return _Product()


class MergedPart(nn.Module):
    """Stands in for one of the layers. Whichever is called first computes for all; any order or input is right."""

    def __init__(self, whole: LaidOutLinear, sizes: list[int], index: int, product: _Product) -> None:
        super().__init__()
        self.whole, self.sizes, self.index, self.product = whole, sizes, index, product
        self.in_features, self.out_features = whole.in_features, sizes[index]
        self.rows = slice(sum(sizes[:index]), sum(sizes[: index + 1]))
        self.bias = None if whole.bias is None else whole.bias[self.rows]

    @property
    def weight(self) -> LazyWeight:
        whole = self.whole.weight
        return LazyWeight((self.out_features, self.in_features), whole.dtype, lambda: whole.dense[self.rows])

    def forward(self, inputs: Float[Tensor, "*rows inputs"]) -> Float[Tensor, "*rows outputs"]:
        product, version = self.product, 0 if inputs.is_inference() else inputs._version
        if product.source() is not inputs or product.version != version or product.parts[self.index] is None:
            product.source, product.version = weakref.ref(inputs), version
            product.parts = list(self._modules["whole"].forward(inputs).split_with_sizes(self.sizes, -1))  # pyright: ignore
        part, product.parts[self.index] = product.parts[self.index], None
        return part.contiguous()


def merge(layers: Sequence[nn.Module], layout: Layout) -> list[MergedPart] | None:
    """Stand-ins for plain linear layers of one input size, or None if they cannot be merged."""
    linear = [layer for layer in layers if type(layer) is nn.Linear and type(layer.weight) is nn.Parameter]
    kinds = {(layer.in_features, layer.weight.dtype, layer.weight.device, layer.bias is None) for layer in linear}
    if len(linear) != len(layers) or len(kinds) != 1 or not linear[0].weight.is_cpu:
        return None
    bias = None if linear[0].bias is None else torch.cat([layer.bias for layer in linear])
    whole = layout(torch.cat([layer.weight for layer in linear]), bias)
    sizes, product = [layer.out_features for layer in linear], _Product()
    return whole and [MergedPart(whole, sizes, index, product) for index in range(len(linear))]
