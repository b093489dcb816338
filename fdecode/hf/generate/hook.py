"""Undo what transformers' `generate` has prepared before it calls a `custom_generate` function."""

import inspect
import traceback
from collections.abc import Iterator, Mapping
from functools import partial
from types import FrameType
from typing import Any

import torch
from jaxtyping import Int, Shaped
from torch import Tensor, nn
from transformers import GenerationMixin

from fdecode.core.base.pytrees import take_rows
from fdecode.core.base.torch_internals import PyTree, own_forward_hooks
from fdecode.core.model.model import ModelInputs
from fdecode.core.model.params import with_params
from fdecode.core.public import DecodeError
from fdecode.hf.adapters import virtual_tokens
from fdecode.hf.generate.outputs import model_output
from fdecode.hf.structure import CACHE_KEYWORDS
from fdecode.hf.wrappers import inner_model

_MADE_FOR_ITS_OWN_LOOP = (*CACHE_KEYWORDS, "logits_to_keep", "use_cache", "output_attentions", "output_hidden_states")


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code.co_name == "generate")


def withheld(*names: str) -> dict[str, Any]:
    """Arguments of the `generate` that is calling the hook. It keeps them, so they are read off its frame."""
    code = inspect.unwrap(vars(GenerationMixin)["generate"]).__code__
    frame = next((frame for frame in _callers() if frame.f_code is code), None)
    return {name: None if frame is None else frame.f_locals[name] for name in names}


def with_adapters(model: Any, inputs: ModelInputs, rows: int) -> tuple[nn.Module, ModelInputs]:
    """PEFT's `generate` passes on only the inner model, with additions that suit only transformers' own loop."""
    owners = (frame.f_locals.get("self") for frame in _callers())
    outer: Any = next((each for each in owners if each is not model and inner_model(each) is model), None)
    if outer is None:
        return model, inputs
    if virtual_tokens(outer):  # an encoder may have read them already
        return model if model.config.is_encoder_decoder and "inputs_embeds" in inputs else outer, inputs
    copy, added = with_params(outer, {}), []
    for hooks in (own_forward_hooks(vars(layer))[0] for layer in copy.modules()):
        pefts = [key for key, hook in hooks.items() if isinstance(hook, partial) and "peft." in hook.func.__module__]
        added += [hooks.pop(key).keywords for key in pefts]
    if not added:
        return model, inputs
    names = next((each["adapter_names"] for each in added if "adapter_names" in each), None)
    return copy, inputs | {"adapter_names": names and [name for name in names for _ in range(rows // len(names))]}


def model_inputs(model: Any, ids: Int[Tensor, "rows length"], given: ModelInputs, copies: int) -> ModelInputs:
    """The inputs under `init`'s names, with one of every `copies` rows."""
    inputs = {name: value for name, value in given.items() if value is not None and name not in _MADE_FOR_ITS_OWN_LOOP}
    if any((withheld("kwargs")["kwargs"] or {}).get(name) is not None for name in CACHE_KEYWORDS):
        raise DecodeError("`custom_generate` takes no transformers `cache`. Keep an `fd.State` and use `fd.next_turn`.")
    if inputs.pop("mm_encoder_outputs", None):
        raise DecodeError("`custom_generate` cannot carry images, which transformers has encoded. Call `fd.generate`.")
    if any(name.startswith("pixel_values") and len(value) != len(ids) for name, value in inputs.items()):
        raise DecodeError("`custom_generate` can carry images only with one for each row. Call `fd.generate`.")
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    inputs[f"{prefix}input_ids"] = ids
    if prefix:
        inputs.pop("inputs_embeds", None)  # the encoder has read them
    if ids.shape[1]:  # transformers drops a mask that is all ones; ours must not be inferred in its place
        inputs.setdefault(f"{prefix}attention_mask", torch.ones_like(ids))
    if "encoder_outputs" in inputs:  # what it records has not been repeated for the beams
        outputs = inputs["encoder_outputs"]
        kept = {name: value for name, value in outputs.items() if isinstance(value, Tensor)}
        inputs["encoder_outputs"] = type(outputs)(**kept)
    positions = inputs.pop("position_ids", None)
    if positions is not None and not prefix and _are_the_users(positions, inputs.get("attention_mask")):
        inputs["position_ids"] = positions.repeat_interleave(len(ids) // len(positions), dim=0)
    names = inputs.pop("adapter_names", None)
    return take_rows(inputs, torch.arange(0, len(ids), copies)) | {"adapter_names": names and names[::copies]}


def _are_the_users(positions: Int[Tensor, "..."], mask: Shaped[Tensor, "..."] | None) -> bool:
    """transformers counts each row's tokens from 0 if it was given no positions."""
    if positions.ndim != 2:
        return False
    real = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask.bool()
    return bool(((positions != real.cumsum(1) - 1) & real).any())


def as_transformers_output(model: Any, output: PyTree, encoded: Mapping[str, PyTree] | None) -> PyTree:
    """`encoded` is the output of the encoder, which transformers has run."""
    if isinstance(output, Tensor):
        return output
    recorded = {f"encoder_{name}": value for name, value in (encoded or {}).items()}
    fields = {name: value for name, value in output.items() if name != "state"}
    return model_output(recorded | fields, has_encoder=model.config.is_encoder_decoder)
