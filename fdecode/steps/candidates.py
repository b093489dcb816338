"""What searches share: several candidate rows for each row of a state."""

from __future__ import annotations

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.errors import DecodeError
from fdecode.core.forward import forward
from fdecode.core.join import concat_rows
from fdecode.core.model import Model
from fdecode.core.rows import select_rows
from fdecode.core.state import State


def repeated(state: State, copies: int) -> State:
    """Each row `copies` times, side by side."""
    return select_rows(state, torch.arange(state.batch_size * copies, device=state.key.device) // copies)


def rows_of(picks: Int[Tensor, "batch n"], copies: int) -> Int[Tensor, "rows"]:
    """The rows of a `repeated` state that each original row picks among its own copies."""
    return (picks + copies * torch.arange(picks.shape[0], device=picks.device)[:, None]).flatten()


def forward_in_turns(model: Model, state: State, copies: int) -> State:
    """`forward`, with one model call for the first copy of every row, one for the second, and so on."""
    if state.logits is not None:
        return forward(model, state)
    rows = torch.arange(state.batch_size, device=state.key.device).reshape(-1, copies).T
    return select_rows(concat_rows(forward(model, select_rows(state, turn)) for turn in rows), rows.flatten().argsort())


def check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise DecodeError(f"`{name}` must be an integer of at least {least}, got {value!r}.")
