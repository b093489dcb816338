"""Build a `Prompt` from a checked sequence and the model's other inputs."""

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.convert import as_tensor, as_token_rows, check_vocabulary
from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import Tensors, evolve, tensors_in
from fdecode.core.base.shapes import align_left, align_right, first_columns, last_columns
from fdecode.core.base.torch_internals import tree_map_only
from fdecode.core.inputs.media import assign_to_rows, row_masks
from fdecode.core.inputs.sequences import TokenSequence, fitted_embeds
from fdecode.core.model.model import Model, ModelInputs
from fdecode.core.model.signature import is_placeholder
from fdecode.core.state.prompt import Prompt, leading_index
from fdecode.core.state.state import limits_of


def build_prompt(
    model: Model, sequence: TokenSequence, pad: Int[Tensor, ""], inputs: ModelInputs, prefix: str
) -> Prompt:
    inputs = dict(inputs)
    length, ids = sequence.mask.sum(1), align_right(sequence.ids, sequence.mask)
    ids = ids.where(last_columns(length, ids.shape[1]), pad)
    prompt = Prompt(ids, length, origin=torch.arange(len(ids), device=ids.device))
    if sequence.embeds is None:
        real = sequence.ids[sequence.mask & ~is_placeholder(model.signature, sequence.ids)]
        check_vocabulary(real, f"{prefix}input_ids", limits_of(model).prompt_vocab_size)
    else:
        embed = model.parts.embed
        embeds = fitted_embeds(sequence, None if embed is None else embed(ids[:1, :1] * 0), f"{prefix}inputs_embeds")
        prompt = evolve(prompt, embeds=embeds, embeds_index=leading_index(embeds, length), embeds_length=length)
    for name in [name for name in inputs if name.endswith("token_type_ids")]:
        types = _per_column(inputs.pop(name), name, sequence)
        prompt = _with_types(model, prompt, name, align_right(types, sequence.mask))
    if model.signature.types_shape_attention and model.signature.new_token_type and not prompt.types:
        # Such a model attends both ways within a prompt. Without types, it would do so only if no row is padded.
        prompt = _with_types(model, prompt, "token_type_ids", torch.zeros_like(ids))
    positions, media = inputs.pop("position_ids", None), _taken_media(model, inputs)
    masks, prompt = row_masks(media, sequence.mask), _with_other_inputs(model, prompt, inputs)
    if positions is not None:
        positions = align_left(_per_column(positions, f"{prefix}position_ids", sequence), sequence.mask)[..., None]
    elif model.parts.locate is not None and media:
        types = {name: each[:, :-1] for name, each in prompt.types.items()}
        positions = align_left(model.parts.locate(ids, prompt.mask, **types, **media), prompt.mask)
    block_length = _block_length(model, prompt, has_media=bool(media))
    prompt = evolve(prompt, positions=_with_later_positions(positions, length), block_length=block_length)
    return evolve(prompt, media=assign_to_rows(model, prompt, media, masks))


def _taken_media(model: Model, inputs: ModelInputs) -> Tensors:
    names = [
        name
        for name, each in inputs.items()
        if name in model.signature.media and not isinstance(each, int | float | str)
    ]
    return {name: torch.atleast_1d(as_tensor(inputs.pop(name), name, model.device)) for name in names}


def _per_column(value: object, name: str, sequence: TokenSequence) -> Int[Tensor, "batch width"]:
    values, _ = as_token_rows(value, name, sequence.ids.device)
    if values.shape != sequence.ids.shape:
        raise DecodeError(f"`{name}` has shape {list(values.shape)}, but the ids have {list(sequence.ids.shape)}.")
    if (values[sequence.mask] < 0).any():
        raise DecodeError(f"`{name}` cannot be negative.")
    return values.where(sequence.mask, 0)


def _with_types(model: Model, prompt: Prompt, name: str, types: Int[Tensor, "batch width"]) -> Prompt:
    # The other kinds of type mark media tokens, and new tokens are text.
    fixed = model.signature.new_token_type if name == "token_type_ids" else 0
    new = types[:, -1] if fixed is None else torch.full_like(prompt.length, fixed)
    return evolve(prompt, types=prompt.types | {name: torch.cat([types, new[:, None]], dim=1)})


def _with_other_inputs(model: Model, prompt: Prompt, inputs: ModelInputs) -> Prompt:
    per_row, options = {}, {}
    for name, value in inputs.items():
        if hasattr(value, "__array__") and not isinstance(value, Tensor):
            per_row[name] = as_tensor(value, name, model.device)
        elif tensors_in(value):
            per_row[name] = tree_map_only(Tensor, lambda leaf: leaf.to(model.device, copy=True), value)
        else:
            options[name] = value
    for name, value in per_row.items():
        if any(leaf.shape[:1] != prompt.length.shape for leaf in tensors_in(value)):
            raise DecodeError(f"`{name}` must have one entry for each of the prompt's {len(prompt.ids)} rows.")
    return evolve(prompt, inputs=per_row, options=tuple(options.items()))


def _with_later_positions(
    positions: Int[Tensor, "batch width axes"] | None, length: Int[Tensor, "batch"]
) -> Int[Tensor, "batch width+1 axes"] | None:
    """The position table, filled in past each row's last token by counting on from its highest position."""
    if positions is None:
        return None
    positions = torch.nn.functional.pad(positions, (0, 0, 0, 1))
    real = first_columns(length, positions.shape[1])[..., None]
    after = positions.where(real, 0).amax(dim=(1, 2)) + 1 - length
    return positions.where(real, (after[:, None] + torch.arange(positions.shape[1], device=length.device))[..., None])


def _block_length(model: Model, prompt: Prompt, *, has_media: bool) -> Int[Tensor, "batch"] | None:
    """How many of each row's first tokens can only run together, in a prefill."""
    bound = torch.zeros_like(prompt.mask)
    if has_media:
        placeholders = is_placeholder(model.signature, prompt.ids) & prompt.mask
        bound = placeholders if placeholders.any() and prompt.embeds is None else prompt.mask
    if model.signature.types_shape_attention:
        for types in prompt.types.values():
            bound = bound | ((types[:, :-1] != types[:, -1:]) & prompt.mask)
    return (prompt.mask.cumsum(1) * bound).amax(1) if bound.any() else None
