"""Record a transformers model's step, through its attention interface and the cache of its layers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.masking_utils import bidirectional_mask_function

from fdecode.core.cache.checkpoints import States
from fdecode.core.cache.slots import Rows
from fdecode.core.forward.packed.batch import Tokens
from fdecode.core.model.layers import Layers
from fdecode.core.model.model import ModelInputs
from fdecode.core.model.packing import Packing
from fdecode.core.model.params import with_params
from fdecode.hf.cache.layers import filled_layer
from fdecode.hf.calls import DecoderCall
from fdecode.hf.head import noting_head_input
from fdecode.hf.mixers import MixerCache, is_mixer
from fdecode.hf.packed import CausalMask, OtherMask, causal_mask, given_cache, recurs, scoring_of, with_settings
from fdecode.hf.routing import expert_layers, watched
from fdecode.hf.structure import reads_attention_setting
from fdecode.hf.twin import change
from fdecode.tuning.layers.blocked import BlockedLinear
from fdecode.tuning.layers.experts import BlockedStack
from fdecode.tuning.step.constants import parts_of
from fdecode.tuning.step.recorder import Recorder, Recording
from fdecode.tuning.step.tracer import Seen, Unsupported

_NAME = "fdecode_recorded"
_LONGEST = 4096  # an encoder-decoder is recorded at this length, so that its position bias has every distance up to it


class Encoded(NamedTuple):
    """An example of an encoder's output, and the keys and values that the decoder makes of it."""

    hidden: Float[Tensor, "1 source width"]
    cached: list[Rows]


class _EncoderMask:
    """What cross-attention is given in place of its mask."""


class _OwnLayer(DynamicLayer):
    """Self-attention's cache in an encoder-decoder. It shows the model a long past, and notes the new entries."""

    def __init__(self, length: int | Int[Tensor, ""]) -> None:
        self.length, self.is_initialized, self.shown, self.new = length, True, None, list[Rows]()

    def update(self, key_states: Rows, value_states: Rows, *_: object, **__: object) -> tuple[Rows, Rows]:
        self.new = [key_states, value_states]
        self.shown = key_states.expand(-1, -1, _LONGEST, -1)
        return self.shown, value_states.expand(-1, -1, _LONGEST, -1)

    def get_seq_length(self) -> Any:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return _LONGEST, 0


class _RecordedStates(MixerCache):
    """What a recurrent layer is given as its cache."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(None, 0)
        self.recurrent, self.unseen = recorder.recurrent, recorder.unseen

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return True

    def update_conv_state(self, new: Seen, layer_idx: int, state_idx: int = 0, *_: object, **__: object) -> Seen:
        self.recurrent.convolved = layer_idx, "conv", state_idx
        return new

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Seen:
        return self.unseen(self.recurrent.begin_scan, (layer_idx, "scan", state_idx))

    def update_recurrent_state(self, new: Any, layer_idx: int, state_idx: int = 0) -> Seen:
        self.recurrent.end_scan((layer_idx, "scan", state_idx), new)
        return new


class _Run:
    """The run that is recorded. It finds out which cache each call of attention reads."""

    def __init__(self, call: DecoderCall, packing: Packing, states: States, encoded: Encoded | None) -> None:
        # A shallow copy, since a model may store things on itself as it runs.
        self.module = with_params(call.module, {})
        self.recorder = recorder = Recorder(parts_of(self.module), states)
        self.packing, self.encoded, self.own, self.masks_encoder = packing, encoded, list[_OwnLayer](), False
        settings = {"_attn_implementation_internal": _NAME}
        for layer in self.module.modules():
            if isinstance(layer, BlockedLinear):
                vars(layer)["forward"] = functools.partial(recorder.linear, layer)
            elif isinstance(layer, BlockedStack):
                vars(layer)["forward"] = functools.partial(recorder.experts, layer)
            elif reads_attention_setting(layer):
                vars(layer).update({"config": with_settings(vars(layer)["config"], settings), _NAME: self})
                vars(layer)["warn_if_padding_and_no_attention_mask"] = lambda *_: None  # which would read the ids
                if packing.expands:
                    change(layer, given_cache(layer, recorder))
            elif is_mixer(layer) and recurs(layer, call.kinds or ()):
                change(layer, given_cache(layer, _RecordedStates(recorder)))
        changes = noting_head_input(self.module, functools.partial(recorder.note, recorder.head_inputs))
        for each in expert_layers(Layers(self.module), call.decoder_path):
            changes[each.experts] = watched(each.experts, functools.partial(recorder.note, recorder.choices))
        for layer, own in changes.items():
            change(layer, own)

    def attend(
        self, layer: Any, queries: Tokens, keys: Rows, values: Rows, mask: object, options: dict[str, Any]
    ) -> Tokens:
        bias, crossed = options.pop("position_bias", None), [] if self.encoded is None else self.encoded.cached[::2]
        if (index := next((index for index, each in enumerate(crossed) if each is keys), None)) is not None:
            if not isinstance(mask, _EncoderMask | None) or (bias is not None and not self._is_zero(bias)):
                raise Unsupported("its cross-attention takes a mask or a bias of its own making")
            self.masks_encoder = mask is not None
            return self.recorder.attend_across(
                index, queries, keys, values, scoring_of(queries, CausalMask(None), **options)
            )
        if self.encoded is None:
            index = layer.layer_idx
        elif (index := next((index for index, each in enumerate(self.own) if each.shown is keys), None)) is not None:
            keys, values = self.own[index].new
        if index is None or (bias is not None and bias.shape != (1, queries.shape[2], 1, _LONGEST)):
            raise Unsupported("its attention takes keys or a bias of its own making")
        if (owner := self.packing.owners.get(index)) is not None:
            index = owner
        elif not self.packing.expands:
            self.recorder.store(index, keys, values)
        return self.recorder.attend(index, queries, keys, values, scoring_of(queries, mask, **options), bias)

    def _is_zero(self, bias: Float[Tensor, "..."]) -> bool:
        return self.recorder.tracer.is_literal(bias) and not bias.any()

    def cache(self, layers: int, *, counts_positions: bool) -> EncoderDecoderCache:
        assert self.encoded is not None
        own, cross, cached = DynamicCache(), DynamicCache(), self.encoded.cached
        self.own = [
            _OwnLayer(self.recorder.positions[0, 0] if counts_positions else _LONGEST - 1) for _ in range(layers)
        ]
        own.layers, cross.layers = list(self.own), list(map(filled_layer, cached[::2], cached[1::2]))
        return EncoderDecoderCache(own, cross)


def record_step(
    call: DecoderCall,
    packing: Packing,
    states: States,
    encoded: Encoded | None = None,
    *,
    counts_positions: bool = False,
) -> tuple[Recording, bool]:
    """The recording, and whether cross-attention honours the encoder's mask.

    The `states` are examples of what its recurrent layers keep. A decoder that `counts_positions` takes its position
    from the length of its cache, which is then a tensor.
    """
    run = _Run(call, packing, states, encoded)
    recorder = run.recorder
    cache = encoded and run.cache(len(call.kinds or ()), counts_positions=counts_positions)
    with recorder.tracer:
        inputs: ModelInputs = {
            "input_ids": recorder.ids,
            "attention_mask": torch.ones(1, _LONGEST if encoded else 1, dtype=torch.bool),
        }
        if "position_ids" in call.signature:
            inputs["position_ids"] = recorder.positions
        if encoded is not None:
            mask = torch.ones(encoded.hidden.shape[:2], dtype=torch.long)
            inputs |= {"encoder_outputs": encoded.hidden, "encoder_attention_mask": mask}
        elif "output_hidden_states" in call.signature:
            inputs["output_hidden_states"] = True
        outputs = call.run(run.module, inputs, cache, use_cache=encoded is not None)
    return recorder.finish(outputs.logits, outputs.get("hidden_states") or ()), run.masks_encoder


def _attention(
    layer: Any, query: Rows, key: Rows, value: Rows, attention_mask: object, **options: Any
) -> tuple[Tokens, None]:
    return vars(layer)[_NAME].attend(layer, query.transpose(1, 2), key, value, attention_mask, options), None


def _mask(
    mask_function: Callable[..., Bool[Tensor, "..."]], attention_mask: object = None, **options: Any
) -> CausalMask | OtherMask | _EncoderMask | None:
    if mask_function is bidirectional_mask_function:
        return None if attention_mask is None else _EncoderMask()
    return causal_mask(mask_function, attention_mask=attention_mask, **options)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
