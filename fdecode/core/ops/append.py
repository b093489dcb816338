"""Add tokens, without calling the model."""

from __future__ import annotations

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from fdecode.core.base.convert import TensorLike, as_integers, as_mask, as_tensor
from fdecode.core.base.errors import DecodeError, check_result, describe
from fdecode.core.base.pytrees import TensorMap, evolve
from fdecode.core.base.shapes import align_left
from fdecode.core.base.tracing import host_array, on_host
from fdecode.core.ops.rewind import trim
from fdecode.core.ops.tracking import observed
from fdecode.core.state.embeds import embedding_size
from fdecode.core.state.per_token import BANNED, EMBEDDED, RAW, extended, write
from fdecode.core.state.record import map_per_token, with_more_embeds
from fdecode.core.state.state import Finish, State, check_state, mark_sizes
from fdecode.core.state.support import with_more_support

_FAILED, _STOP = int(Finish.FAILED), int(Finish.STOP)


def append(
    state: State,
    tokens: TensorLike,
    *,
    mask: TensorLike | None = None,
    logits: TensorLike | None = None,
    embeds: TensorLike | None = None,
) -> State:
    """Add `[batch]` or `[batch, n]` tokens, less those that `mask` leaves out. Finished rows take nothing.

    A row finishes at the first token that is an eos, spends its budget or meets the stop. It fails at an id outside
    the vocabulary, such as the -1 of `greedy` and `sample`. `logits` are the processed scores that the tokens were
    chosen from, for the record. With `embeds`, a vector for each token, the model is fed those in place of the
    tokens' own embeddings; all else still sees the ids.

    >>> state = fd.init(counter, [[0], [0]], max_new_tokens=5, eos_token_id=2)
    >>> fd.completions(fd.append(state, [[1, 2, 3], [4, 5, 6]]))
    [[1, 2], [4, 5, 6]]
    """
    state = append_untrimmed(state, tokens, mask, logits, embeds)
    return state if mask is None else trim(state)


def append_untrimmed(
    state: State,
    tokens: TensorLike,
    mask: TensorLike | None,
    logits: TensorLike | None = None,
    embeds: TensorLike | None = None,
) -> State:
    """It keeps a column for each token, even if the mask leaves it unused, and so reads nothing."""
    check_state(state)
    tokens, taken = as_block(state, tokens, mask)
    count = tokens.shape[1]
    block = _Block(tokens, taken, _as_scores(state, logits, count), _as_embeds(state, embeds, count))
    if taken is not None and count > 1 and state.logits is not None and state.record.per_token and state.batch_size:
        block = block.map(lambda each: align_left(each, taken))  # the logits belong to each row's first token
    while count := block.tokens.shape[1]:
        if state.stop is None or count == 1:
            state = _asked(state, _appended(state, block))
            break
        state, done = _up_to_a_stop(state, block)
        block = block.columns(slice(done, None))
    if torch.compiler.is_compiling():
        mark_sizes(state)
    return state


class _Block(NamedTuple):
    tokens: Int[Tensor, "batch n"]
    mask: Bool[Tensor, "batch n"] | None
    scores: Shaped[Tensor, "batch n vocab"] | None
    embeds: Float[Tensor, "batch n hidden"] | None

    def map(self, change: TensorMap) -> _Block:
        return _Block(*(None if each is None else change(each) for each in self))  # pyright: ignore[reportArgumentType]

    def columns(self, which: slice) -> _Block:
        return self.map(lambda each: each[:, which])


def as_block(
    state: State, tokens: TensorLike, mask: TensorLike | None
) -> tuple[Int[Tensor, "batch n"], Bool[Tensor, "batch n"] | None]:
    """Check the tokens of `append` and their mask, and give both two axes."""
    if not isinstance(tokens, Tensor) or tokens.dtype is not torch.int64 or tokens.device != state.device:
        tokens = as_integers(tokens, "tokens", state.device)
    if tokens.ndim not in (1, 2) or tokens.shape[0] != state.batch_size:
        raise DecodeError(f"`tokens` must be [batch] or [batch, n] for {state.batch_size} rows, not {[*tokens.shape]}.")
    if tokens.ndim == 1:
        return tokens.unsqueeze(1), None if mask is None else as_mask(mask, "mask", tokens[None]).T
    return tokens, None if mask is None else as_mask(mask, "mask", tokens)


def _as_scores(state: State, logits: TensorLike | None, count: int) -> Shaped[Tensor, "batch n vocab"] | None:
    if logits is None:
        return None
    logits = logits if isinstance(logits, Tensor) else as_tensor(logits, "logits", state.device)
    expected = (state.batch_size, count, state.vocab_size)
    if logits.shape != expected and (count != 1 or logits.shape != expected[::2]):
        raise DecodeError(f"`logits` must have scores for each token, {list(expected)}; got {list(logits.shape)}.")
    return None if RAW not in state.record.per_token or logits is state.logits else logits.reshape(expected)


def _as_embeds(state: State, embeds: TensorLike | None, count: int) -> Float[Tensor, "batch n hidden"] | None:
    if embeds is None:
        return None
    given = as_tensor(embeds, "embeds", state.device)
    embeds, size = given[:, None] if given.ndim == 2 else given, embedding_size(state)
    fits = embeds.ndim == 3 and embeds.shape == (state.batch_size, count, size or embeds.shape[2])
    if not fits or not embeds.is_floating_point():
        shape = f"[{state.batch_size}, {'' if count == 1 else f'{count}, '}{size or 'hidden'}]"
        raise DecodeError(f"`embeds` must be floats of shape {shape}, a vector for each token; got {describe(given)}.")
    return embeds


def _asked(before: State, state: State) -> State:
    """The state, after asking its stop about the rows that have grown."""
    if state.stop is None:
        return state
    met = check_result("`stop`", state.stop(state), state.finish_reason.shape, "bool").to(state.device)
    return evolve(
        state, finish_reason=state.finish_reason.maximum((met & (state.new_length > before.new_length)) * _STOP)
    )


def _up_to_a_stop(state: State, block: _Block) -> tuple[State, int]:
    """Append one column or more, asking the stop after each, and say how many.

    While the live rows are equally long and none ends, each state that the stop sees is a view, and not a copy.
    """
    width, live = state.new_ids.shape[1], ~state.finished
    if block.mask is None and on_host(live) and (state.new_length[live] == width).all():
        ahead, before, count = _appended(state, block), state, 0
        for count in range(1, min(ahead.new_length[live].tolist(), default=width + block.tokens.shape[1]) - width):
            record = map_per_token(ahead.record, lambda values, end=width + count: values[:, :end])
            grown = evolve(before, new_ids=ahead.new_ids[:, : width + count], new_length=state.new_length + live)
            cache = before.cache and evolve(before.cache, pending=None)
            state = _asked(state, evolve(grown, record=record, logits=None, cache=cache))
            if not torch.equal(state.finish_reason, before.finish_reason):
                break
        if count:
            return state, count
    return _asked(state, _appended(state, block.columns(slice(1)))), 1


def _appended(state: State, block: _Block) -> State:
    """The state after all the block's tokens, as if it had no stop."""
    input_ids, takes, new_ids, new_length, reason = _grow(state, block.tokens, block.mask)
    cache, record = state.cache, state.record
    if cache is not None and cache.pending is not None:
        cache = evolve(cache, pending=(*cache.pending, input_ids) if block.mask is None else None)
    if record.per_token or block.embeds is not None:
        takes = torch.ones_like(input_ids, dtype=torch.bool) if takes is None else takes
        values = observed(state, input_ids, takes, block.scores)
        if record.support is not None and (scores := _chosen_from(state, block)) is not None:
            support, values[BANNED] = with_more_support(state, scores, takes[:, : scores.shape[1]])
            record = evolve(record, support=support)
        if block.embeds is not None:
            record, values[EMBEDDED] = with_more_embeds(record, block.embeds, takes), takes
        per_token = extended(record.per_token, state.new_ids.shape[1], state.new_length, values, takes)
        record = evolve(record, per_token=per_token)
    return evolve(
        state,
        new_ids=new_ids,
        new_length=new_length,
        finish_reason=reason,
        record=record,
        logits=None,
        logits_version=None,
        cache=cache,
    )


def _chosen_from(state: State, block: _Block) -> Shaped[Tensor, "batch _ vocab"] | None:
    return block.scores if block.scores is not None or state.logits is None else state.logits[:, None]


class _Growth(NamedTuple):
    input_ids: Int[Tensor, "batch n"]  # for the model: 0 where a row takes nothing
    takes: Bool[Tensor, "batch n"] | None  # None if every row takes every token
    new_ids: Int[Tensor, "batch new"]
    new_length: Int[Tensor, "batch"]
    finish_reason: Int[Tensor, "batch"]


def _grow(state: State, tokens: Int[Tensor, "batch n"], mask: Bool[Tensor, "batch n"] | None) -> _Growth:
    if mask is None and (endings := host_array(state.endings)) is not None and tokens.shape[1] == 1:
        # In most steps all rows are equally long and stay live, and the host can tell that cheaply.
        width, vocab_size = state.new_ids.shape[1], len(endings) - 1
        rows = (each.tolist() for each in (tokens, state.new_length, state.max_new_tokens, state.finish_reason))
        for (token,), length, budget, reason in zip(*rows, strict=True):
            if reason or length != width or length + 1 >= budget or not 0 <= token < vocab_size or endings.item(token):
                break
        else:
            new_ids = torch.cat([state.new_ids, tokens], 1)
            return _Growth(tokens.clone(), None, new_ids, state.new_length.add(1), state.finish_reason)
    live = (~state.finished[:, None]).expand_as(tokens) if mask is None else ~state.finished[:, None] & mask
    spent = live.cumsum(1) >= (state.max_new_tokens - state.new_length)[:, None]
    ending = state.endings[tokens.clamp(-1, state.vocab_size)].maximum(spent) * live  # True is Finish.LENGTH
    live = live & (ending.cumsum(1) == ending)  # up to each row's first ending
    takes = live & (ending != _FAILED)
    new_ids = write(state.new_ids, state.new_length, tokens, takes, state.pad)
    reason = state.finish_reason.maximum((ending * live).amax(1))
    return _Growth(tokens * takes, takes, new_ids, state.new_length + takes.sum(1), reason)
