"""Add tokens, without calling the model."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from fdecode.core.base.convert import TensorLike, as_integers, as_mask, as_tensor
from fdecode.core.base.errors import DecodeError, check_result
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import host_array, is_traced
from fdecode.core.ops.rewind import trim
from fdecode.core.state.record import Record
from fdecode.core.state.state import Finish, State, check_state, mark_sizes

_FAILED, _STOP = int(Finish.FAILED), int(Finish.STOP)


def append(
    state: State, tokens: TensorLike, *, mask: TensorLike | None = None, logits: TensorLike | None = None
) -> State:
    """Add `[batch]` or `[batch, n]` tokens, less those that `mask` leaves out. Finished rows take nothing.

    A row finishes at the first token that is an eos, spends its budget or meets the stop. It fails at an id outside
    the vocabulary, such as the -1 of `greedy` and `sample`. `logits` are the processed scores that the tokens were
    chosen from, for the record.

    >>> state = fd.init(counter, [[0], [0]], max_new_tokens=5, eos_token_id=2)
    >>> fd.completions(fd.append(state, [[1, 2, 3], [4, 5, 6]]))
    [[1, 2], [4, 5, 6]]
    """
    check_state(state)
    columns = as_columns(state, tokens, mask)
    scores = _score_columns(state, logits, len(columns))
    for (column, column_mask), processed in zip(columns, scores, strict=True):
        state = _append_column(state, column, column_mask, processed)
    if torch.compiler.is_compiling():
        mark_sizes(state)
    return state if mask is None else trim(state)


def as_columns(
    state: State, tokens: TensorLike, mask: TensorLike | None
) -> list[tuple[Int[Tensor, "batch"], Bool[Tensor, "batch"] | None]]:
    """Check the arguments of `append`, and split them into columns of tokens, each with its mask."""
    if not isinstance(tokens, Tensor) or tokens.dtype is not torch.int64 or tokens.device != state.device:
        tokens = as_integers(tokens, "tokens", state.device)
    if tokens.ndim not in (1, 2) or tokens.shape[0] != state.batch_size:
        raise DecodeError(f"`tokens` must be [batch] or [batch, n] for {state.batch_size} rows, not {[*tokens.shape]}.")
    if tokens.ndim == 1:
        return [(tokens, None if mask is None else as_mask(mask, "mask", tokens[None])[0])]
    masks = [None] * tokens.shape[1] if mask is None else as_mask(mask, "mask", tokens).unbind(1)
    return list(zip(tokens.unbind(1), masks, strict=True))


def _score_columns(state: State, logits: TensorLike | None, count: int) -> Sequence[Shaped[Tensor, "_ _"] | None]:
    if logits is None:
        return [None] * count
    logits = logits if isinstance(logits, Tensor) else as_tensor(logits, "logits", state.device)
    if count == 1 and logits.shape == (state.batch_size, state.vocab_size):
        return [logits]
    if logits.shape != (expected := (state.batch_size, count, state.vocab_size)):
        raise DecodeError(f"`logits` must have scores for each token, {list(expected)}; got {list(logits.shape)}.")
    return logits.unbind(1)


def _append_column(
    state: State,
    tokens: Int[Tensor, "batch"],
    mask: Bool[Tensor, "batch"] | None,
    processed: Shaped[Tensor, "batch vocab"] | None,
) -> State:
    input_ids, new_ids, new_length, reason = _grow(state, tokens, mask)
    cache, record = state.cache, state.record
    if cache is not None and cache.pending is not None:
        cache = evolve(cache, pending=(*cache.pending, input_ids) if mask is None else None)
    if record.raw_logprobs is not None:
        record = _with_logprobs(state, input_ids, new_length > state.new_length, processed)
    grown = evolve(
        state, new_ids=new_ids, new_length=new_length, finish_reason=reason, record=record, logits=None, cache=cache
    )
    if state.stop is None:
        return grown
    met = check_result("`stop`", state.stop(grown), reason.shape, "bool").to(state.device)
    return evolve(grown, finish_reason=reason.maximum((met & (new_length > state.new_length)) * _STOP))


def _grow(
    state: State, tokens: Int[Tensor, "batch"], mask: Bool[Tensor, "batch"] | None
) -> tuple[Int[Tensor, "batch 1"], Int[Tensor, "batch _"], Int[Tensor, "batch"], Int[Tensor, "batch"]]:
    """The model's next input (0 where a row takes nothing), and the new `new_ids`, `new_length` and `finish_reason`."""
    if mask is None and (endings := host_array(state.endings)) is not None:
        # In most steps all rows are equally long and stay live, and the host can tell that cheaply.
        width, vocab_size = state.new_ids.shape[1], len(endings) - 1
        rows = (each.tolist() for each in (tokens, state.new_length, state.max_new_tokens, state.finish_reason))
        for token, length, budget, reason in zip(*rows, strict=True):
            if reason or length != width or length + 1 >= budget or not 0 <= token < vocab_size or endings.item(token):
                break
        else:
            column = torch.unsqueeze_copy(tokens, 1)
            return column, torch.cat([state.new_ids, column], 1), state.new_length.add(1), state.finish_reason
    live = ~state.finished if mask is None else ~state.finished & mask
    ending = state.endings[tokens.clamp(-1, state.vocab_size)]
    takes = live & (ending != _FAILED)
    new_ids = _write(state.new_ids, state.new_length, tokens.where(takes, state.pad), state.pad)
    new_length = state.new_length + takes
    ending = ending.maximum(new_length >= state.max_new_tokens)  # True is Finish.LENGTH
    return (tokens * takes)[:, None], new_ids, new_length, ending.where(live, state.finish_reason)


def _write(
    rows: Shaped[Tensor, "batch new"],
    length: Int[Tensor, "batch"],
    values: Shaped[Tensor, "batch"],
    filler: Shaped[Tensor, ""],
) -> Shaped[Tensor, "batch new+1"]:
    """Put each value after its row's last."""
    wider = torch.cat([rows, filler.expand(rows.shape[0], 1)], dim=1)
    scatter = wider.scatter if is_traced() else wider.scatter_
    return scatter(1, length[:, None], values[:, None])


def _with_logprobs(
    state: State,
    tokens: Int[Tensor, "batch 1"],
    takes: Bool[Tensor, "batch"],
    processed: Shaped[Tensor, "batch vocab"] | None,
) -> Record:
    def extended(
        past: Float[Tensor, "batch new"] | None, logits: Shaped[Tensor, "batch vocab"] | None
    ) -> Float[Tensor, "batch new+1"]:
        assert past is not None
        if logits is None:
            values = past.new_full(takes.shape, torch.nan)
        else:
            # A row that takes nothing may have no distribution, and its NaN would spoil a gradient.
            logits = logits.to(torch.promote_types(logits.dtype, past.dtype)).where(takes[:, None], 0)
            values = logits.log_softmax(-1).gather(1, tokens)[:, 0]
        return _write(past.to(values.dtype), state.new_length, values.where(takes, 0), values.new_zeros(()))

    record = state.record
    return evolve(
        record,
        raw_logprobs=extended(record.raw_logprobs, state.logits),
        processed_logprobs=extended(record.processed_logprobs, state.logits if processed is None else processed),
    )
