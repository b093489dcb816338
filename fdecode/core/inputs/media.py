"""Give each row of a first prompt its media. If there is doubt whose they are, the rows stay `Together`."""

import uuid

import torch
from jaxtyping import Bool, Shaped
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import Tensors
from fdecode.core.model.model import Model, ModelInputs
from fdecode.core.model.signature import is_placeholder
from fdecode.core.ops.shares import shares_of_rows
from fdecode.core.state.media import BY_TOKEN, Media, Together, media_kinds
from fdecode.core.state.prompt import Prompt


def check_one_item_each(model: Model, inputs: ModelInputs) -> None:
    """An encoder's inputs follow their rows by their first axis, so media among its tokens must be one to a row."""
    media = [each for name, each in inputs.items() if name.startswith("pixel_values")]
    if not media or "input_ids" not in inputs:
        return
    has = is_placeholder(model.signature, inputs["input_ids"]).any(1)
    if has.any() and (not has.all() or any(len(each) != len(has) for each in media)):
        raise DecodeError(
            "An encoder-decoder takes exactly one image in every row. For any other number, run the model's encoder "
            "yourself, and give its result as `encoder_outputs`."
        )


def row_masks(inputs: Tensors, real: Bool[Tensor, "batch width"]) -> list[Tensors]:
    """Take out of the inputs the masks that have an entry for each token, such as the images that it may attend to."""
    names = [name for name, each in inputs.items() if BY_TOKEN.fullmatch(name) and each.shape[:2] == real.shape]
    masks = {name: inputs.pop(name) for name in names}
    return [{name: _with_later(mask[row][own]) for name, mask in masks.items()} for row, own in enumerate(real)]


def _with_later(mask: Shaped[Tensor, "tokens *rest"]) -> Shaped[Tensor, "tokens+1 *rest"]:
    """Later tokens see the images that the last one sees, but are no part of an image."""
    return torch.cat([mask, mask[-1:] * (mask.ndim > 1)])


def assign_to_rows(model: Model, prompt: Prompt, inputs: Tensors, masks: list[Tensors]) -> tuple[Media, ...]:
    """The rows' own copies. `prompt` has no media yet."""
    if not inputs and not any(masks):
        return ()
    marked = is_placeholder(model.signature, prompt.ids) & prompt.mask
    if prompt.block_length is not None:
        marked &= prompt.mask.cumsum(1) <= prompt.block_length[:, None]
    has_media = marked.any(1) if marked.any() and not any(masks) else torch.ones_like(marked[:, 0])
    if (shares := shares_of_rows(media_kinds(model), prompt.ids, inputs, marked, by_row=any(masks))) is None:
        whole, name = {name: each.clone() for name, each in inputs.items()}, uuid.uuid4().hex
        prompts, places = prompt.select(has_media.nonzero()[:, 0]), (has_media.cumsum(0) - 1).tolist()
        rows = [Media(whole, own, Together(prompts, place, name)) for own, place in zip(masks, places, strict=True)]
    else:
        rows = list(map(Media, shares, masks))
    return tuple(row if has else Media() for row, has in zip(rows, has_media.tolist(), strict=True))
