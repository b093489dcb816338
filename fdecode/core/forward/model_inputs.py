"""Build any model's inputs for one call, from its `Signature`."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.shapes import resize_mask, resize_token_type_ids, take_columns
from fdecode.core.base.torch_internals import PyTree
from fdecode.core.forward.plan import CallPlan
from fdecode.core.model.model import Model, ModelInputs
from fdecode.core.state.record import output_flags
from fdecode.core.state.state import State


def build_inputs(
    model: Model, state: State, plan: CallPlan
) -> tuple[tuple[PyTree, ...], ModelInputs, Bool[Tensor, "batch width"]]:
    """The four positional arguments of `model.fn`, its other inputs, and the mask, even if the model takes none."""
    prompt, signature, is_prefill = state.prompt, model.signature, plan.kv is None
    mask = resize_mask(plan.mask, plan.width)
    inputs = dict(prompt.options, **prompt.inputs)
    if state.record.kinds:
        inputs |= output_flags(state.record.kinds)
    ids = _input_ids(model, state, plan) if plan.ids is None else plan.ids
    if prompt.embeds is not None and (embeds := _inputs_embeds(model, state, plan, ids)) is not None:
        ids, inputs["inputs_embeds"] = None, embeds
    for name, types in prompt.types.items():
        # Types that shape attention describe the prompt alone: later tokens are causal.
        if name in signature and (is_prefill or not signature.types_shape_attention):
            types = resize_token_type_ids(types, prompt.ids.shape[1] + state.new_ids.shape[1])
            inputs[name] = take_columns(types, _state_columns(state, plan))
    if is_prefill:
        inputs |= {name: media.values for name, media in prompt.media.items() if media.values.shape[0]}
    if prompt.encoder is not None:
        inputs["encoder_outputs"] = prompt.encoder.outputs
        inputs["encoder_attention_mask"] = prompt.encoder.inputs.get("attention_mask")
    positions = _position_ids(model, state, plan) if "position_ids" in signature.inputs else None
    cache = None if plan.kv is None else plan.kv.open()
    return (ids, positions, mask if "attention_mask" in signature.inputs else None, cache), inputs, mask


def _state_columns(state: State, plan: CallPlan) -> Int[Tensor, "batch query"]:
    """The column of `state.ids` that holds each query token."""
    return plan.index + (state.prompt.ids.shape[1] - state.prompt.length)[:, None]


def _input_ids(model: Model, state: State, plan: CallPlan) -> Int[Tensor, "batch query"]:
    real = (plan.index >= 0) & (plan.index < state.length[:, None])
    # Padding gets the lowest id that is no placeholder, since the pad id may be outside the vocabulary.
    placeholders = model.signature.placeholder_ids
    filler = min(token for token in range(len(placeholders) + 1) if token not in placeholders)
    return take_columns(state.ids, _state_columns(state, plan)).where(real, filler)


def _inputs_embeds(
    model: Model, state: State, plan: CallPlan, ids: Int[Tensor, "batch query"]
) -> Float[Tensor, "batch query hidden"] | None:
    """The input embeddings, if the query has any token that was given as an embedding."""
    embeds, embeds_length = state.prompt.embeds, state.prompt.embeds_length
    if embeds is None or embeds_length is None or plan.ids is not None:
        return None
    is_embedded = plan.index < embeds_length[:, None]
    if plan.kv is not None and not is_embedded.any():
        return None
    gathered = take_columns(embeds, plan.index)
    if model.parts.embed is not None:
        return gathered.where(is_embedded[..., None], model.parts.embed(ids.where(~is_embedded, 0)))
    if not (is_embedded | (plan.index >= state.length[:, None])).all():
        raise DecodeError("This model cannot run `inputs_embeds` and tokens in one call. Call `fd.forward` first.")
    return gathered


def _position_ids(model: Model, state: State, plan: CallPlan) -> Int[Tensor, "*axes batch query"]:
    positions, table = plan.index, state.prompt.positions
    if plan.ids is None or model.max_positions is not None:  # keep padding inside the position table
        positions = positions.clamp(0, None if model.max_positions is None else model.max_positions - 1)
    if table is not None:
        beyond = (positions - (table.shape[1] - 1)).clamp(min=0)
        located = take_columns(table, positions) + beyond[..., None]
        return located[..., 0] if table.shape[2] == 1 else torch.movedim(located, 2, 0)
    return positions + model.signature.position_offset if model.signature.position_offset else positions
