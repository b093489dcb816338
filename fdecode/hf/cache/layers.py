"""The cache layers that a transformers model sees during a padded call. They write through to an `Extension`."""

from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from fdecode.core.base.torch_internals import PyTree
from fdecode.core.cache.slots import Rows
from fdecode.core.forward.padded.extension import Extension
from fdecode.core.public import DecodeError


class AttentionLayer(DynamicLayer):
    """Self-attention over `width` cached positions, or over the last `window` of them."""

    def __init__(self, extension: Extension, layer: int, width: int, window: int | None) -> None:
        self.extension, self.index, self.is_initialized, self.is_used = extension, 2 * layer, width > 0, False
        self.cumulative_length, self.sliding_window, self.is_sliding = width, window, window is not None

    @property
    def keys(self) -> Rows | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.extension.held(self.index)

    @property
    def values(self) -> Rows | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.extension.held(self.index + 1)

    def update(self, key_states: Rows, value_states: Rows, *args: PyTree, **kwargs: object) -> tuple[Rows, Rows]:
        if key_states.shape[2] != self.extension.query or self.is_used:
            raise DecodeError(
                "This model caches columns that are not in its input (image queries or prompts of its own), so its "
                "rows cannot be tracked. Wrap its language model alone, and give that `inputs_embeds`."
            )
        self.cumulative_length += key_states.shape[2]
        self.is_initialized = self.is_used = True
        keys = self.extension.add(self.index, key_states, self.sliding_window)
        return keys, self.extension.add(self.index + 1, value_states, self.sliding_window)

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


def filled_layer(keys: Rows, values: Rows) -> DynamicLayer:
    """A cross-attention layer that is complete, and that the model will only read."""
    layer = DynamicLayer()
    layer.keys, layer.values, layer.is_initialized = keys, values, True
    return layer
