"""Build any model's inputs for one call, from its `Signature`."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.errors import DecodeError
from fdecode.core.frame import Frame
from fdecode.core.model import Model
from fdecode.core.record import output_flags
from fdecode.core.shapes import take_columns
from fdecode.core.state import State, column_types


def build_inputs(model: Model, state: State, frame: Frame) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The four positional arguments of `model.fn`, and its other inputs."""
    prompt, signature, cold = state.prompt, model.signature, frame.memory is None
    inputs = {**dict(prompt.options), **prompt.inputs, **output_flags(state.record.kinds)}
    ids = _fed_ids(model, state, frame) if frame.ids is None else frame.ids
    if prompt.embeds is not None and (embeds := _fed_embeds(model, state, frame, ids)) is not None:
        ids, inputs["inputs_embeds"] = None, embeds
    for name in prompt.types:
        # Types that shape attention describe the prompt alone: later tokens are causal.
        if name in signature and (cold or not signature.types_shape_attention):
            inputs[name] = take_columns(column_types(state, name), _state_columns(state, frame))
    if cold:
        inputs |= {name: media.values for name, media in prompt.media.items() if media.values.shape[0]}
    if prompt.source is not None:
        inputs["encoder_outputs"] = prompt.source.outputs
        inputs["encoder_attention_mask"] = prompt.source.inputs.get("attention_mask")
    positions = _fed_positions(model, state, frame) if "position_ids" in signature else None
    mask = frame.mask if "attention_mask" in signature else None
    return (ids, positions, mask, None if frame.memory is None else frame.memory.open()), inputs


def _state_columns(state: State, frame: Frame) -> Int[Tensor, "batch fed"]:
    """Where each fed column is in `state.ids`."""
    return frame.index + (state.prompt.ids.shape[1] - state.prompt.length)[:, None]


def _fed_ids(model: Model, state: State, frame: Frame) -> Int[Tensor, "batch fed"]:
    real = (frame.index >= 0) & (frame.index < state.length[:, None])
    # Not the pad id: that may be outside the vocabulary.
    placeholders = model.signature.placeholder_ids
    filler = min(token for token in range(len(placeholders) + 1) if token not in placeholders)
    return take_columns(state.ids, _state_columns(state, frame)).where(real, filler)


def _fed_embeds(
    model: Model, state: State, frame: Frame, ids: Int[Tensor, "batch fed"]
) -> Float[Tensor, "batch fed hidden"] | None:
    """The input embeddings, if any embedded column runs."""
    embeds, embedded = state.prompt.embeds, state.prompt.embedded
    if embeds is None or embedded is None or frame.ids is not None:
        return None
    given = frame.index < embedded[:, None]
    if frame.memory is not None and not given.any():
        return None
    fed = take_columns(embeds, frame.index)
    if model.anatomy.embed is not None:
        return fed.where(given[..., None], model.anatomy.embed(ids.where(~given, 0)))
    if not (given | (frame.index >= state.length[:, None])).all():
        raise DecodeError("This model cannot run `inputs_embeds` and tokens in one call. Call `fd.forward` first.")
    return fed


def _fed_positions(model: Model, state: State, frame: Frame) -> Int[Tensor, "*axes batch fed"]:
    positions, table = frame.index, state.prompt.positions
    if frame.ids is None or model.max_positions is not None:  # keep padding and junk inside the position table
        positions = positions.clamp(0, None if model.max_positions is None else model.max_positions - 1)
    if table is not None:
        beyond = (positions - (table.shape[1] - 1)).clamp(min=0)
        located = take_columns(table, positions) + beyond[..., None]
        return located[..., 0] if table.shape[2] == 1 else torch.movedim(located, 2, 0)
    return positions + model.signature.position_offset if model.signature.position_offset else positions
