"""Find which rows' media can share a prefill."""

from collections import Counter
from collections.abc import Hashable

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import is_traced
from fdecode.core.forward.rows import Run
from fdecode.core.model.model import Model
from fdecode.core.model.signature import is_placeholder
from fdecode.core.ops.join import concat_rows
from fdecode.core.ops.rows import select_rows
from fdecode.core.ops.turns import first_tokens
from fdecode.core.state.embeds import embedded_parts, has_appended_embeds
from fdecode.core.state.media import Media, fit_one_call
from fdecode.core.state.state import Result, State


def needs_several_calls(model: Model, state: State) -> bool:
    """Whether the state's media rule out one plain prefill."""
    media = state.prompt.media
    return bool(media) and (not fit_one_call(media, model.signature) or any(runs_media_first(model, state)))


def runs_media_first(model: Model, state: State) -> list[bool]:
    """The rows whose media must run before their later tokens, since a prefill finds their places by the ids.

    A later token may happen to be a placeholder id, and with an embedded one the call has no ids.
    """
    block = state.prompt.block_length
    if block is None or is_traced() or any(each.masks for each in state.prompt.media):
        return [False] * state.batch_size
    later = state.mask & (state.mask.cumsum(1) > block[:, None])
    found = (is_placeholder(model.signature, state.ids) & later).any(1)
    for part in embedded_parts(state) if has_appended_embeds(state) else ():
        found = found | (part.at >= block[:, None]).any(1)
    return found.tolist()


def media_groups(model: Model, state: State) -> list[list[int]]:
    """Rows whose media can share a prefill. Of rows that are `Together`, a group has each place at most once."""
    groups: dict[Hashable, list[int]] = {}
    copies, fit = Counter[Hashable](), fit_one_call(state.prompt.media, model.signature)
    for row, (media, later) in enumerate(zip(state.prompt.media, runs_media_first(model, state), strict=True)):
        if media.together is None:
            key = later, fit or media.shapes()
        else:
            copies[place := (media.together.name, media.together.place)] += 1
            key = media.together.name, copies[place]
        groups.setdefault(key, []).append(row)
    return list(groups.values())


def run_with_stand_ins(run: Run, state: State, wanted: Int[Tensor, "batch wanted"] | None) -> Result:
    """Run some of the rows that are `Together`, in their places, with the first prompts standing in for the others."""
    some, places = state.prompt.media[0], [each.together.place for each in state.prompt.media if each.together]
    assert some.together is not None
    prompts, count = some.together.prompts, len(some.together.prompts.length)
    media = tuple(Media(some.inputs, {}, evolve(some.together, place=place)) for place in range(count))
    blank = first_tokens(select_rows(evolve(state, cache=None), [0] * count), torch.ones_like(prompts.length))
    order = [count + places.index(place) if place in places else place for place in range(count)]
    filled = concat_rows([evolve(blank, prompt=evolve(prompts, media=media)), evolve(state, cache=None)])
    if wanted is not None:
        wanted = torch.cat([(prompts.length[:, None] - 1).expand(-1, wanted.shape[1]), wanted])[order]
    logits, ran, _ = run(select_rows(filled, order), wanted)
    ran = select_rows(ran, places)
    return Result(None if logits is None else logits[places], evolve(state, cache=ran.cache, record=ran.record))
