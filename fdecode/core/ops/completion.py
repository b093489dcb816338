"""Take the completions out of a state and put them back, for searches that set results aside."""

from typing import TypeAlias

from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.base.errors import DecodeError, describe
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.shapes import common_prefix, first_columns
from fdecode.core.base.tracing import on_host
from fdecode.core.ops.rewind import trim
from fdecode.core.state.record import RECORD_FIELDS
from fdecode.core.state.state import State, check_state

Completion: TypeAlias = dict[str, Shaped[Tensor, "..."]]
"""What rows have generated, as batch-first tensors. Those with a second axis have a column for each new token."""


def completion_of(state: State) -> Completion:
    """The state's `new_ids`, `new_length`, `finish_reason`, and whatever it records for each new token.

    >>> fd.extend.completion_of(fd.append(fd.init(counter, [[0]], max_new_tokens=2), [5]))
    {'new_ids': tensor([[5]]), 'new_length': tensor([1]), 'finish_reason': tensor([0])}
    """
    check_state(state)
    completion = {"new_ids": state.new_ids, "new_length": state.new_length, "finish_reason": state.finish_reason}
    logprobs = {name: getattr(state.record, name) for name in RECORD_FIELDS["logprobs"]}
    return completion if state.record.raw_logprobs is None else completion | logprobs


def with_completion(state: State, completion: Completion) -> State:
    """The state with these completions, which came from rows with the same prompts, in place of its own.

    It meets no eos or stop, since the completions say how they ended. Columns past a row's `new_length` are ignored,
    and each row keeps its cache for as long as the old and the new tokens agree.

    >>> start = fd.init(counter, [[0]], max_new_tokens=2)
    >>> kept = fd.extend.completion_of(fd.append(start, [[5, 6]]))
    >>> fd.extend.with_completion(start, kept).ids.tolist()
    [[0, 5, 6]]
    """
    check_state(state)
    if not isinstance(completion, dict):
        raise DecodeError(f"`completion` must come from `fd.extend.completion_of`, got {describe(completion)}.")
    rows = {name: tensor.shape[0] for name, tensor in completion.items()}
    if rows != (expected := dict.fromkeys(completion_of(state), state.batch_size)):
        raise DecodeError(f"`completion` must have these tensors with this many rows: {expected}; got {rows}.")
    ids, length, cache = completion["new_ids"], completion["new_length"], state.cache
    if on_host(length) and (length > state.max_new_tokens).any():
        raise DecodeError("`completion` has more tokens than the `max_new_tokens` of `state` allows.")
    reason = completion["finish_reason"].maximum(length >= state.max_new_tokens)  # True is Finish.LENGTH
    mask = first_columns(length, ids.shape[1])
    if cache is not None:
        kept = common_prefix(state.new_ids, ids, state.new_length.minimum(length))
        cache = cache.forget_after(state.prompt.length + kept)
    logprobs = {name: completion[name].where(mask, 0) for name in RECORD_FIELDS["logprobs"] if name in completion}
    state = evolve(state, new_ids=ids.where(mask, state.pad), new_length=length, logits=None, cache=cache)
    return trim(evolve(state, finish_reason=reason, record=evolve(state.record, **logprobs)))
