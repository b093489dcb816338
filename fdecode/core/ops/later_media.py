"""Give rows media after their first prompt, and take those back with their tokens."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from fdecode.core.base.convert import as_integers, as_tensor
from fdecode.core.base.errors import DecodeError, check_names
from fdecode.core.base.pytrees import Tensors, evolve
from fdecode.core.base.tracing import require_values
from fdecode.core.base.transfers import CPU, fetch, mirrored
from fdecode.core.ops.shares import shares_of_rows
from fdecode.core.state.media import Later, Media, has_later, same_media
from fdecode.core.state.prompt import Prompt
from fdecode.core.state.state import State


class Given(NamedTuple):
    """What a processor has made of one row's text."""

    is_placeholder: Bool[Tensor, "tokens"]
    inputs: Tensors
    types: dict[str, Int[Tensor, "_"]]

    def after(self, count: int) -> "Given":
        return Given(self.is_placeholder[count:], self.inputs, {name: own[count:] for name, own in self.types.items()})


def given_by_row(
    state: State,
    tokens: Int[Tensor, "batch n"],
    mask: Bool[Tensor, "batch n"],
    media: Mapping[str, object],
    device: torch.device,
) -> list[Given]:
    """Each of the `media` is for the batch, as a processor gives it, or a list with each row's tensor or None."""
    require_values(tokens, "Media in a later turn", "Add them before the transform.")
    kinds, tokens, mask = state.limits.media, fetch(tokens), fetch(mask)
    check_names(media, kinds.names, "an option, or an input for media that this model takes")
    marked = torch.isin(tokens, tokens.new_tensor(kinds.placeholder_ids)) & mask
    rows, batched = [Given(own[real], {}, {}) for own, real in zip(marked, mask, strict=True)], {}
    for name, value in media.items():
        is_by_row = isinstance(value, list | tuple) and all(isinstance(each, Tensor | None) for each in value)
        if is_by_row and len(value) != len(rows):  # pyright: ignore[reportArgumentType]
            raise DecodeError(f"`{name}` must have an entry for each of the {len(rows)} rows.")
        if name.endswith("token_type_ids"):
            _add_types(rows, name, value, mask)
        elif is_by_row:
            for row, own in zip(rows, value, strict=True):  # pyright: ignore[reportArgumentType]
                row.inputs.update({} if own is None else {name: own.to(device, copy=True)})
        elif value is not None:
            batched[name] = torch.atleast_1d(as_tensor(value, name, device))
    if batched:
        shares = shares_of_rows(kinds, tokens.to(device), batched, marked.to(device), by_row=False)
        if shares is None:
            raise DecodeError(
                "The placeholders do not show whose media are whose. Give each input as a list with a tensor, or None, "
                "for each row."
            )
        for row, own in zip(rows, shares, strict=True):
            row.inputs.update(own)
    return rows


def _add_types(rows: list[Given], name: str, value: object, mask: Bool[Tensor, "batch n"]) -> None:
    if isinstance(value, Tensor) and value.shape == mask.shape:
        value = [own[real] for own, real in zip(value.cpu(), mask, strict=True)]
    if not isinstance(value, list | tuple) or len(value) != len(rows):
        raise DecodeError(f"`{name}` must be laid out as `tokens` are.")
    for row, own, real in zip(rows, value, mask, strict=True):
        if own is not None:
            types = as_integers(own, name, CPU).flatten()
            row.types[name] = types = types[real] if len(types) == len(real) else types
            if len(types) != len(row.is_placeholder):
                raise DecodeError(f"`{name}` must have an entry for each of the `tokens`.")


def with_later(state: State, prompt: Prompt, rows: list[Given], starts: list[int]) -> Prompt:
    """The prompt with each row's media, for tokens that begin at its index in `starts`."""
    added = [_later(state, row, start) for row, start in zip(rows, starts, strict=True)]
    if not any(added):
        return prompt
    before = prompt.media or (Media(),) * len(rows)
    # Rows that are given equal media hold one copy.
    firsts = same_media([Media(later.inputs if later else {}) for later in added])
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


def without_held(prompt: Prompt, rows: list[Given], matching: list[int]) -> tuple[Prompt, list[Given], list[int]]:
    """For whole conversations, of whose tokens the first `matching` are the state's own.

    Returns the prompt without any first media that differ, what is new of each row, and where that begins.
    """
    media, starts, news = list(prompt.media or (Media(),) * len(rows)), [], []
    blocks = [0] * len(rows) if prompt.block_length is None else prompt.block_length.tolist()
    for at, (row, held, start) in enumerate(zip(rows, media, matching, strict=True)):
        inputs, items = row.inputs, [(0, blocks[at], held.inputs)] * bool(held.inputs)
        inputs = {name: each for name, each in inputs.items() if name not in held.masks}
        for first, last, own in items + [(each.start, each.end, each.inputs) for each in held.later]:
            if last > start or (rest := _without_first(inputs, own)) is None:
                start = min(start, first)
                break
            inputs = rest
        if held.inputs and start < blocks[at]:
            media[at], blocks[at] = Media(), 0
        news.append(row._replace(inputs=inputs).after(start))
        starts.append(start)
    if prompt.block_length is not None:
        prompt = evolve(prompt, block_length=prompt.block_length.new_tensor(blocks))
        prompt = _with_text_positions(prompt, {at: 0 for at, own in enumerate(prompt.media) if media[at] is not own})
    return evolve(prompt, media=_unless_empty(media)), news, starts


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
    return evolve(_with_text_positions(prompt, cuts), media=_unless_empty(media), origin=origin)


def _with_text_positions(prompt: Prompt, starts: Mapping[int, int]) -> Prompt:
    """From each of these rows' start on, positions count on by one."""
    if prompt.positions is None or not starts:
        return prompt
    table = fetch(prompt.positions).clone()
    for row, start in starts.items():
        if start < table.shape[1]:
            table[row, start:] = table[row, start].min() + torch.arange(table.shape[1] - start)[:, None]
    return evolve(prompt, positions=mirrored(table, prompt.positions.device))


def _unless_empty(media: list[Media]) -> tuple[Media, ...]:
    return tuple(media) if any(each.tensors() for each in media) else ()
