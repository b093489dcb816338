"""Give rows media after their first prompt, and take those back with their tokens."""

from collections.abc import Mapping

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import require_values
from fdecode.core.base.transfers import fetch, mirrored
from fdecode.core.ops.given_media import Given
from fdecode.core.state.media import Later, Media, has_later, same_media
from fdecode.core.state.prompt import Prompt
from fdecode.core.state.state import State


def with_later(state: State, prompt: Prompt, rows: list[Given], starts: list[int]) -> Prompt:
    """The prompt with each row's media, for tokens that begin at its index in `starts`."""
    added = [_later(state, row, start) for row, start in zip(rows, starts, strict=True)]
    if not any(added):
        return prompt
    before = prompt.media or (Media(),) * len(rows)
    # Rows that are given equal media hold one copy, unless each needs its own gradient.
    needs_gradients = any(each.requires_grad for row in rows for each in row.inputs.values())
    firsts = same_media([Media(later.inputs if later and not needs_gradients else {}) for later in added])
    added = [own and evolve(own, inputs=(added[first] or own).inputs) for own, first in zip(added, firsts, strict=True)]
    media = tuple(evolve(old, later=(*old.later, own)) if own else old for old, own in zip(before, added, strict=True))
    device = prompt.length.device
    blocks = (
        mirrored(torch.zeros(len(rows), dtype=torch.long), device)
        if prompt.block_length is None
        else prompt.block_length
    )
    return evolve(prompt, media=media, block_length=blocks, origin=mirrored(torch.arange(len(rows)), device))


def _later(state: State, row: Given, start: int) -> Later | None:
    has_inputs = any(each.any() for name, each in row.inputs.items() if each.is_floating_point())
    if not row.is_placeholder.any():
        if has_inputs:  # a processor fills up a row that has no image with zeros
            raise DecodeError("A row is given media, but its `tokens` have no placeholder for them.")
        return None
    if not row.inputs:
        raise DecodeError("A row's `tokens` have placeholders, but it is given no media for them.")
    if not state.limits.media.fill_placeholders:
        raise DecodeError("This model takes media only with its first prompt. Start again with `fd.init`.")
    for name in state.prompt.types.keys() - row.types.keys():
        raise DecodeError(f"This model's media are marked by `{name}`. Give all that the processor returns.")
    marked = row.is_placeholder.nonzero()[:, 0].tolist()
    first, last = marked[0], marked[-1] + 1
    return Later(
        row.inputs, {name: own[first:last].clone() for name, own in row.types.items()}, start + first, start + last
    )


def check_no_media_are_cut(prompt: Prompt, length: Int[Tensor, "batch"]) -> None:
    for row, kept in enumerate(fetch(length).tolist() if has_later(prompt.media) else ()):
        if any(each.start < kept < each.end for each in prompt.media[row].later):
            raise DecodeError(f"That would keep only some of the tokens of an image or other media in row {row}.")


def first_media(prompt: Prompt, length: Int[Tensor, "batch"]) -> Prompt:
    """The prompt without the later media that do not lie within each row's first `length` tokens."""
    if not has_later(prompt.media):
        return prompt
    require_values(length, "Cutting rows that have media from a later turn", "Do it before the transform.")
    media, cuts = list(prompt.media), {}
    for row, (own, kept) in enumerate(zip(prompt.media, fetch(length).tolist(), strict=True)):
        if dropped := [each for each in own.later if each.end > kept]:
            media[row], cuts[row] = evolve(own, later=own.later[: -len(dropped)]), dropped[0].start
    if not cuts:
        return prompt
    origin = mirrored(torch.arange(len(media)), prompt.origin.device)
    return evolve(with_text_positions(prompt, cuts), media=unless_empty(media), origin=origin)


def with_text_positions(prompt: Prompt, starts: Mapping[int, int]) -> Prompt:
    """From each of these rows' start on, positions count on by one."""
    if prompt.positions is None or not starts:
        return prompt
    table = fetch(prompt.positions).clone()
    for row, start in starts.items():
        if start < table.shape[1]:
            table[row, start:] = table[row, start].min() + torch.arange(table.shape[1] - start)[:, None]
    return evolve(prompt, positions=mirrored(table, prompt.positions.device))


def unless_empty(media: list[Media]) -> tuple[Media, ...]:
    return tuple(media) if any(each.tensors() for each in media) else ()
