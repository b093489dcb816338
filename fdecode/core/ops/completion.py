"""Take the completions out of a state, put them back, or begin them later."""

from typing import TypeAlias

import torch
from jaxtyping import Int, Int32, Shaped
from torch import Tensor

from fdecode.core.base.convert import TensorLike, as_counts
from fdecode.core.base.errors import DecodeError, describe
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.shapes import common_prefix, first_columns, take_columns
from fdecode.core.base.tracing import on_host
from fdecode.core.ops.later_media import first_media
from fdecode.core.ops.noise import later_keys
from fdecode.core.ops.rewind import trim
from fdecode.core.ops.turns import first_as_prompt
from fdecode.core.state.embeds import embeds_at
from fdecode.core.state.per_token import ON_DEMAND, masked
from fdecode.core.state.record import Support, gathered, spread_out
from fdecode.core.state.routing import first_routes, overlaid
from fdecode.core.state.state import State, check_state, inserted_count
from fdecode.core.state.support import support_from

_OF_ROWS = ("new_ids", "new_length", "finish_reason")
_OF_RECORD = ("support", "routing")  # these have a layout of their own

Completion: TypeAlias = dict[str, Shaped[Tensor, "..."]]
"""What rows have generated, as batch-first tensors. Those with further axes may be padded at their ends."""


def completion_of(state: State) -> Completion:
    """The state's `new_ids`, `new_length`, `finish_reason`, and whatever it keeps beside each new token.

    >>> fd.extend.completion_of(fd.append(fd.init(counter, [[0]], max_new_tokens=2), [5]))
    {'new_ids': tensor([[5]]), 'new_length': tensor([1]), 'finish_reason': tensor([0])}
    """
    check_state(state)
    return {name: getattr(state, name) for name in _OF_ROWS} | spread_out(state.record) | _replayable(state)


def _replayable(state: State) -> Completion:
    own = zip(_OF_RECORD, (support_from(state), state.record.routing), strict=True)
    return {name: values for name, values in own if values is not None}


def _as_support(words: Int32[Tensor, "batch _"] | None) -> Support | None:
    return None if words is None else Support.of(words)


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
    rows = {name: tensor.shape[0] for name, tensor in completion.items() if name not in ON_DEMAND}
    names = (
        *_OF_ROWS,
        *state.record.per_token,
        *(name for name in _OF_RECORD if getattr(state.record, name) is not None),
    )
    expected = {name: state.batch_size for name in names if name not in ON_DEMAND}
    if rows != expected:
        raise DecodeError(f"`completion` must have these tensors with this many rows: {expected}; got {rows}.")
    ids, length, reason = (completion[name] for name in _OF_ROWS)
    mask = first_columns(length, ids.shape[1])
    per_token = {name: masked(values, mask) for name, values in completion.items() if name not in _OF_ROWS + _OF_RECORD}
    record = evolve(gathered(state.record, per_token), support=_as_support(completion.get("support")))
    new = evolve(state, new_ids=ids.where(mask, state.pad), new_length=length, record=record, logits=None)
    budget = state.max_new_tokens - inserted_count(state) + inserted_count(new)
    if on_host(length) and (length > budget).any():
        raise DecodeError("`completion` has more tokens than the `max_new_tokens` of `state` allows.")
    agreeing = state.prompt.length + _agreeing(state, new)
    if record.routing is not None:  # as with the cache, a row keeps its own for as long as the tokens agree
        given = first_routes(completion["routing"].clamp(min=0), new.length)
        new = evolve(new, record=evolve(record, routing=overlaid(given, first_routes(record.routing, agreeing))))
    cache = state.cache and state.cache.forget_after(agreeing)
    reason = reason.maximum(length >= budget)  # True is Finish.LENGTH
    return trim(
        evolve(
            new, prompt=first_media(state.prompt, agreeing), max_new_tokens=budget, finish_reason=reason, cache=cache
        )
    )


def _agreeing(old: State, new: State) -> Int[Tensor, "batch"]:
    """For how many new tokens the model would be given the same."""
    count = common_prefix(old.new_ids, new.new_ids, old.new_length.minimum(new.new_length))
    if old.record.embeds is None and new.record.embeds is None:
        return count
    index = old.prompt.length[:, None] + torch.arange(old.new_ids.shape[1], device=old.device)
    first, second = embeds_at(old, index), embeds_at(new, index)
    if first is None or second is None:
        some = first or second
        return count if some is None else (~some[1]).cumprod(1).sum(1).minimum(count)
    same = (first[1] == second[1]) & (~first[1] | (first[0] == second[0]).all(2))
    return same.cumprod(1).sum(1).minimum(count)


def completion_from(state: State, start: TensorLike) -> State:
    """The same rows, with their first `start` new tokens (an int, or one for each row) counted as prompt.

    Give it to a processor or a stop that should see only the later ones. Each row has the same tokens, logits, cache
    and room left. Where `start` is not 0 it has another random key, since its `new_length` counts from 0 again.

    >>> state = fd.append(fd.init(counter, [[0]], max_new_tokens=5), [[1, 2, 3]])
    >>> later = fd.extend.completion_from(state, 2)
    >>> later.ids.tolist(), later.new_ids.tolist(), later.max_new_tokens.tolist()
    ([[0, 1, 2, 3]], [[3]], [3])
    """
    check_state(state)
    start = as_counts(start, "start", state.batch_size, state.device)
    if on_host(start) and not start.any():
        return state
    length = state.new_length - start
    if on_host(length) and (length < 0).any():
        raise DecodeError(f"`start` is past the {int(state.new_length[length.argmin()])} new tokens of a row.")
    width = int(length.max()) if on_host(length) else state.new_ids.shape[1]
    columns, mask = start[:, None] + torch.arange(width, device=state.device), first_columns(length, width)
    per_token = {name: masked(take_columns(values, columns), mask) for name, values in spread_out(state.record).items()}
    return evolve(
        state,
        prompt=first_as_prompt(state, state.prompt.length + start),
        new_ids=take_columns(state.new_ids, columns).where(mask, state.pad),
        new_length=length,
        max_new_tokens=state.max_new_tokens - start,
        key=later_keys(state.key, start),
        record=evolve(gathered(state.record, per_token), support=_as_support(support_from(state, start))),
    )
