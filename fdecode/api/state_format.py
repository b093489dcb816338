"""A state as named tensors and a JSON header: version 1 of the format that docs/saving.md describes.

The names belong to the format. When the classes in `core` change, change the translation here, never the names.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.errors import DecodeError
from fdecode.core.media import Media
from fdecode.core.model import Model
from fdecode.core.prompt import Prompt, Source
from fdecode.core.record import Record, record_kinds
from fdecode.core.state import Finish, State, limits_of
from fdecode.core.tree import tensors_in
from fdecode.processors.lengths import is_eos

Tensors: TypeAlias = dict[str, Shaped[Tensor, "..."]]

# The name in the file, and the field that it is today.
_STATE = {name: name for name in ("new_ids", "new_length", "max_new_tokens", "finish_reason", "key")}
_PROMPT = {"prompt_ids": "ids", "prompt_length": "length"}
_OPTIONAL = {"embeds": "embeds", "embeds_length": "embedded", "positions": "positions", "block_length": "block"}
_LOGPROBS = ("raw_logprobs", "processed_logprobs")


def to_format(state: State) -> tuple[Tensors, dict[str, Any]]:
    prompt, source = state.prompt, state.prompt.source
    inputs, options = _split(prompt.inputs | dict(prompt.options))
    encoder_inputs, encoder_options = _split(source.inputs if source else {})
    groups = {
        "types": prompt.types,
        "new_types": prompt.new_types,
        "media": {name: media.values for name, media in prompt.media.items()},
        "media_counts": {name: media.counts for name, media in prompt.media.items()},
        "inputs": inputs,
        "encoder_inputs": encoder_inputs,
        "extras": state.extras,
    }
    tensors = {
        **{name: getattr(state, field) for name, field in _STATE.items()},
        **{name: getattr(prompt, field) for name, field in (_PROMPT | _OPTIONAL).items()},
        **{name: getattr(state.record, name) for name in _LOGPROBS},
        **{f"{group}/{name}": tensor for group, members in groups.items() for name, tensor in members.items()},
        "eos_ids": is_eos(state).nonzero().flatten(),
        "pad_id": state.pad,
        # What the model's own encoder made, it can make again.
        "encoder_output": tensors_in(source.outputs)[0] if source and source.stamp is None else None,
    }
    header = {
        "vocab_size": state.vocab_size,
        "record": sorted(state.record.kinds),
        "has_stop": state.stop is not None,
        "options": options,
        "encoder_options": encoder_options if source else None,
    }
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}, header


def _split(inputs: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    """The tensors, and the plain values."""
    for name, value in inputs.items():
        if not isinstance(value, Tensor | int | float | str):
            raise DecodeError(
                f"The input `{name}` is a {type(value).__name__}, which cannot be saved. Give it to `init` as a tensor."
            )
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    return tensors, {name: value for name, value in inputs.items() if name not in tensors}


def from_format(model: Model, tensors: Tensors, header: dict[str, Any], stop: Callable[..., Any] | None) -> State:
    """The state, whose encoder has not run yet."""
    endings = tensors["eos_ids"].new_zeros(model.vocab_size + 1)
    endings[tensors["eos_ids"]], endings[-1] = int(Finish.EOS), int(Finish.FAILED)
    return State(
        **{field: tensors[name] for name, field in _STATE.items()},  # pyright: ignore[reportArgumentType]
        prompt=_prompt(tensors, header),
        endings=endings,
        pad=tensors["pad_id"],
        record=Record(record_kinds(model, header["record"]), tensors.get(_LOGPROBS[0]), tensors.get(_LOGPROBS[1])),
        extras=_group(tensors, "extras"),
        limits=limits_of(model),
        stop=stop,
    )


def _prompt(tensors: Tensors, header: dict[str, Any]) -> Prompt:
    fields: dict[str, Any] = {field: tensors[name] for name, field in _PROMPT.items()}
    fields |= {field: tensors.get(name) for name, field in _OPTIONAL.items()}
    fields |= {group: _group(tensors, group) for group in ("types", "new_types", "inputs")}
    if header["encoder_options"] is not None:
        inputs = _group(tensors, "encoder_inputs") | header["encoder_options"]
        fields["source"] = Source(inputs, tensors.get("encoder_output"), None)
    counts = _group(tensors, "media_counts")
    return Prompt(
        **fields,
        origin=torch.arange(len(fields["ids"]), device=fields["ids"].device),
        media={name: Media(values, counts.get(name)) for name, values in _group(tensors, "media").items()},
        options=tuple(header["options"].items()),
    )


def _group(tensors: Tensors, group: str) -> Tensors:
    prefix = f"{group}/"
    return {name.removeprefix(prefix): tensors[name] for name in sorted(tensors) if name.startswith(prefix)}
