"""Find the positions of media that came in a later turn, for a model whose RoPE has several axes."""

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.errors import DecodeError, summary
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import require_values
from fdecode.core.base.transfers import mirrored
from fdecode.core.model.model import Model
from fdecode.core.state.host import host_copy
from fdecode.core.state.media import Later, Media
from fdecode.core.state.state import State


def located(model: Model, state: State) -> State:
    """The state, with positions that allow for all its media."""
    media = state.prompt.media
    if model.parts.locate is None or all(own.later[-1].is_located for own in media if own.later):
        return state
    require_values(
        state.new_length, "The first call after a later turn's media", "Call `fd.forward` before the transform."
    )
    known = host_copy(state)
    prompt, ids = known.prompt, known.ids
    width = max(
        0 if prompt.positions is None else prompt.positions.shape[1],
        *(own.later[-1].end + 1 for own in media if own.later),
    )
    index = torch.arange(width).expand(state.batch_size, -1)
    table = index[..., None] if prompt.positions is None else prompt.positions_of(index)
    for row, own in enumerate(media):
        first = prompt.ids.shape[1] - int(prompt.length[row])
        for later in (each for each in own.later if not each.is_located):
            within = _from_zero(model, ids[row, first + later.start : first + later.end], later)
            table = table.expand(-1, -1, within.shape[1]).contiguous()
            after = within[-1] + torch.arange(1, width - later.end)[:, None]
            table[row, later.start :] = table[row, later.start].min() + torch.cat([within, after])
    marked = {own: evolve(own, later=tuple(map(_marked, own.later))) for own in set[Media](media)}
    return evolve(
        state,
        prompt=evolve(state.prompt, positions=mirrored(table, state.device), media=tuple(marked[own] for own in media)),
    )


def _marked(later: Later) -> Later:
    return later if later.is_located else evolve(later, is_located=True)


def _from_zero(model: Model, ids: Int[Tensor, "n"], later: Later) -> Int[Tensor, "_ axes"]:
    """The positions of these tokens if they began a row, and of a text token after them."""
    assert model.parts.locate is not None
    by_token = {name: torch.constant_pad_nd(own, (0, 1))[None].to(model.device) for name, own in later.types.items()}
    ids = torch.constant_pad_nd(ids, (0, 1))[None].to(model.device)
    try:
        return model.parts.locate(ids, torch.ones_like(ids, dtype=torch.bool), **by_token, **later.inputs)[0].cpu()
    except (TypeError, ValueError, IndexError, RuntimeError, StopIteration) as error:
        raise DecodeError(
            f"The model cannot place a later turn's media. Give all that the processor returns. {summary(error)}"
        ) from error
