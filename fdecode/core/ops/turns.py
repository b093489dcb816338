"""Start a new turn: the completion so far becomes part of the prompt."""

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.base.convert import TensorLike, as_counts, as_mask, as_token_rows, check_vocabulary
from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.shapes import align_left, align_right, common_prefix, last_columns, resize_token_type_ids
from fdecode.core.ops.noise import next_turn_keys
from fdecode.core.state.record import map_logprobs
from fdecode.core.state.state import State, check_state


def next_turn(
    state: State, tokens: TensorLike, *, max_new_tokens: TensorLike, whole: bool = False, mask: TensorLike | None = None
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
    state = with_prompt(state, kept, tokens, mask)
    if not state.prompt.length.all():
        raise DecodeError(f"With `whole=True`, row {int(state.prompt.length.argmin())} of `tokens` cannot be empty.")
    budget = as_counts(max_new_tokens, "max_new_tokens", state.batch_size, tokens.device)
    state.limits.check_length(state.prompt.length, budget)
    return evolve(state, max_new_tokens=budget, finish_reason=(budget == 0).long(), key=next_turn_keys(state.key))


def _checked_tokens(
    state: State, tokens: TensorLike, mask: TensorLike | None
) -> tuple[Int[Tensor, "batch n"], Bool[Tensor, "batch n"]]:
    tokens, given = as_token_rows(tokens, "tokens", state.device)
    if len(tokens) != state.batch_size:
        raise DecodeError(f"`tokens` has {len(tokens)} rows, but the state has {state.batch_size}.")
    given = torch.ones_like(tokens, dtype=torch.bool) if given is None else given
    return tokens, given if mask is None else given & as_mask(mask, "mask", tokens)


def _matching_prefix(
    state: State, tokens: Int[Tensor, "batch n"], mask: Bool[Tensor, "batch n"]
) -> Int[Tensor, "batch"]:
    old, new = align_left(state.ids, state.mask), align_left(tokens, mask)
    matching = common_prefix(old, new, state.length.minimum(mask.sum(1)))
    for fixed in (state.prompt.embeds_length, state.prompt.block_length):
        if fixed is not None and (matching < fixed).any():
            raise DecodeError(
                "With `whole=True`, `tokens` changes the part of the prompt that holds embeddings, media or a two-way "
                "prefix. Start again with `fd.init`."
            )
    return matching


def first_tokens(state: State, length: Int[Tensor, "batch"]) -> State:
    nothing = state.new_ids[:, :0]
    return with_prompt(state, length, nothing, nothing.bool())


def with_prompt(
    state: State, kept: Int[Tensor, "batch"], tokens: Int[Tensor, "batch n"], mask: Bool[Tensor, "batch n"]
) -> State:
    """A state with no completion, whose prompt is each row's first `kept` tokens and then `tokens`."""
    real = torch.cat([state.mask & (state.mask.cumsum(1) <= kept[:, None]), mask], dim=1)
    length = real.sum(1)
    ids = align_right(torch.cat([state.ids, tokens], dim=1), real)
    typed = torch.constant_pad_nd(real, (0, 1), True)  # the last column has the type of new tokens
    types = {
        name: align_right(resize_token_type_ids(old, typed.shape[1]), typed) for name, old in state.prompt.types.items()
    }
    ids = ids.where(last_columns(length, ids.shape[1]), state.pad)
    prompt = evolve(state.prompt, ids=ids, length=length, origin=torch.arange(len(ids), device=ids.device), types=types)
    return evolve(
        state,
        prompt=prompt,
        new_ids=state.new_ids[:, :0],
        new_length=torch.zeros_like(length),
        record=map_logprobs(state.record, lambda logprobs: logprobs[:, :0]),
        logits=None,
        cache=None if state.cache is None else state.cache.forget_after(kept),
    )
