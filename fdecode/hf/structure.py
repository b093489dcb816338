"""Read from a module's structure and signatures what it accepts. No model is known by name."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.generation.utils import MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL
from transformers.utils.generic import ModelOutput

from fdecode.core.public import DecodeError, Signature

_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params", "state")
# What fdecode sets itself, or has no meaning while decoding.
_RESERVED = {*_CACHE_KEYWORDS, "self", "labels", "use_cache", "return_dict", "cache_position", "mm_encoder_outputs"}
_OUTPUT_FLAGS = {"output_attentions", "output_hidden_states"}
_MEDIA = re.compile("pixel|image|video|audio|patch|grid|feature|aspect_ratio")
_POSITION_TABLE = re.compile(r"wpe|embed_positions|positions?_(embed(ding)?s?|encoding)|pos_(emb|encoding)")
_PLACEHOLDERS = [f"{kind}_token_{suffix}" for kind in ("image", "video", "audio") for suffix in ("id", "index")]


@dataclass(frozen=True)
class Positions:
    """How a stack of layers knows where a token is."""

    absolute: bool = False  # by a table or a formula of the index, not by distances alone
    limit: int | None = None
    offset: int = 0


def parameter_names(function: Callable[..., object]) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL))


def _takes_any_keyword(function: Callable[..., object]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())


def inputs_of(module: nn.Module) -> frozenset[str]:
    """The inputs that its forward names, and the output flags, which transformers mostly takes through `**kwargs`."""
    flags = _OUTPUT_FLAGS if _takes_any_keyword(module.forward) else set()
    return (parameter_names(module.forward) | flags) - _RESERVED


def decoder_of(module: PreTrainedModel) -> Any:
    decoder = module.get_decoder()
    # Some models call their output layer the decoder.
    return decoder if any(True for _ in decoder.children()) else module


def check_predicts_next_token(module: PreTrainedModel) -> None:
    if not isinstance(module, GenerationMixin):
        raise DecodeError(
            f"{type(module).__name__} has no language-model head. Load the model with `AutoModelForCausalLM` or "
            "`AutoModelForSeq2SeqLM`."
        )
    causal = [layer.is_causal for layer in decoder_of(module).modules() if hasattr(layer, "is_causal")]
    two_way = getattr(module.config, "is_decoder", True) is False and causal and not any(causal)
    if (two_way and not module.config.is_encoder_decoder) or {"perm_mask", "langs"} & inputs_of(module):
        raise DecodeError(
            f"{type(module).__name__} attends in both directions, so its last position does not predict the next "
            "token. Use a causal model (for an encoder's class, one configured with `is_decoder=True`)."
        )


def keeps_state_in_its_layers(module: nn.Module) -> bool:
    """Whether layers store a recurrent state on themselves. It cannot be forked, so the model runs uncached."""
    return any("recurrent_states" in vars(layer) for layer in module.modules())


def positions_of(stack: nn.Module, config: PreTrainedConfig) -> Positions:
    for layer in stack.modules():
        for name, table in (*layer.named_children(), *layer.named_buffers(recurse=False)):
            if _POSITION_TABLE.fullmatch(name):
                return _table_positions(table, config)
    return Positions(limit=getattr(config, "max_seq_len", None))  # the size of a precomputed ALiBi bias


def _table_positions(table: object, config: PreTrainedConfig) -> Positions:
    if isinstance(table, torch.Tensor):
        return Positions(True, len(table))
    if not isinstance(table, nn.Embedding):
        return Positions(True)  # computed, and extended on demand
    # A table with a padding entry counts its positions from after that entry.
    offset = 0 if table.padding_idx is None else table.padding_idx + 1
    return Positions(True, table.num_embeddings - offset - getattr(table, "offset", 0), offset)


def stable_positions(config: PreTrainedConfig) -> int | None:
    """The length past which a dynamic or long RoPE changes its frequencies."""
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if each.get("rope_type") == "longrope":
            return each.get("original_max_position_embeddings", config.max_position_embeddings)
        if "dynamic" in str(each.get("rope_type")):
            return config.max_position_embeddings
    return None


def signature_of(module: PreTrainedModel, positions: Positions, *, known_cache: bool) -> Signature:
    names = _decoder_inputs(module)
    cache_keyword = next((name for name in _CACHE_KEYWORDS if name in parameter_names(module.forward)), None)
    # A cache of the model's own making may be a recurrence that takes a mask and ignores it.
    relative = known_cache and not positions.absolute
    masks = getattr(module, "create_masks_for_generate", None)
    placeholders = {getattr(module.config, name, None) for name in _PLACEHOLDERS}
    return Signature(
        inputs=names | {"rewindable", "use_cache"},
        cache_keyword=cache_keyword,
        left_padding="attention_mask" in names and ("position_ids" in names or relative),
        media=frozenset(
            name for name in names if name in MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL or _MEDIA.search(name)
        ),
        placeholder_ids=tuple(sorted(token for token in placeholders if isinstance(token, int))),
        types_shape_attention=masks is not None and any("token_type_ids" in name for name in parameter_names(masks)),
        new_token_type=_new_token_type(module) if "token_type_ids" in names else None,
        position_offset=positions.offset,
    )


def _decoder_inputs(module: PreTrainedModel) -> frozenset[str]:
    names = inputs_of(module)
    if module.config.is_encoder_decoder:
        own = {name.removeprefix("decoder_") for name in names if name.startswith("decoder_")}
        return frozenset(own) | (names & {"logits_to_keep", *_OUTPUT_FLAGS})
    return names


def _new_token_type(module: Any) -> int | None:
    """The token type that the model's own `generate` gives new tokens, or None if it repeats the last one."""
    if type(module)._update_model_kwargs_for_generation is GenerationMixin._update_model_kwargs_for_generation:
        return None
    probe = torch.tensor([[99]])
    follows = module._update_model_kwargs_for_generation(ModelOutput(), {"token_type_ids": probe})["token_type_ids"]
    return None if follows[0, -1] == probe else int(follows[0, -1])
