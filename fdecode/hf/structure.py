"""Read from a module's structure and signatures what it accepts. No model is known by name."""

import copy
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.generation.utils import MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL
from transformers.utils.generic import ModelOutput

from fdecode.core.model.code import names_in_forward
from fdecode.core.model.model import Rescaling
from fdecode.core.public import DecodeError, Signature

CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params", "state")
# What fdecode sets itself, or has no meaning while decoding.
_RESERVED = {*CACHE_KEYWORDS, "self", "labels", "use_cache", "return_dict", "cache_position", "mm_encoder_outputs"}
_RESERVED |= {"output_router_logits"}
_OUTPUT_FLAGS = {"output_attentions", "output_hidden_states"}
_MEDIA = re.compile("pixel|image|video|audio|patch|grid|feature|aspect_ratio|cross_attention_mask")
_POSITION_TABLE = re.compile(r"wpe|embed_positions|positions?_(embed(ding)?s?|encoding)|pos_(emb|encoding)")


@dataclass(frozen=True)
class Positions:
    """How a stack of layers knows where a token is."""

    absolute: bool = False  # its cached keys depend on their index, as with a table or RoPE but not with ALiBi
    limit: int | None = None
    offset: int = 0


@dataclass(frozen=True)
class Habits:
    """Where an older model's code differs from today's, in ways that a call must allow for."""

    takes_use_cache: bool
    has_router_loss: bool  # which it computes if its config says so, although that fails with a cache
    counts_with_masks: bool  # it does arithmetic on its masks, so they cannot be booleans
    one_token_at_a_time: bool  # its decoder is handed a causal mask, and gets none when there is a cache


def parameter_names(function: Callable[..., object]) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL))


@functools.cache
def cache_keyword_of(kind: type[nn.Module]) -> str | None:
    """The name under which such a layer takes the cache, if it does."""
    return next((name for name in CACHE_KEYWORDS if name in parameter_names(kind.forward)), None)


def reads_attention_setting(layer: nn.Module) -> bool:
    return isinstance(layer, PreTrainedModel) or "ALL_ATTENTION_FUNCTIONS" in names_in_forward(type(layer))


def is_experts(layer: nn.Module) -> bool:
    """transformers adds its choice of how to run experts around their class's own `forward`."""
    forward = type(layer).forward
    return inspect.isfunction(forward) and "_experts_implementation" in forward.__code__.co_names


def names_in_layers(module: nn.Module) -> frozenset[str]:
    return frozenset().union(*map(names_in_forward, set(map(type, module.modules()))))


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
    if isinstance(module.get_output_embeddings(), nn.ModuleList) or hasattr(module.config, "delay_pattern"):
        raise DecodeError(
            f"{type(module).__name__} predicts a token for each of several codebooks at every step, and a row here has "
            "one. Use transformers' own `generate`."
        )
    if "shared_kv_states" in parameter_names(module.forward):
        raise DecodeError(
            f"{type(module).__name__} drafts from another model's cache, and cannot run alone. Use a whole model."
        )
    causal = [layer.is_causal for layer in decoder_of(module).modules() if hasattr(layer, "is_causal")]
    two_way = getattr(module.config, "is_decoder", True) is False and causal and not any(causal)
    if (two_way and not module.config.is_encoder_decoder) or {"perm_mask", "langs"} & inputs_of(module):
        raise DecodeError(
            f"{type(module).__name__} attends in both directions, so its last position does not predict the next "
            "token. Use a causal model (for an encoder's class, one configured with `is_decoder=True`)."
        )
    if hasattr(decoder_of(module), "ngram_embeddings") and hasattr(decoder_of(module), "ngram"):
        raise DecodeError(
            f"{type(module).__name__} predicts several tokens ahead, in streams whose logits change with the length of "
            "the call, so no way of decoding it agrees with another. Use transformers' own `generate`."
        )


def cannot_be_cached(module: PreTrainedModel) -> bool:
    """Whether layers keep a recurrence on themselves, count on an image's columns, or group tokens into patches."""
    has_sign = any(vars(layer).keys() & {"recurrent_states", "image_patch_tokens"} for layer in module.modules())
    return has_sign or "patch_lengths" in inputs_of(module.base_model) or _wants_whole_rows(decoder_of(module))


def embeds_ids_for_each_layer(module: nn.Module) -> bool:
    """Given an embedding, such a model lacks those inputs, or searches its whole vocabulary for the id."""
    return any(path.endswith("per_layer") and hasattr(each, "num_embeddings") for path, each in module.named_modules())


def _is_handed_a_mask(decoder: nn.Module) -> bool:
    return "decoder_causal_mask" in parameter_names(decoder.forward)


def _wants_whole_rows(decoder: Any) -> bool:
    """In older versions such a decoder counts its positions in the ids that it is given, even with a cache."""
    table = getattr(decoder, "embed_positions", None)
    return _is_handed_a_mask(decoder) and table is not None and "cache_length" not in parameter_names(table.forward)


def names_in_source(module: nn.Module) -> frozenset[str]:
    """All that the files of its transformers models define or import."""
    kinds = {type(layer) for layer in module.modules() if isinstance(layer, PreTrainedModel)}
    files = {inspect.getmodule(base) for kind in kinds for base in kind.__mro__ if base not in PreTrainedModel.__mro__}
    return frozenset(name for file in files - {inspect.getmodule(GenerationMixin), None} for name in vars(file))


def habits_of(module: PreTrainedModel) -> Habits:
    return Habits(
        takes_use_cache="use_cache" in parameter_names(module.forward),
        has_router_loss=hasattr(module.config.get_text_config(decoder=True), "output_router_logits"),
        counts_with_masks="create_causal_mask" not in names_in_source(module),
        one_token_at_a_time=_is_handed_a_mask(decoder_of(module)) and not cannot_be_cached(module),
    )


def placeholders_of(module: PreTrainedModel) -> dict[str, int]:
    """The id that stands for each modality in a prompt."""
    config = module.config
    parts = [getattr(config, name, None) for name in config.sub_configs]
    owners = [config, *parts, getattr(module.base_model, "vocabulary_mapping", None)]
    found: dict[str, int] = {}
    for owner, kind, suffix in itertools.product(owners, ("image", "video", "audio"), ("id", "index")):
        if isinstance(token := getattr(owner, f"{kind}_token_{suffix}", None), int):
            found.setdefault(kind, token)
    return found


def _media_inputs(module: PreTrainedModel, names: frozenset[str]) -> frozenset[str]:
    encoders = [getattr(module.base_model, f"get_{kind}_features", None) for kind in ("image", "video", "audio")]
    encoded = {name for encoder in encoders if encoder for name in parameter_names(encoder)} - _OUTPUT_FLAGS
    known = encoded - {"input_ids", "attention_mask", "position_ids"} | set(MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL)
    return frozenset(
        name for name in names if (name in known or _MEDIA.search(name)) and not name.startswith("vision_")
    )


def positions_of(stack: nn.Module, config: PreTrainedConfig) -> Positions:
    parts = [*_parts_for_text(stack)]
    if tables := [table for name, table in parts if _POSITION_TABLE.fullmatch(name)]:
        return _table_positions(tables[0], config)
    # `max_seq_len` is the size of a precomputed ALiBi bias.
    return Positions(any("rotary" in name for name, _ in parts), getattr(config, "max_seq_len", None))


def _parts_for_text(layer: nn.Module) -> Iterator[tuple[str, object]]:
    """Its layers and buffers by name, but for the towers that read images or sounds."""
    yield from (*layer.named_children(), *layer.named_buffers(recurse=False))
    for child in layer.children():
        config = getattr(child, "config", None)
        if not isinstance(config, PreTrainedConfig) or hasattr(config.get_text_config(), "vocab_size"):
            yield from _parts_for_text(child)


def _table_positions(table: object, config: PreTrainedConfig) -> Positions:
    if isinstance(table, torch.Tensor):
        return Positions(True, len(table))
    # A table with a padding entry counts its positions from after that entry.
    if not isinstance(table, nn.Embedding):  # computed, and extended on demand
        skips_padding = hasattr(table, "create_position_ids_from_input_ids")
        return Positions(True, offset=vars(table)["padding_idx"] + 1 if skips_padding else 0)
    offset = 0 if table.padding_idx is None else table.padding_idx + 1
    return Positions(True, table.num_embeddings - offset - getattr(table, "offset", 0), offset)


def hashing_of(module: nn.Module) -> Rescaling | None:
    """Past one chunk, attention that sorts a row's tokens into buckets gives each a result that depends on them all."""
    chunks = [
        own["chunk_length"] for own in map(vars, module.modules()) if own.keys() >= {"chunk_length", "num_hashes"}
    ]
    return Rescaling(min(chunks), by_length=True) if chunks else None


def signature_of(module: PreTrainedModel, positions: Positions, *, known_cache: bool) -> Signature:
    names = _decoder_inputs(module)
    if any("chunk_length" in vars(layer) for layer in module.modules()) and "num_hashes" in names:
        names -= {"position_ids"}  # it pads a row to whole chunks itself, and cannot pad those
    cache_keyword = next((name for name in CACHE_KEYWORDS if name in parameter_names(module.forward)), None)
    # A cache of the model's own making may be a recurrence that takes a mask and ignores it.
    relative = known_cache and not positions.absolute
    return Signature(
        inputs=names | {"rewindable", "use_cache"},
        cache_keyword=cache_keyword,
        left_padding="attention_mask" in names and ("position_ids" in names or relative) and not _pools_columns(module),
        media=_media_inputs(module, names),
        placeholder_ids=tuple(sorted(set(placeholders_of(module).values()))),
        types_shape_attention=_types_shape_attention(module),
        new_token_type=_new_token_type(module) if "token_type_ids" in names else None,
        position_offset=positions.offset,
    )


def _pools_columns(module: PreTrainedModel) -> bool:
    """Whether it compresses every few columns into one key, padding included, as in older versions."""
    compresses = any("compress_rate" in vars(layer) for layer in module.modules())
    return compresses and "create_compression_mask" not in names_in_source(module)


def _decoder_inputs(module: PreTrainedModel) -> frozenset[str]:
    names = inputs_of(module)
    if module.config.is_encoder_decoder:
        own = {name.removeprefix("decoder_") for name in names if name.startswith("decoder_")}
        return frozenset(own) | (names & {"logits_to_keep", *_OUTPUT_FLAGS})
    return names


def _types_shape_attention(module: PreTrainedModel) -> bool:
    masks = getattr(module, "create_masks_for_generate", None)
    return masks is not None and any("token_type_ids" in name for name in parameter_names(masks))


def _type_0_looks_ahead(module: Any) -> bool:
    """Whether the first of two tokens of type 0 attends to the second."""
    config, types = copy.deepcopy(module.config), torch.zeros(1, 2, dtype=torch.long)
    config._attn_implementation = "eager"  # whose mask is always a tensor
    masks = module.create_masks_for_generate(config, torch.zeros(1, 2, 1), None, None, None, token_type_ids=types)
    return bool((next(iter(masks.values())) if isinstance(masks, dict) else masks)[0, 0, 0, 1] == 0)


def _new_token_type(module: Any) -> int | None:
    """The token type that the model's own `generate` gives new tokens, or None if it repeats the last one."""
    if type(module)._update_model_kwargs_for_generation is GenerationMixin._update_model_kwargs_for_generation:
        # Older versions give new tokens no type of their own, since their `generate` never runs one in a prefill.
        return 1 if _types_shape_attention(module) and _type_0_looks_ahead(module) else None
    probe = torch.tensor([[99]])
    follows = module._update_model_kwargs_for_generation(ModelOutput(), {"token_type_ids": probe})["token_type_ids"]
    return None if follows[0, -1] == probe else int(follows[0, -1])
