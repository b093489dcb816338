"""Read tokens out of a state."""

from __future__ import annotations

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.errors import DecodeError
from fdecode.core.shapes import last_columns, take_columns
from fdecode.core.state import Finish, State, check_state
from fdecode.core.tracing import require_values


def completions(state: State) -> list[list[int]]:
    """Each row's new tokens, its eos included. Raises if a row has failed."""
    check_state(state)
    require_values(state.new_ids, "`completions`")
    raise_if_failed(state)
    return [row[:length] for row, length in zip(state.new_ids.tolist(), state.new_length.tolist(), strict=True)]


def last_tokens(state: State, n: int) -> Int[Tensor, "batch n"]:
    """Each row's last `n` real tokens, after -1 where it has fewer. Padding and embedded columns are not real.

    >>> fd.last_tokens(fd.init(counter, [[1, 2, 3], [4]], max_new_tokens=1), 2).tolist()
    [[2, 3], [-1, 4]]
    """
    check_state(state)
    if n < 0:
        raise DecodeError(f"`n` must be at least 0, got {n}.")
    end = state.prompt.ids.shape[1] + state.new_length
    tokens = take_columns(state.ids, end[:, None] + torch.arange(-n, 0, device=end.device))
    real = state.length if state.prompt.embedded is None else state.length - state.prompt.embedded
    return tokens.where(last_columns(real, n), -1)


def history(state: State) -> Int[Tensor, "batch length"]:
    """All of each row's real tokens, as `last_tokens` lays them out."""
    return last_tokens(state, state.prompt.ids.shape[1] + state.new_ids.shape[1])


def source_tokens(state: State) -> Int[Tensor, "batch source"]:
    """What the encoder read, or with no encoder the prompt, with -1 for what is not a real token."""
    prompt = state.prompt
    if prompt.source is None:
        real = prompt.length if prompt.embedded is None else prompt.length - prompt.embedded
        return prompt.ids.where(last_columns(real, prompt.ids.shape[1]), -1)
    if "input_ids" not in prompt.source.inputs:
        raise DecodeError("The `encoder_` processors read the encoder's `input_ids`, and this state was given none.")
    return prompt.source.inputs["input_ids"].where(prompt.source.inputs["attention_mask"], -1)


def completions_agree(first: State, second: State) -> bool:
    """Whether each row's completions are the same for as far as both go."""
    width = min(first.new_ids.shape[1], second.new_ids.shape[1])
    both = first.new_mask[:, :width] & second.new_mask[:, :width]
    return not ((first.new_ids[:, :width] != second.new_ids[:, :width]) & both).any()


def raise_if_failed(state: State) -> None:
    failed = (state.finish_reason == Finish.FAILED).nonzero().flatten().tolist()
    if failed:
        others = f" (and so did rows {failed[1:10]})" if failed[1:] else ""
        raise DecodeError(
            f"Decoding failed in row {failed[0]} at step {int(state.new_length[failed[0]])}{others}: every token was "
            "banned, the scores held NaN, the id was outside the vocabulary, or a search found no sequence that meets "
            "its constraints. Check the processors and their settings. This error's `.state` has the other rows.",
            state=state,
        )
