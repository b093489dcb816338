"""Give a padded call the media from later turns that lie among its tokens."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import Tensors
from fdecode.core.base.shapes import take_columns
from fdecode.core.base.tracing import require_values
from fdecode.core.base.transfers import fetch, send
from fdecode.core.forward.padded.plan import CallPlan, plan_call
from fdecode.core.model.model import Model, ModelInputs
from fdecode.core.model.signature import is_placeholder
from fdecode.core.ops.turns import first_tokens
from fdecode.core.state.embeds import embeds_at
from fdecode.core.state.host import host_copy
from fdecode.core.state.media import Later, Media, fit_one_call, has_later, joined_inputs
from fdecode.core.state.state import Result, State, with_results_of

Due: TypeAlias = list[list[Later]]
"""For each row, its later media that a call runs. It is empty if no row has any."""


def due_in(state: State, plan: CallPlan) -> Due:
    if plan.ids is not None or not has_later(state.prompt.media):
        return []
    require_values(plan.index, "A call that runs a later turn's media", "Call `fd.forward` before the transform.")
    rows = zip(state.prompt.media, fetch(plan.index)[:, 0].tolist(), strict=True)
    due = [[later for later in media.later if later.start >= first] for media, first in rows]
    return due if any(due) else []


def by_usable_cache(state: State) -> list[list[int]]:
    """The rows whose cache has their first media, and the others, which would make them all start again."""
    if state.cache is None or not has_later(state.prompt.media):
        return []
    known = host_copy(state)
    assert known.cache is not None and known.prompt.block_length is not None
    goes_on = (known.cache.reusable(known.length - 1) >= known.prompt.block_length).tolist()
    return [rows for kind in (True, False) if (rows := [row for row, own in enumerate(goes_on) if own is kind])]


def _items(state: State, plan: CallPlan, due: Due) -> list[Media]:
    """All the call's media, in the order of their placeholders."""
    firsts = [[own] * (plan.kv is None) for own in state.prompt.media]
    return [
        each for first, row in zip(firsts, due, strict=True) for each in (*first, *(Media(own.inputs) for own in row))
    ]


def fits_one_call(model: Model, state: State, plan: CallPlan, due: Due) -> bool:
    """A model fills every placeholder that it finds by the ids, so no other token may be one, or lack its id."""
    known, index = host_copy(state), fetch(plan.index)
    assert known.prompt.block_length is not None
    is_text = (index >= known.prompt.block_length[:, None]) & (index < known.length[:, None])
    embedded = embeds_at(state, plan.index)
    for row, own in enumerate(due):
        for later in own:
            is_text[row] &= (index[row] < later.start) | (index[row] >= later.end)
    is_stray = is_placeholder(model.signature, take_columns(known.ids, known.prompt.columns_of(index))) & is_text
    has_ids = embedded is None or not embedded[1].any()
    return has_ids and not is_stray.any() and fit_one_call(_items(state, plan, due), model.signature)


def later_inputs(model: Model, state: State, plan: CallPlan, due: Due, inputs: ModelInputs) -> Tensors:
    """The call's media, and the token types that mark them. `inputs` has any types of its text."""
    found, firsts = joined_inputs(_items(state, plan, due)), fetch(plan.index)[:, 0].tolist()
    for name in {name for row in due for later in row for name in later.types}:
        types = torch.zeros(plan.index.shape, dtype=torch.long)
        for own, row, first in zip(types, due, firsts, strict=True):
            for later in row:
                own[later.start - first : later.end - first] = later.types.get(name, 0)
        found[name] = send(types, plan.index.device) + inputs.get(name, 0)
        if model.signature.types_shape_attention:  # its mask is built for the cached positions too
            found[name] = torch.constant_pad_nd(found[name], (plan.mask.shape[1] - types.shape[1], 0))
    return found


def run_in_pieces(
    run: Callable[[State, Int[Tensor, "1 _"] | None, CallPlan | None], Result],
    model: Model,
    state: State,
    plan: CallPlan,
    wanted: Int[Tensor, "1 wanted"] | None,
) -> Result:
    """One row, with a call for each of its media and for the text between them."""
    known, done = host_copy(state), max(0, int(fetch(plan.index)[0, 0]))
    assert known.prompt.block_length is not None
    edges = [edge for later in state.prompt.media[0].later for edge in (later.start, later.end)]
    logits, length = None, int(known.length)
    for end in sorted({edge for edge in (int(known.prompt.block_length), *edges, length) if edge > done}):
        piece = state if end == length else first_tokens(state, torch.full_like(state.new_length, end))
        own = None if wanted is None else wanted.clamp(done, end - 1)
        going_on = plan_call(model, piece, own) if done else None
        if going_on is not None and going_on.kv is None:
            raise DecodeError(
                "This row's media differ in shape, or its text holds a placeholder id, so they must run one after "
                "another on a KV cache. The model keeps none, as under gradient checkpointing."
            )
        new, ran, _ = run(piece, own, going_on)
        is_later = logits is None or wanted is None or new is None
        logits = new if is_later else new.where((wanted >= done)[..., None], logits)  # pyright: ignore
        state, done = ran if end == length else with_results_of(state, ran), end
    return Result(logits, state)
