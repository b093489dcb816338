"""Start a new turn: the completion so far becomes part of the prompt."""

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.base.convert import TensorLike, as_counts, as_mask, as_token_rows, check_vocabulary
from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.shapes import (
    align_left,
    align_right,
    common_prefix,
    last_columns,
    resize_token_type_ids,
    take_columns,
)
from fdecode.core.base.tracing import is_readable
from fdecode.core.ops.given_media import given_by_row
from fdecode.core.ops.held_media import without_held
from fdecode.core.ops.later_media import check_no_media_are_cut, first_media, with_later
from fdecode.core.ops.noise import next_turn_keys
from fdecode.core.state.embeds import embedded_parts
from fdecode.core.state.host import device_copy, host_copy
from fdecode.core.state.per_token import ON_DEMAND
from fdecode.core.state.prompt import Prompt
from fdecode.core.state.record import Support
from fdecode.core.state.routing import forget_routing
from fdecode.core.state.state import State, check_state


def next_turn(
    state: State,
    tokens: TensorLike,
    *,
    max_new_tokens: TensorLike,
    whole: bool = False,
    mask: TensorLike | None = None,
    **media: TensorLike | None,
) -> State:
    """Make all so far, plus `tokens`, the prompt of a new completion. The cache is kept, and every row reopens.

    `tokens` has a row for each row of the state: lists of any lengths, or a padded tensor with its `mask`. With
    `whole=True` it is the entire conversation, and the cache is kept for the prefix that still matches. Use that with
    a chat template, which may rewrite old turns, and whose text may not tokenize as it was generated.

    `media` are all else that a processor returns for `tokens`. With `whole=True` those are the entire conversation's.

    >>> state = fd.append(fd.init(counter, [[0]], max_new_tokens=1), [1])
    >>> fd.next_turn(state, [[5, 6]], max_new_tokens=4).ids.tolist()
    [[0, 1, 5, 6]]
    """
    check_state(state)
    device, state = state.device, host_copy(state)
    tokens, mask = as_rows(state, tokens, media.pop("attention_mask", mask))
    has_media = bool(media) or (whole and bool(state.prompt.media))
    rows, kept = given_by_row(state, tokens, mask, media, device) if has_media else [], state.length
    if whole:
        kept = common_prefix(align_left(state.ids, state.mask), align_left(tokens, mask), kept.minimum(mask.sum(1)))
        if rows:
            prompt, rows, starts = without_held(state, rows, kept.tolist())
            state, kept = evolve(state, prompt=prompt), kept.new_tensor(starts)
        mask = mask & (mask.cumsum(1) > kept[:, None])
        _check_only_text_changes(state.prompt, kept)
    is_text = ~torch.isin(tokens, tokens.new_tensor(state.limits.media.placeholder_ids if rows else ()))
    check_vocabulary(tokens[mask & is_text], "tokens", state.limits.prompt_vocab_size)
    state = first_tokens(state, kept)
    prompt = with_later(state, state.prompt, rows, kept.tolist()) if rows else state.prompt
    state = evolve(state, prompt=_followed_by(prompt, tokens, mask, state.pad))
    if not state.prompt.length.all():
        raise DecodeError(f"With `whole=True`, row {int(state.prompt.length.argmin())} of `tokens` cannot be empty.")
    budget = as_counts(max_new_tokens, "max_new_tokens", state.batch_size, tokens.device)
    state.limits.check_length(state.prompt.length, budget)
    state = evolve(state, max_new_tokens=budget, finish_reason=(budget == 0).long(), key=next_turn_keys(state.key))
    return device_copy(state, device)


def as_rows(
    state: State, tokens: TensorLike, mask: TensorLike | None
) -> tuple[Int[Tensor, "batch n"], Bool[Tensor, "batch n"]]:
    """Check a list of tokens for each row of the state, and give them padded, with their mask."""
    tokens, given = as_token_rows(tokens, "tokens", state.device)
    if len(tokens) != state.batch_size:
        raise DecodeError(
            f"`tokens` has {len(tokens)} rows, but the state has {state.batch_size}. Give a list for each."
        )
    given = torch.ones_like(tokens, dtype=torch.bool) if given is None else given
    return tokens, given if mask is None else given & as_mask(mask, "mask", tokens)


def _check_only_text_changes(prompt: Prompt, kept: Int[Tensor, "batch"]) -> None:
    for fixed in (prompt.embeds_length, prompt.block_length):
        if fixed is not None and (kept < fixed).any():
            raise DecodeError(
                "With `whole=True`, `tokens` changes the part of the prompt that holds embeddings, media or a two-way "
                "prefix. Give the conversation's media too, or start again with `fd.init`."
            )
    check_no_media_are_cut(prompt, kept)


def first_tokens(state: State, length: Int[Tensor, "batch"]) -> State:
    """A state with no completion, whose prompt is each row's first `length` tokens."""
    per_token = {name: values[:, :0] for name, values in state.record.per_token.items() if name not in ON_DEMAND}
    support = state.record.support and Support.of(state.record.support.older[:, :0])
    return evolve(
        state,
        prompt=first_media(first_as_prompt(state, length.minimum(state.length)), length),
        new_ids=state.new_ids[:, :0],
        new_length=torch.zeros_like(length),
        record=evolve(forget_routing(state.record, length), per_token=per_token, embeds=None, support=support),
        logits=None,
        cache=None if state.cache is None else state.cache.forget_after(length),
    )


def first_as_prompt(state: State, length: Int[Tensor, "batch"]) -> Prompt:
    """Each row's first `length` tokens, with their types and embeddings."""
    prompt, ids = state.prompt, state.ids
    width = max(length.tolist(), default=0) if is_readable(length) else ids.shape[1]
    columns = prompt.columns_of(length[:, None] + torch.arange(-width, 0, device=state.device))
    # The last column of the types is that of new tokens.
    types = {name: torch.cat([take_columns(each, columns), each[:, -1:]], dim=1) for name, each in prompt.types.items()}
    ids = take_columns(ids, columns).where(last_columns(length, width), state.pad)
    origin = torch.arange(state.batch_size, device=state.device)
    return evolve(_with_first_embeds(state, length), ids=ids, length=length, origin=origin, types=types)


def _with_first_embeds(state: State, length: Int[Tensor, "batch"]) -> Prompt:
    prompt = state.prompt
    if not (parts := embedded_parts(state)):
        return prompt
    index = torch.cat([part.at.where(part.at < length[:, None], -1) for part in parts], dim=1)
    if state.record.embeds is None:
        return evolve(prompt, embeds_index=index)
    if is_readable(index) and not (index >= 0).any():
        without_ids = prompt.embeds_length if prompt.stripped else None  # `tokens_only` keeps that count
        return evolve(prompt, embeds=None, embeds_index=None, embeds_length=without_ids)
    embeds = align_left(torch.cat([part.embeds for part in parts], dim=1), index >= 0)
    without_ids = torch.zeros_like(length) if prompt.embeds_length is None else prompt.embeds_length
    return evolve(prompt, embeds=embeds, embeds_index=align_left(index, index >= 0), embeds_length=without_ids)


def _followed_by(
    prompt: Prompt, tokens: Int[Tensor, "batch n"], mask: Bool[Tensor, "batch n"], pad: Int[Tensor, ""]
) -> Prompt:
    real = torch.cat([prompt.mask, mask], dim=1)
    length, ids = real.sum(1), align_right(torch.cat([prompt.ids, tokens], dim=1), real)
    typed = torch.constant_pad_nd(real, (0, 1), True)
    types = {name: align_right(resize_token_type_ids(old, typed.shape[1]), typed) for name, old in prompt.types.items()}
    return evolve(prompt, ids=ids.where(last_columns(length, ids.shape[1]), pad), length=length, types=types)
