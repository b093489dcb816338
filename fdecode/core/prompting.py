"""Build a `Prompt` from a checked sequence and the model's other inputs."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.utils import _pytree

from fdecode.core.convert import TensorLike, as_tensor, as_token_rows, check_vocabulary
from fdecode.core.errors import DecodeError
from fdecode.core.given import Given, fitted_embeds
from fdecode.core.media import assign_to_rows
from fdecode.core.model import Model
from fdecode.core.prompt import Prompt
from fdecode.core.shapes import align_left, align_right, first_columns, last_columns
from fdecode.core.state import limits_of
from fdecode.core.tree import evolve, tensors_in


def build_prompt(model: Model, given: Given, pad: Int[Tensor, ""], inputs: dict[str, Any], prefix: str) -> Prompt:
    inputs = dict(inputs)
    length, ids = given.mask.sum(1), align_right(given.ids, given.mask)
    ids = ids.where(last_columns(length, ids.shape[1]), pad)
    prompt = Prompt(ids, length, origin=torch.arange(len(ids), device=ids.device))
    if given.embeds is None:
        real = given.ids[given.mask & ~_is_placeholder(model, given.ids)]
        check_vocabulary(real, f"{prefix}input_ids", limits_of(model).prompt_vocab_size)
    else:
        embed = model.anatomy.embed
        embeds = fitted_embeds(given, None if embed is None else embed(ids[:1, :1] * 0), f"{prefix}inputs_embeds")
        prompt = evolve(prompt, embeds=embeds, embedded=length)
    for name in [name for name in inputs if name.endswith("token_type_ids")]:
        prompt = _with_types(model, prompt, name, align_right(_per_column(inputs.pop(name), name, given), given.mask))
    positions = inputs.pop("position_ids", None)
    prompt = _with_other_inputs(model, prompt, inputs)
    if positions is not None:
        positions = align_left(_per_column(positions, f"{prefix}position_ids", given), given.mask)[..., None]
    elif model.anatomy.locate is not None and prompt.media:
        media = {name: each.values for name, each in prompt.media.items()}
        positions = align_left(model.anatomy.locate(ids, prompt.mask, **prompt.types, **media), prompt.mask)
    return evolve(prompt, positions=_continued(positions, length), block=_block(model, prompt))


def _is_placeholder(model: Model, ids: Int[Tensor, "batch width"]) -> Bool[Tensor, "batch width"]:
    return torch.isin(ids, ids.new_tensor(model.signature.placeholder_ids))


def _per_column(value: TensorLike, name: str, given: Given) -> Int[Tensor, "batch width"]:
    values, _ = as_token_rows(value, name, given.ids.device)
    if values.shape != given.ids.shape:
        raise DecodeError(f"`{name}` has shape {list(values.shape)}, but must be {list(given.ids.shape)} like the ids.")
    if (values[given.mask] < 0).any():
        raise DecodeError(f"`{name}` cannot be negative.")
    return values.where(given.mask, 0)


def _with_types(model: Model, prompt: Prompt, name: str, types: Int[Tensor, "batch width"]) -> Prompt:
    # The other kinds of type mark the columns of media, and new tokens are text.
    fixed = model.signature.new_token_type if name == "token_type_ids" else 0
    new = types[:, -1] if fixed is None else torch.full_like(prompt.length, fixed)
    return evolve(prompt, types=prompt.types | {name: types}, new_types=prompt.new_types | {name: new})


def _with_other_inputs(model: Model, prompt: Prompt, inputs: dict[str, Any]) -> Prompt:
    media, per_row, options = {}, {}, {}
    placeholders = _is_placeholder(model, prompt.ids) & prompt.mask
    for name, value in inputs.items():
        if name in model.signature.media and not isinstance(value, int | float | str):
            media[name] = assign_to_rows(as_tensor(value, name, model.device).clone(), placeholders)
        elif hasattr(value, "__array__") and not isinstance(value, Tensor):
            per_row[name] = as_tensor(value, name, model.device)
        elif tensors_in(value):
            per_row[name] = _pytree.tree_map_only(Tensor, lambda leaf: leaf.to(model.device, copy=True), value)
        else:
            options[name] = value
    for name, value in per_row.items():
        if any(leaf.shape[:1] != prompt.length.shape for leaf in tensors_in(value)):
            raise DecodeError(f"`{name}` must have one entry for each of the prompt's {len(prompt.ids)} rows.")
    return evolve(prompt, media=media, inputs=per_row, options=tuple(options.items()))


def _continued(
    positions: Int[Tensor, "batch width axes"] | None, length: Int[Tensor, "batch"]
) -> Int[Tensor, "batch width+1 axes"] | None:
    """After a row's last token, positions count on from its highest."""
    if positions is None:
        return None
    positions = torch.nn.functional.pad(positions, (0, 0, 0, 1))
    real = first_columns(length, positions.shape[1])[..., None]
    after = positions.where(real, 0).amax(dim=(1, 2)) + 1 - length
    return positions.where(real, (after[:, None] + torch.arange(positions.shape[1], device=length.device))[..., None])


def _block(model: Model, prompt: Prompt) -> Int[Tensor, "batch"] | None:
    """How many of each row's first tokens can only run together, in a call that starts from nothing."""
    bound = torch.zeros_like(prompt.mask)
    if prompt.media:
        placeholders = _is_placeholder(model, prompt.ids) & prompt.mask
        bound = placeholders if placeholders.any() and prompt.embeds is None else prompt.mask
    if model.signature.types_shape_attention:
        for name, types in prompt.types.items():
            bound = bound | ((types != prompt.new_types[name][:, None]) & prompt.mask)
    return (prompt.mask.cumsum(1) * bound).amax(1) if bound.any() else None
