"""The cache layers that a transformers model sees during one call. They write through to an `Extension`."""

from typing import Any

import torch
from jaxtyping import Bool, Shaped
from torch import Tensor
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from fdecode.core.base.torch_internals import PyTree
from fdecode.core.cache.keyvalues import Extension
from fdecode.core.cache.shared_prefix import with_sharing


class AttentionLayer(DynamicLayer):
    """Self-attention over `width` cached positions, or over the last `window` of them."""

    def __init__(
        self, extension: Extension, index: int, width: int, window: int | None, real: Bool[Tensor, "batch n"] | None
    ) -> None:
        self.extension, self.slot, self.real = extension, 2 * index, real
        self.cumulative_length, self.sliding_window, self.is_sliding = width, window, window is not None
        self.keys, self.values = extension.old.get(self.slot), extension.old.get(self.slot + 1)
        self.is_initialized = self.keys is not None

    def update(
        self,
        key_states: Shaped[Tensor, "batch _ n _"],
        value_states: Shaped[Tensor, "batch _ n _"],
        *args: PyTree,
        **kwargs: object,
    ) -> tuple[Shaped[Tensor, "batch _ visible _"], Shaped[Tensor, "batch _ visible _"]]:
        if self.real is not None and key_states.dtype is torch.float64:
            # Eager attention's float64 mask overflows its float32 softmax, which leaves NaN in the padding.
            real = self.real[:, None, :, None]
            key_states, value_states = key_states.where(real, 0), value_states.where(real, 0)
        keys = self.extension.add(self.slot, key_states, self.sliding_window)
        values = self.extension.add(self.slot + 1, value_states, self.sliding_window)
        self.keys, self.values, self.is_initialized = keys, values, True
        self.cumulative_length += key_states.shape[2]
        sharing = self.extension.result.sharing
        return keys if sharing is None or self.is_sliding else with_sharing(keys, sharing), values

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        cached = self.cumulative_length
        visible = cached if self.sliding_window is None else min(cached, self.sliding_window - 1)
        return visible + query_length, cached - visible

    def get_max_length(self) -> int:
        return self.sliding_window or -1


class HybridLayer(AttentionLayer, LinearAttentionLayer):
    """Attention and a recurrence side by side."""

    lazy_initialization = LinearAttentionLayer.lazy_initialization


class BufferLayer(DynamicLayer):
    """For a compiled step: it writes one `column` of two buffers, and attends to their first `visible` positions."""

    def __init__(
        self, keys: Shaped[Tensor, "..."], values: Shaped[Tensor, "..."], column: Any, visible: Any, window: int | None
    ) -> None:
        self.keys, self.values, self.column, self.visible = keys, values, column, visible
        self.sliding_window, self.is_sliding, self.is_initialized = window, window is not None, True

    def update(
        self,
        key_states: Shaped[Tensor, "batch _ 1 _"],
        value_states: Shaped[Tensor, "batch _ 1 _"],
        *args: PyTree,
        **kwargs: object,
    ) -> tuple[Shaped[Tensor, "batch _ visible _"], Shaped[Tensor, "batch _ visible _"]]:
        assert self.keys is not None and self.values is not None
        index = torch.arange(1, device=key_states.device) + self.column
        keys, values = self.keys.index_copy_(2, index, key_states), self.values.index_copy_(2, index, value_states)
        return keys.narrow(2, 0, self.visible), values.narrow(2, 0, self.visible)

    def get_seq_length(self) -> Any:
        return self.column

    def get_mask_sizes(self, query_length: int) -> tuple[Any, int]:
        return self.visible, 0


def filled_layer(keys: Shaped[Tensor, "batch _ n _"], values: Shaped[Tensor, "batch _ n _"]) -> DynamicLayer:
    """A cross-attention layer that is complete, and that the model will only read."""
    layer = DynamicLayer()
    layer.keys, layer.values, layer.is_initialized = keys, values, True
    return layer
