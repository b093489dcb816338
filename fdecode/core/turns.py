"""Move the line between prompt and completion."""

from __future__ import annotations

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.convert import TensorLike, as_counts, as_mask, as_token_rows, check_vocabulary
from fdecode.core.edit import map_logprobs
from fdecode.core.errors import DecodeError
from fdecode.core.noise import next_turn_keys
from fdecode.core.shapes import align_left, align_right, first_columns, last_columns
from fdecode.core.state import State, check_state, column_types
from fdecode.core.tree import evolve


def next_turn(
    state: State, tokens: TensorLike, *, max_new_tokens: TensorLike, whole: bool = False, mask: TensorLike = None
) -> State:
    """Make all so far, plus `tokens`, the prompt of a new completion. The cache is kept, and every row reopens.

    `tokens` has a row for each row of the state: lists of any lengths, or a padded tensor with its `mask`. With
    `whole=True` it is the entire conversation, and the cache is kept for the prefix that still matches. Use that with
    a chat template, which may rewrite old turns, and whose text may not tokenize as it was generated.

    >>> state = fd.append(fd.init(counter, [[0]], max_new_tokens=1), [1])
    >>> fd.next_turn(state, [[5, 6]], max_new_tokens=4).ids.tolist()
    [[0, 1, 5, 6]]
    """
    check_state(state)
    tokens, mask = _checked_tokens(state, tokens, mask)
    kept = state.length
    if whole:
        kept = _matching_prefix(state, tokens, mask)
        mask = mask & (mask.cumsum(1) > kept[:, None])
    check_vocabulary(tokens[mask], "tokens", state.limits.prompt_vocab_size)
    state = _with_prompt(state, kept, tokens, mask)
    if not state.prompt.length.all():
        raise DecodeError(f"With `whole=True`, row {int(state.prompt.length.argmin())} of `tokens` cannot be empty.")
    budget = as_counts(max_new_tokens, "max_new_tokens", state.batch_size, tokens.device)
    state.limits.check_length(state.prompt.length, budget)
    return evolve(state, max_new_tokens=budget, finish_reason=(budget == 0).long(), key=next_turn_keys(state.key))


def _checked_tokens(
    state: State, tokens: TensorLike, mask: TensorLike
) -> tuple[Int[Tensor, "batch n"], Bool[Tensor, "batch n"]]:
    tokens, given = as_token_rows(tokens, "tokens", state.new_length.device)
    if len(tokens) != state.batch_size:
        raise DecodeError(f"`tokens` has {len(tokens)} rows, but the state has {state.batch_size}.")
    given = torch.ones_like(tokens, dtype=torch.bool) if given is None else given
    return tokens, given if mask is None else given & as_mask(mask, "mask", tokens)


def _matching_prefix(
    state: State, tokens: Int[Tensor, "batch n"], mask: Bool[Tensor, "batch n"]
) -> Int[Tensor, "batch"]:
    old, new = align_left(state.ids, state.mask), align_left(tokens, mask)
    width = min(old.shape[1], new.shape[1])
    same = (old[:, :width] == new[:, :width]) & first_columns(state.length.minimum(mask.sum(1)), width)
    matching = same.cumprod(1).sum(1)
    for fixed in (state.prompt.embedded, state.prompt.block):
        if fixed is not None and (matching < fixed).any():
            raise DecodeError(
                "With `whole=True`, `tokens` changes the part of the prompt that holds embeddings, media or a two-way "
                "prefix. Start again with `fd.init`."
            )
    return matching


def _with_prompt(
    state: State, kept: Int[Tensor, "batch"], tokens: Int[Tensor, "batch n"], mask: Bool[Tensor, "batch n"]
) -> State:
    """A state with no completion, whose prompt is each row's first `kept` tokens and then `tokens`."""
    counts = torch.cat([state.mask & (state.mask.cumsum(1) <= kept[:, None]), mask], dim=1)
    length = counts.sum(1)
    ids = align_right(torch.cat([state.ids, tokens], dim=1), counts)
    types = {
        name: align_right(torch.cat([column_types(state, name), new[:, None].expand_as(tokens)], dim=1), counts)
        for name, new in state.prompt.new_types.items()
    }
    prompt = evolve(
        state.prompt,
        ids=ids.where(last_columns(length, ids.shape[1]), state.pad),
        length=length,
        origin=torch.arange(len(ids), device=ids.device),
        types=types,
    )
    return evolve(
        state,
        prompt=prompt,
        new_ids=state.new_ids[:, :0],
        new_length=torch.zeros_like(length),
        record=map_logprobs(state.record, lambda logprobs: logprobs[:, :0]),
        logits=None,
        cache=None if state.cache is None else state.cache.forget_after(kept),
    )


def opening_of(state: State) -> State:
    """The state cut back to the tokens that must run together with its media, with no cache."""
    assert state.prompt.block is not None
    nothing = state.new_ids[:, :0]
    return _with_prompt(evolve(state, cache=None), state.prompt.block.clamp(min=1), nothing, nothing.bool())
