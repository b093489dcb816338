"""Add and take back tokens, without calling the model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from fdecode.core.convert import TensorLike, as_counts, as_integers, as_mask, as_tensor
from fdecode.core.errors import DecodeError
from fdecode.core.record import Record
from fdecode.core.shapes import first_columns
from fdecode.core.state import Finish, State, check_state, mark_sizes
from fdecode.core.tracing import host_array, is_readable, is_traced
from fdecode.core.tree import evolve

_FAILED, _STOP = int(Finish.FAILED), int(Finish.STOP)
_ONE = torch.ones((), dtype=torch.long, device="cpu")  # adding a Python number costs twice as much


def append(state: State, tokens: TensorLike, *, mask: TensorLike = None, logits: TensorLike = None) -> State:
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
    for (column, offered), processed in zip(columns, scores, strict=True):
        state = _append_column(state, column, offered, processed)
    if torch.compiler.is_compiling():
        mark_sizes(state)
    return state if mask is None else trimmed(state)


def as_columns(
    state: State, tokens: TensorLike, mask: TensorLike
) -> list[tuple[Int[Tensor, "batch"], Bool[Tensor, "batch"] | None]]:
    """Check the arguments of `append`, and split them into columns of tokens, each with its mask."""
    device = state.new_length.device
    if type(tokens) is not Tensor or tokens.dtype is not torch.int64 or tokens.device != device:
        tokens = as_integers(tokens, "tokens", device)
    if tokens.ndim not in (1, 2) or tokens.shape[0] != state.batch_size:
        raise DecodeError(
            f"`tokens` must be [batch] or [batch, n] for {state.batch_size} rows, got {list(tokens.shape)}."
        )
    if tokens.ndim == 1:
        return [(tokens, None if mask is None else as_mask(mask, "mask", tokens[None])[0])]
    masks = [None] * tokens.shape[1] if mask is None else as_mask(mask, "mask", tokens).unbind(1)
    return list(zip(tokens.unbind(1), masks, strict=True))


def _score_columns(state: State, logits: TensorLike, count: int) -> list[Any]:
    if logits is None:
        return [None] * count
    logits = logits if isinstance(logits, Tensor) else as_tensor(logits, "logits", state.new_length.device)
    if count == 1 and logits.shape == (state.batch_size, state.vocab_size):
        return [logits]
    if logits.shape != (expected := (state.batch_size, count, state.vocab_size)):
        raise DecodeError(
            f"`logits` must have a row of scores for each token, {list(expected)}; got {list(logits.shape)}."
        )
    return list(logits.unbind(1))


def _append_column(
    state: State,
    tokens: Int[Tensor, "batch"],
    offered: Bool[Tensor, "batch"] | None,
    processed: Shaped[Tensor, "batch vocab"] | None,
) -> State:
    if offered is None and _all_go_on(state, tokens):
        fed, takes, reason = torch.unsqueeze_copy(tokens, 1), None, state.finish_reason
        new_ids, new_length = torch.cat([state.new_ids, fed], 1), state.new_length + _ONE
    else:
        takes, new_length, reason = _outcome(state, tokens, offered)
        new_ids = _write(state.new_ids, state.new_length, tokens.where(takes, state.pad), state.pad)
        fed = (tokens * takes)[:, None]  # a valid id in every row
    cache = state.cache
    if cache is not None and cache.pending is not None:
        cache = evolve(cache, pending=(*cache.pending, fed) if offered is None else None)
    grown = evolve(state, new_ids=new_ids, new_length=new_length, finish_reason=reason, logits=None, cache=cache)
    if state.record.raw_logprobs is None and state.stop is None:
        return grown
    takes = new_length > state.new_length if takes is None else takes
    if state.record.raw_logprobs is not None:
        grown = evolve(grown, record=_with_logprobs(state, fed, takes, processed))
    return grown if state.stop is None else _stopped(grown, state.stop, takes)


def _all_go_on(state: State, tokens: Int[Tensor, "batch"]) -> bool:
    """Whether all rows are equally long and live, and stay live. Most steps are such, and the host can tell cheaply."""
    if (endings := host_array(state.endings)) is None:
        return False
    width, vocab_size = state.new_ids.shape[1], len(endings) - 1
    rows = (each.tolist() for each in (tokens, state.new_length, state.max_new_tokens, state.finish_reason))
    for token, length, budget, reason in zip(*rows, strict=True):
        if reason or length != width or length + 1 >= budget or not 0 <= token < vocab_size or endings.item(token):
            return False
    return True


def _outcome(
    state: State, tokens: Int[Tensor, "batch"], offered: Bool[Tensor, "batch"] | None
) -> tuple[Bool[Tensor, "batch"], Int[Tensor, "batch"], Int[Tensor, "batch"]]:
    """Which rows take their token, and then each row's length and `Finish`."""
    live = state.finish_reason.logical_not()
    live = live if offered is None else live & offered
    ending = state.endings[tokens.clamp(-1, state.vocab_size)]
    takes = live & (ending != _FAILED)
    new_length = state.new_length + takes
    ending = ending.maximum(new_length >= state.max_new_tokens)  # True is Finish.LENGTH
    return takes, new_length, ending.where(live, state.finish_reason)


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


def _stopped(state: State, stop: Callable[..., Any], took: Bool[Tensor, "batch"]) -> State:
    return evolve(state, finish_reason=state.finish_reason.maximum((ask_stop(stop, state) & took) * _STOP))


def ask_stop(stop: Callable[..., Any], state: State) -> Bool[Tensor, "batch"]:
    met = stop(state)
    if not isinstance(met, Tensor) or met.dtype != torch.bool or met.shape != state.new_length.shape:
        found = f"{met.dtype} of shape {list(met.shape)}" if isinstance(met, Tensor) else type(met).__name__
        raise DecodeError(f"`stop` must return a bool tensor of shape [{state.batch_size}], got {found}.")
    return met.to(state.new_length.device)


def rewind(state: State, n: TensorLike) -> State:
    """Take back each row's last `n` new tokens (an int, or one for each row), and reopen the rows that it shortens.

    >>> state = fd.append(fd.init(counter, [[0], [0]], max_new_tokens=3), [[1, 2, 3], [4, 5, 6]])
    >>> fd.completions(fd.rewind(state, [2, 0]))
    [[1], [4, 5, 6]]
    """
    check_state(state)
    n = as_counts(n, "n", state.batch_size, state.new_length.device)
    length = state.new_length - n
    if is_readable(length):
        if (length < 0).any():
            row = int(length.argmin())
            raise DecodeError(
                f"`n` asks to rewind {int(n[row])} tokens, but row {row} has only {int(state.new_length[row])} new "
                "ones. To change a prompt, use `fd.next_turn(..., whole=True)`."
            )
        if not n.any():
            return state
    kept = first_columns(length, state.new_ids.shape[1])
    shortened = evolve(
        state,
        new_ids=state.new_ids.where(kept, state.pad),
        new_length=length.clamp(min=0),
        finish_reason=state.finish_reason.where(n == 0, 0).where(length >= 0, _FAILED),
        record=map_logprobs(state.record, lambda logprobs: logprobs.where(kept, 0)),
        logits=None,
        cache=None if state.cache is None else state.cache.forget_after(state.prompt.length + length),
    )
    return trimmed(shortened)


def trimmed(state: State) -> State:
    """Without the columns of `new_ids` that no row uses."""
    if not is_readable(state.new_length) or not state.batch_size:
        return state
    width = int(state.new_length.max())
    record = map_logprobs(state.record, lambda logprobs: logprobs[:, :width])
    return evolve(state, new_ids=state.new_ids[:, :width], record=record)


def map_logprobs(record: Record, change: Callable[[Any], Any]) -> Record:
    if record.raw_logprobs is None:
        return record
    return evolve(
        record, raw_logprobs=change(record.raw_logprobs), processed_logprobs=change(record.processed_logprobs)
    )
