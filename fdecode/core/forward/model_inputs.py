"""The inputs that any model takes for each token, by its `Signature`, and its logits as a state holds them."""

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.shapes import resize_token_type_ids, take_columns
from fdecode.core.base.torch_internals import PyTree
from fdecode.core.base.tracing import is_readable
from fdecode.core.model.model import Model, ModelInputs
from fdecode.core.state.embeds import embeds_at
from fdecode.core.state.routing import routing_at
from fdecode.core.state.state import State


def token_inputs(
    model: Model,
    state: State,
    index: Int[Tensor, "batch query"],
    pending: Int[Tensor, "batch query"] | None = None,
    is_prefill: bool = False,
) -> dict[str, Shaped[Tensor, "batch query ..."]]:
    """The inputs that have an entry for each row's tokens at `index`. `pending` are their ids, in a decode step."""
    prompt, signature = state.prompt, model.signature
    ids = _input_ids(model, state, index) if pending is None else pending
    embeds = _inputs_embeds(model, state, index, ids) if pending is None or state.record.embeds is not None else None
    inputs = {"input_ids": ids} if embeds is None else {"inputs_embeds": embeds}
    for name, types in prompt.types.items():
        # Types that shape attention describe the prompt alone: later tokens are causal.
        if name in signature and (is_prefill or not signature.types_shape_attention):
            types = resize_token_type_ids(types, prompt.ids.shape[1] + state.new_ids.shape[1])
            inputs[name] = take_columns(types, prompt.columns_of(index))
    if "position_ids" in signature.inputs:
        inputs["position_ids"] = _position_ids(model, state, index, may_be_padding=pending is None)
    if state.record.replays and state.record.routing is not None:
        inputs["routing"] = routing_at(state.record.routing, index.where(index < state.length[:, None], -1))
    return inputs


def sequence_arguments(inputs: ModelInputs) -> tuple[PyTree, PyTree]:
    """Take the ids and positions out of the inputs. Positions with several axes have those first."""
    positions = inputs.pop("position_ids", None)
    if positions is not None and positions.ndim > 2:
        positions = positions.movedim(2, 0)
    return inputs.pop("input_ids", None), positions


def as_logits(model: Model, scores: Shaped[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """On the model's device, and at least float32."""
    if scores.dtype is torch.float32 and scores.device == model.device:
        return scores
    return scores.to(model.device, torch.promote_types(scores.dtype, torch.float32))


def _input_ids(model: Model, state: State, index: Int[Tensor, "batch query"]) -> Int[Tensor, "batch query"]:
    real = (index >= 0) & (index < state.length[:, None])
    # Padding repeats a token of its row. An id that was never trained may overflow, and no mask hides a NaN.
    ids, text = state.ids, state.mask
    placeholders = model.signature.placeholder_ids
    for placeholder in placeholders:
        text = text & (ids != placeholder)
    lowest = min(token for token in range(len(placeholders) + 1) if token not in placeholders)
    filler = ids.gather(1, text.long().argmax(1, keepdim=True)).where(text.any(1, keepdim=True), lowest)
    return take_columns(ids, state.prompt.columns_of(index)).where(real, filler)


def _inputs_embeds(
    model: Model, state: State, index: Int[Tensor, "batch query"], ids: Int[Tensor, "batch query"]
) -> Float[Tensor, "batch query hidden"] | None:
    """The input embeddings, if the query has any token that was given as an embedding."""
    if (found := embeds_at(state, index)) is None or (is_readable(found[1]) and not found[1].any()):
        return None
    if "inputs_embeds" not in model.signature:
        raise DecodeError("This `state` holds embeddings, but the model takes no `inputs_embeds`.")
    embeds, is_embedded = found[0], found[1] | (index < 0)
    if model.parts.embed is None:
        if is_readable(is_embedded) and not (is_embedded | (index >= state.length[:, None])).all():
            raise DecodeError(
                "This model cannot run `inputs_embeds` and tokens in one call. Give `fd.Model` its `embed`, or call "
                "`fd.forward` in between."
            )
        return embeds
    own = model.parts.embed(ids.where(~is_embedded, 0))
    if own.shape[2] != embeds.shape[2]:
        raise DecodeError(f"`embeds` has vectors of size {embeds.shape[2]}, but the model's have {own.shape[2]}.")
    return embeds.to(own).where(is_embedded[..., None].to(own.device), own)


def _position_ids(
    model: Model, state: State, index: Int[Tensor, "batch query"], *, may_be_padding: bool
) -> Int[Tensor, "batch query *axes"]:
    if model.parts.rescaling is not None:  # padding must not make the call look longer than its rows
        index = index.minimum(state.length[:, None] - 1)
    if may_be_padding or model.max_positions is not None:  # keep padding inside the position table
        index = index.clamp(0, None if model.max_positions is None else model.max_positions - 1)
    if state.prompt.positions is not None:
        located = state.prompt.positions_of(index)
        return located[..., 0] if located.shape[2] == 1 else located
    return index + model.signature.position_offset if model.signature.position_offset else index
