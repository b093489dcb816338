"""Find each row's share of the media that a processor has laid out for a whole batch.

The evidence is each row's placeholders. Where that leaves any doubt, the rows stay `Together`, which is always right.
"""

import re
import uuid
from collections.abc import Iterator
from typing import TypeAlias

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import Tensors
from fdecode.core.model.model import Model, ModelInputs
from fdecode.core.model.signature import is_placeholder
from fdecode.core.state.media import Media, Together
from fdecode.core.state.prompt import Prompt

Counts: TypeAlias = dict[str, Int[Tensor, "batch"]]
"""For each input, how many entries of its first axis each row has."""

_BY_TOKEN = re.compile(r"(cross|image)_attention_mask|\w+_position_mask")
_MODALITIES = {"video": re.compile("video|second"), "audio": re.compile("audio|feature|input_values|padding|sample")}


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
    names = [name for name, each in inputs.items() if _BY_TOKEN.fullmatch(name) and each.shape[:2] == real.shape]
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
    if (counts := _counts(model, prompt, inputs, marked, by_row=any(masks))) is None:
        whole, name = {name: each.clone() for name, each in inputs.items()}, uuid.uuid4().hex
        prompts, places = prompt.select(has_media.nonzero()[:, 0]), (has_media.cumsum(0) - 1).tolist()
        rows = [Media(whole, own, Together(prompts, place, name)) for own, place in zip(masks, places, strict=True)]
    else:
        pieces = {name: inputs[name].split(count.tolist()) for name, count in counts.items()}
        rows = [
            Media({name: each[row].clone() for name, each in pieces.items() if len(each[row])}, own)
            for row, own in enumerate(masks)
        ]
    return tuple(row if has else Media() for row, has in zip(rows, has_media.tolist(), strict=True))


def _counts(
    model: Model, prompt: Prompt, inputs: Tensors, marked: Bool[Tensor, "batch width"], *, by_row: bool
) -> Counts | None:
    one_each = torch.ones_like(prompt.length)
    if len(one_each) == 1:
        return {name: one_each * len(each) for name, each in inputs.items()}
    if by_row or not model.signature.placeholder_ids:
        return _alike(inputs, one_each)
    groups: dict[str, Tensors] = {}
    for name, each in inputs.items():
        kind = next((kind for kind, words in _MODALITIES.items() if words.search(name)), "image")
        groups.setdefault(kind, {})[name] = each
    counts: Counts = {}
    for kind, group in groups.items():
        own = marked if len(groups) == 1 else marked & (prompt.ids == model.parts.placeholders.get(kind, -1))
        if not own.any() or (found := next(filter(None, _layouts(group, own)), None)) is None:
            return None
        counts |= found
    return counts


def _layouts(inputs: Tensors, marked: Bool[Tensor, "batch width"]) -> Iterator[Counts | None]:
    """The ways in which one modality may be laid out, from the most certain on. One that does not fit is None."""
    tokens = marked.sum(1)
    has = tokens > 0
    # By row, with an axis for the row's images, which is filled up with zeros.
    if any(each.ndim == 5 and len(each) == len(has) and not each[~has].any() for each in inputs.values()):
        yield _alike(inputs, torch.ones_like(tokens))
    # All in one row, or one entry for each row that has any.
    yield {name: has * len(each) for name, each in inputs.items()} if has.sum() == 1 else _alike(inputs, has.long())
    # In patches, with a table of the sizes that they come from.
    for table in inputs.values():
        if table.ndim == 2 and not table.is_floating_point() and (table > 0).all():
            yield _by_sizes(inputs, table.prod(1), marked)
    # In entries that nothing tells apart, so that each has equally many placeholders.
    if len(inputs) == 1 and not ((scaled := tokens * len(*inputs.values())) % tokens.sum()).any():
        yield _alike(inputs, scaled // tokens.sum())
    # One entry for each run of placeholders.
    yield _alike(inputs, _ends_of_runs(marked).sum(1))


def _ends_of_runs(marked: Bool[Tensor, "batch width"]) -> Bool[Tensor, "batch width"]:
    return marked & ~torch.constant_pad_nd(marked[:, 1:], (0, 1))


def _alike(inputs: Tensors, count: Int[Tensor, "batch"]) -> Counts | None:
    return dict.fromkeys(inputs, count) if all(len(each) == count.sum() for each in inputs.values()) else None


def _by_sizes(inputs: Tensors, sizes: Int[Tensor, "items"], marked: Bool[Tensor, "batch width"]) -> Counts | None:
    """Share out the placeholders in proportion to the sizes. It fits if every item, and every row, then ends a run.

    Sizes 4, 8, 4 fit rows with runs of 1, 2 and of 1. Those have 2 and 1 items, or 12 and 4 patches.
    """
    tokens, zero = marked.sum(1), sizes.new_zeros(1)
    ends = torch.cat([zero, sizes.cumsum(0)])
    # All three count the batch's placeholders so far, times the sum of the sizes, which keeps them whole numbers.
    item_ends, row_ends = ends * tokens.sum(), tokens.cumsum(0) * ends[-1]
    run_ends = marked.flatten().cumsum(0)[_ends_of_runs(marked).flatten()] * ends[-1]
    if not (torch.isin(item_ends[1:], run_ends).all() and torch.isin(row_ends, item_ends).all()):
        return None
    last = torch.searchsorted(item_ends, row_ends)
    by_length = {int(ends[-1]): ends[last].diff(prepend=zero), len(sizes): last.diff(prepend=zero)}
    fits = all(len(each) in by_length for each in inputs.values())
    return {name: by_length[len(each)] for name, each in inputs.items()} if fits else None
