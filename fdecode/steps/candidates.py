"""What searches share: several candidate rows for each row of a state, and comparing them."""

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core import public as fd

_MOST_COPIES, _MOST_LOGITS = 2**17, 2**32


def check_copies(name: str, copies: int, state: fd.State) -> None:
    """Refuse so many rows that their logits could not be held."""
    most = min(_MOST_COPIES, _MOST_LOGITS // max(1, state.batch_size * state.vocab_size))
    if copies > max(most, 1):
        raise fd.DecodeError(
            f"`{name}` is {copies:,}, but can be at most {most:,} here. The limits are {_MOST_COPIES:,} for each "
            f"prompt, and {_MOST_LOGITS:,} logits in all."
        )


def repeated(state: fd.State, copies: int, *, keep_keys: bool = False) -> fd.State:
    """Each row `copies` times, side by side."""
    rows = torch.arange(state.batch_size * copies, device="cpu") // copies
    return fd.select_rows(state, rows, keep_keys=keep_keys)


def rows_of(picks: Int[Tensor, "batch n"], copies: int) -> Int[Tensor, "rows"]:
    """The rows of a `repeated` state that each original row picks among its own copies."""
    return (picks + copies * torch.arange(picks.shape[0], device=picks.device)[:, None]).flatten()


def forward_in_turns(model: fd.Model, state: fd.State, copies: int) -> fd.State:
    """`forward`, with one model call for the first copy of every row, one for the second, and so on."""
    if state.logits is not None:
        return fd.forward(model, state)
    rows = torch.arange(state.batch_size, device="cpu").reshape(-1, copies).T
    turns = fd.concat_rows(fd.forward(model, fd.select_rows(state, turn)) for turn in rows)
    return fd.select_rows(turns, rows.flatten().argsort())


def completions_agree(first: fd.State, second: fd.State) -> bool:
    """Whether each row's completions are the same for as far as both go."""
    width = min(first.new_ids.shape[1], second.new_ids.shape[1])
    ours, theirs = first.new_ids[:, :width], second.new_ids[:, :width]
    # Mostly even the padding is the same, which is much quicker to tell.
    return (
        torch.equal(ours, theirs)
        or not ((ours != theirs) & first.new_mask[:, :width] & second.new_mask[:, :width]).any()
    )
