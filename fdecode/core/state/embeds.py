"""The tokens that the model is given as embeddings: from `init(inputs_embeds=)`, and from `append(embeds=)`."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fdecode.core.base.shapes import align_left, take_columns
from fdecode.core.base.tracing import is_readable
from fdecode.core.state.per_token import EMBEDDED
from fdecode.core.state.state import State


class Embedded(NamedTuple):
    """The embedded tokens of the prompts, or of the completions."""

    embeds: Float[Tensor, "batch k hidden"]
    at: Int[Tensor, "batch k"]  # the index of each within its row, or -1
    origin: Int[Tensor, "batch"]  # equal among rows that are known to be copies

    def slots(self, state: State, index: Int[Tensor, "batch n"]) -> Int[Tensor, "batch n"]:
        """For each row's tokens at `index`, their place in `embeds`, or -1."""
        width = state.prompt.ids.shape[1] + state.new_ids.shape[1]
        places = torch.arange(self.at.shape[1], device=index.device).expand_as(self.at)
        table = self.at.new_full((len(index), width + 2), -1)  # one more on each side, for padding
        table = table.scatter(1, self.at + 1, places.where(self.at >= 0, -1))
        return take_columns(table, index + 1)


def embedded_parts(state: State) -> list[Embedded]:
    prompt, per_token, parts = state.prompt, state.record.per_token, []
    if prompt.embeds is not None and prompt.embeds_index is not None:
        parts.append(Embedded(prompt.embeds, prompt.embeds_index, prompt.origin))
    if (embeds := state.record.embeds) is not None and state.new_ids.shape[1]:
        index = prompt.length[:, None] + torch.arange(state.new_ids.shape[1], device=state.device)
        at = align_left(index.where(marks := per_token[EMBEDDED], -1), marks)
        at = torch.constant_pad_nd(at, (0, embeds.shape[1] - at.shape[1]), -1)
        parts.append(Embedded(embeds, at, torch.arange(state.batch_size, device=state.device)))
    return parts


def embeds_at(
    state: State, index: Int[Tensor, "batch n"]
) -> tuple[Float[Tensor, "batch n hidden"], Bool[Tensor, "batch n"]] | None:
    """The embeddings of each row's tokens at `index`, and which of them have one. None if the state has none."""
    found = None
    for part in embedded_parts(state):
        slots = part.slots(state, index)
        embeds, has = take_columns(part.embeds, slots), slots >= 0
        found = (embeds, has) if found is None else (embeds.where(has[..., None], found[0]), has | found[1])
    return found


def embedding_size(state: State) -> int | None:
    embeds = state.prompt.embeds if state.record.embeds is None else state.record.embeds
    return None if embeds is None else embeds.shape[2]


def has_appended_embeds(state: State) -> bool:
    """Whether `append(embeds=)` has been used, in this turn or an earlier one."""
    index, without_ids = state.prompt.embeds_index, state.prompt.embeds_length
    if state.record.embeds is not None or index is None or without_ids is None:
        return state.record.embeds is not None
    return is_readable(index) and bool((index >= without_ids[:, None]).any())
