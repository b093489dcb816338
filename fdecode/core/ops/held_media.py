"""Find which of a whole conversation's media a state holds already, so that those keep their cache."""

import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import Tensors, evolve
from fdecode.core.ops.given_media import Given
from fdecode.core.ops.later_media import unless_empty, with_text_positions
from fdecode.core.state.media import Media
from fdecode.core.state.prompt import Prompt
from fdecode.core.state.state import State


def without_held(state: State, rows: list[Given], matching: list[int]) -> tuple[Prompt, list[Given], list[int]]:
    """For whole conversations, of whose tokens the first `matching` are the state's own.

    Returns the prompt without any first media that differ, what is new of each row, and where that begins.
    """
    prompt = state.prompt
    media, starts, news = list(prompt.media or (Media(),) * len(rows)), [], []
    blocks = [0] * len(rows) if prompt.block_length is None else prompt.block_length.tolist()
    for at, (row, held, start) in enumerate(zip(rows, media, matching, strict=True)):
        if not row.inputs and (row.is_placeholder.any() or not state.limits.media.fill_placeholders):
            _check_only_text_changes(row, held, start)
            row = row._replace(is_placeholder=torch.zeros_like(row.is_placeholder))
        else:
            start, inputs = _after_held(row.inputs, held, blocks[at], start)
            row = row._replace(inputs=inputs)
            if held.inputs and start < blocks[at]:
                media[at], blocks[at] = Media(), 0
        news.append(row.after(start))
        starts.append(start)
    if prompt.block_length is not None:
        prompt = evolve(prompt, block_length=prompt.block_length.new_tensor(blocks))
        prompt = with_text_positions(prompt, {at: 0 for at, own in enumerate(prompt.media) if media[at] is not own})
    return evolve(prompt, media=unless_empty(media)), news, starts


def _check_only_text_changes(row: Given, held: Media, matching: int) -> None:
    if any(later.end > matching for later in held.later) and row.is_placeholder[matching:].any():
        raise DecodeError(
            "With `whole=True`, `tokens` changes what precedes an image. Give the conversation's media too."
        )


def _after_held(inputs: Tensors, held: Media, block: int, matching: int) -> tuple[int, Tensors]:
    """How many tokens match if their media must match too, and the inputs that come after those."""
    inputs = {name: each for name, each in inputs.items() if name not in held.masks}
    items = [(0, block, held.inputs)] if held.inputs else []
    for start, end, own in items + [(each.start, each.end, each.inputs) for each in held.later]:
        if end > matching or (rest := _without_first(inputs, own)) is None:
            return min(matching, start), inputs
        inputs = rest
    return matching, inputs


def _without_first(inputs: Tensors, first: Tensors) -> Tensors | None:
    """The inputs without these at their start, or None if they begin otherwise."""
    rest = dict(inputs)
    for name, own in first.items():
        if name not in rest or (after := _after(rest.pop(name), own)) is None:
            return None
        rest |= {name: after} if after.numel() else {}
    return rest


def _after(whole: Shaped[Tensor, "..."], first: Shaped[Tensor, "..."]) -> Shaped[Tensor, "..."] | None:
    """Items follow each other along the first axis, or along the second if the first is that of rows."""
    for axis in range(min(whole.ndim, first.ndim, 2)):
        count = min(first.shape[axis], whole.shape[axis])
        if torch.equal(whole.narrow(axis, 0, count), first):
            return whole.narrow(axis, count, whole.shape[axis] - count).clone()
    return None
