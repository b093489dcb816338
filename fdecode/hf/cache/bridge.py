"""Build a transformers cache around our immutable one for a single call, and take the result back."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache, LinearAttentionLayer

from fdecode.core.cache.keyvalues import MOST_RECORDED, KeyValues
from fdecode.core.forward.padded.extension import extend
from fdecode.core.model.packing import Recurrence
from fdecode.hf.cache.layer_cache import Cross, LayerCache
from fdecode.hf.cache.layers import AttentionLayer, HybridLayer, filled_layer
from fdecode.hf.cache.recurrent import KEEPS_HISTORY, collect, restore
from fdecode.hf.structure import cannot_be_cached, names_in_layers, names_in_source

_WINDOWED_MASK = re.compile("create_(sliding_window_causal_mask|chunked_causal_mask|masks_for_generate)")
_LOOP_SETTINGS = ("n_recurrent_layers", "loop_num_passes")  # with one, a model adds layers to its cache as it runs
_EmptyLayer = getattr(cache_utils, "DummyLayer", DynamicLayer)  # older versions have no layer that caches nothing
_KNOWN = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    _EmptyLayer,
)


@dataclass(frozen=True)
class LayerKind:
    attends: bool = True
    window: int | None = None
    recurrent_states: int = 0
    across: bool = False  # it attends to images in place of the row
    records: bool = True  # it can take several tokens one by one, and give its recurrent state after each


def layer_kinds(module: Any) -> tuple[LayerKind, ...] | None:
    """What each layer caches, by transformers' own reading of the config. None if it needs a cache of its own."""
    if cannot_be_cached(module) or not module._supports_default_dynamic_cache():
        return None
    layers, text_config = DynamicCache(config=module.config).layers, module.config.get_text_config(decoder=True)
    loops = any(hasattr(text_config, name) for name in _LOOP_SETTINGS)
    if not layers or loops or any(type(layer) not in _KNOWN for layer in layers):
        return None
    names = names_in_layers(module)
    across = getattr(text_config, "cross_attention_layers", None) or ()
    if (across or module.config.is_encoder_decoder) and any(isinstance(each, LinearAttentionLayer) for each in layers):
        return None
    # A config may name a window that the model's own masks do not have.
    has_windows = any(_WINDOWED_MASK.match(name) for name in names_in_source(module))
    kinds = tuple(
        LayerKind(
            isinstance(layer, cache_utils.DynamicLayer) and index not in across,
            getattr(layer, "sliding_window", None) if has_windows else None,
            getattr(layer, "number_of_states", 0),
            index in across,
            KEEPS_HISTORY and "mamba_selective_scan" not in names,  # called directly, it starts from zero
        )
        for index, layer in enumerate(layers)
    )
    # A config that serves an encoder too may count the encoder's layers.
    depth = max(getattr(module.config, name, None) or 0 for name in ("decoder_layers", "num_decoder_layers"))
    return kinds + (LayerKind(),) * (depth - len(kinds))


class OpenCache:
    """The cache of one call, which runs the last `query` positions of `mask` and may have to rewind `rewindable`.

    `images` is how many its cross-attention mask has room for, if there is one.
    """

    def __init__(
        self,
        kinds: tuple[LayerKind, ...],
        past: LayerCache | KeyValues | None,
        mask: Bool[Tensor, "batch width"],
        query: int,
        rewindable: int,
        images: int,
        *,
        has_encoder: bool,
        uses_sdpa: bool,
    ) -> None:
        attention, self.past_cross = (past.attention, past.cross) if isinstance(past, LayerCache) else (past, None)
        self.is_prefill, self.records = past is None, all(kind.records for kind in kinds)
        self.mask, self.has_encoder, self.query, self.images = mask, has_encoder, query, images
        self.across: dict[int, DynamicLayer] = {}
        self.extension = extend(attention, mask, query, splits=uses_sdpa and mask.is_cpu)
        self.recurrent: dict[int, LinearAttentionLayer] = {}
        self.own = DynamicCache()
        self.own.layers = [self._layer(index, kind, mask.shape[1] - query) for index, kind in enumerate(kinds)]
        self.own.layer_class_to_replicate = None
        self.history = self._prepare_recurrent(query, rewindable) if self.recurrent else 0
        self.cache = EncoderDecoderCache(self.own, self._cross_cache()) if has_encoder else self.own

    def _layer(self, index: int, kind: LayerKind, width: int) -> object:
        # A compiled call leaves the window to the mask. Cropping would take further graphs once a row outgrows it.
        arguments = (self.extension, index, width, None if torch.compiler.is_compiling() else kind.window)
        if kind.across:
            return self.across.setdefault(index, self._image_layer(index))
        if not kind.recurrent_states:
            return AttentionLayer(*arguments) if kind.attends else _EmptyLayer()
        layer = HybridLayer(*arguments) if kind.attends else LinearAttentionLayer.__new__(LinearAttentionLayer)
        LinearAttentionLayer.__init__(layer, number_of_states=kind.recurrent_states)
        layer.cumulative_length_linear = torch.full((), width, device=self.mask.device)
        self.recurrent[index] = layer
        return layer

    def _image_layer(self, index: int) -> DynamicLayer:
        cross = self.past_cross
        if cross is None or 2 * index not in cross.slots or (cross.per_image and not self.images):
            return DynamicLayer()
        end = cross.per_image and cross.per_image * self.images  # the rest is left from a join with other rows
        return filled_layer(cross.slots[2 * index][:, :, :end], cross.slots[2 * index + 1][:, :, :end])

    def _prepare_recurrent(self, query: int, rewindable: int) -> int:
        """Returns for how many positions before the last the layers will record their states."""
        restore(self.recurrent, self.extension.states())
        if not KEEPS_HISTORY:
            return 0
        history = recorded = min(rewindable, MOST_RECORDED, query - 1)
        if not self.is_prefill and 1 < query <= MOST_RECORDED:
            recorded = query  # for the tokens that it does not record, Mamba's scan starts from zero
        for layer in self.recurrent.values() if recorded else ():
            layer.activate_past_recording(recurrent_states_to_keep=recorded)
        return history

    def _cross_cache(self) -> DynamicCache:
        self.cross = DynamicCache()
        if self.past_cross is not None:
            tensors = self.past_cross.for_reading()
            self.cross.layers = list(map(filled_layer, tensors[::2], tensors[1::2]))
        return self.cross

    def close(self) -> LayerCache | KeyValues | None:
        """What the model left in the cache, or None if it did not use it."""
        used = any(isinstance(layer, AttentionLayer) and layer.is_used for layer in self.own.layers)
        if not used and not self.recurrent:
            return None
        history, recurrence = collect(self.recurrent, self.history), None
        if history:
            scans = any(kind == "scan" for _, kind, _ in history[0])
            recurrence = Recurrence(scans, resumes=self.records and not scans, records=self.records)
        attention, cross = self.extension.finish(history, recurrence), self._closed_cross()
        return attention if cross is None else LayerCache(attention, cross)

    def _closed_cross(self) -> Cross | None:
        if not self.is_prefill or not (self.has_encoder or self.across):
            return self.past_cross
        layers = dict(enumerate(self.cross.layers)) if self.has_encoder else self.across
        pairs = {index: (layer.keys, layer.values) for index, layer in layers.items() if layer.is_initialized}
        slots: dict[int, Any] = {2 * index + part: pair[part] for index, pair in pairs.items() for part in (0, 1)}
        per_image = next((each.shape[2] // self.images for each in slots.values() if self.images), None)
        return Cross(slots, torch.arange(self.mask.shape[0], device=self.mask.device), self.has_encoder, per_image)
