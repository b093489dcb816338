"""Undo what transformers' `generate` has prepared before it calls a `custom_generate` function."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria
from transformers.generation import utils

from fdecode.core.base.pytrees import take_rows
from fdecode.core.base.torch_internals import PyTree
from fdecode.core.model.model import ModelInputs
from fdecode.core.public import DecodeError

_MADE_FOR_ITS_OWN_LOOP = ("position_ids", "logits_to_keep", "use_cache", "output_attentions", "output_hidden_states")


def model_inputs(model: Any, ids: Int[Tensor, "rows length"], given: ModelInputs, copies: int) -> ModelInputs:
    """The inputs under `init`'s names, with one of every `copies` rows."""
    inputs = {name: value for name, value in given.items() if value is not None and name not in _MADE_FOR_ITS_OWN_LOOP}
    cache = inputs.pop("cache", None)
    if getattr(cache, "_is_user_defined", False):
        raise DecodeError("`custom_generate` takes no transformers `cache`. Keep an `fd.State` and use `fd.next_turn`.")
    if inputs.pop("mm_encoder_outputs", None):
        raise DecodeError("`custom_generate` cannot carry images, which transformers has encoded. Call `fd.generate`.")
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    inputs[f"{prefix}input_ids"] = ids
    if prefix:
        inputs.pop("inputs_embeds", None)  # the encoder has read them
    if ids.shape[1]:  # transformers drops a mask that is all ones; ours must not be inferred in its place
        inputs.setdefault(f"{prefix}attention_mask", torch.ones_like(ids))
    return take_rows(inputs, torch.arange(0, len(ids), copies))


def split_criteria(criteria: Iterable[object], prompt_width: int) -> dict[str, object]:
    """The length and eos criteria as our options, and the others as they are."""
    options: dict[str, Any] = {"stopping_criteria": [], "eos_token_id": []}
    for criterion in criteria:
        if type(criterion) is MaxLengthCriteria:
            options["max_new_tokens"] = criterion.max_length - prompt_width
        elif type(criterion) is EosTokenCriteria:
            options["eos_token_id"] = criterion.eos_token_id
        else:
            options["stopping_criteria"].append(criterion)
    return options


def as_transformers_output(model: Any, output: PyTree) -> PyTree:
    if isinstance(output, Tensor):
        return output
    search = "Beam" if "beam_indices" in output else ""
    stack = "EncoderDecoder" if model.config.is_encoder_decoder else "DecoderOnly"
    kind = getattr(utils, f"Generate{search}{stack}Output")
    return kind(**{field.name: output[field.name] for field in dataclasses.fields(kind) if field.name in output})
