"""Linear layers that read the same input, computed in one matmul. At small batches a call costs more than its work."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn

from fdecode.core.base.torch_internals import update_count
from fdecode.tuning.layers.linear import LaidOutLinear, Layout, LazyWeight, is_plain_weight


class _Pending(threading.local):
    """The parts of the last matmul that have not been asked for yet. Each thread has its own."""

    def __init__(self) -> None:
        self.source: Callable[[], object] = lambda: None
        self.version = 0
        self.parts: list[Float[Tensor, "..."] | None] = []

    def __deepcopy__(self, memo: dict[int, object]) -> _Pending:
        return _Pending()


class MergedPart(nn.Module):
    """Stands in for one of the layers. Whichever is called first computes for all; any order or input is right."""

    def __init__(self, whole: LaidOutLinear, sizes: list[int], index: int, pending: _Pending) -> None:
        super().__init__()
        self.whole, self.sizes, self.index, self.pending = whole, sizes, index, pending
        self.in_features, self.out_features = whole.in_features, sizes[index]
        self.rows = slice(sum(sizes[:index]), sum(sizes[: index + 1]))
        self.bias = None if whole.bias is None else whole.bias[self.rows]

    @property
    def weight(self) -> LazyWeight:
        whole = self.whole.weight
        return LazyWeight((self.out_features, self.in_features), whole.dtype, lambda: whole.dense[self.rows])

    def forward(self, inputs: Float[Tensor, "*rows inputs"]) -> Float[Tensor, "*rows outputs"]:
        pending, version = self.pending, 0 if inputs.is_inference() else update_count(inputs)
        if pending.source() is not inputs or pending.version != version or pending.parts[self.index] is None:
            pending.source, pending.version = weakref.ref(inputs), version
            pending.parts = list(self.whole.forward(inputs).split_with_sizes(self.sizes, -1))
        part, pending.parts[self.index] = pending.parts[self.index], None
        assert part is not None
        return part.contiguous()


def merge(layers: Sequence[nn.Module], layout: Layout) -> list[MergedPart] | None:
    """Stand-ins for plain linear layers of one input size, or None if they cannot be merged."""
    linear = [layer for layer in layers if type(layer) is nn.Linear and is_plain_weight(layer.weight)]
    kinds = {(layer.in_features, layer.weight.dtype, layer.weight.device, layer.bias is None) for layer in linear}
    if len(linear) != len(layers) or len(kinds) != 1:
        return None
    bias = None if linear[0].bias is None else torch.cat([layer.bias for layer in linear])
    whole = layout(torch.cat([layer.weight for layer in linear]), bias)
    sizes, pending = [layer.out_features for layer in linear], _Pending()
    if not isinstance(whole, LaidOutLinear):
        return None
    return [MergedPart(whole, sizes, index, pending) for index in range(len(linear))]
