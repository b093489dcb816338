"""Activated adapters, which act on a row from the last occurrence of their invocation tokens on."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.base.pytrees import evolve
from fdecode.core.base.shapes import align_left
from fdecode.core.base.tracing import require_values
from fdecode.core.cache.cache import UNLIMITED
from fdecode.core.model.model import Model
from fdecode.core.ops.turns import first_tokens
from fdecode.core.state.state import State


def adapted_from(model: Model, state: State) -> Int[Tensor, "batch"] | None:
    """The index at which each row's adapter is switched on, if any row has such an adapter."""
    if not any(invocations := _invocations(model, state)):
        return None
    require_values(state.new_length, "An activated adapter")
    rows, starts = align_left(state.ids, state.mask), torch.full_like(state.new_length, UNLIMITED)
    for index, (tokens, length) in enumerate(zip(invocations, state.length.tolist(), strict=True)):
        if 0 < len(tokens) <= length:
            found = (rows[index, :length].unfold(0, len(tokens), 1) == rows.new_tensor(tokens)).all(1).nonzero()
            starts[index] = found[-1, 0] if len(found) else UNLIMITED
    return starts


def _invocations(model: Model, state: State) -> Sequence[Sequence[int]]:
    adapters = model.parts.adapters
    return () if adapters is None else adapters.invocations(state.prompt.inputs.get("adapter_names"), state.batch_size)


def scoring_passes(
    model: Model, state: State, index: Int[Tensor, "batch n"], left: Bool[Tensor, "batch n"]
) -> Iterator[tuple[State, Bool[Tensor, "batch n"]]]:
    """The rows to run, and which of the tokens `left` they score. A token comes before any later invocation acts."""
    while (starts := adapted_from(model, state)) is not None:
        lengths = starts.new_tensor(list(map(len, _invocations(model, state))))
        ends = (starts + lengths).where(starts < UNLIMITED, 0)
        if not (earlier := left & (index < ends[:, None])).any():
            break
        if (later := left & ~earlier).any():
            yield state, later
        state, left = first_tokens(state, (ends - 1).where(earlier.any(1), state.length)), earlier
    yield state, left


def without_stale_tokens(state: State, starts: Int[Tensor, "batch"] | None) -> State:
    """The state without the cached tokens on which the adapter acted and now does not, or the reverse."""
    cache = state.cache
    if cache is None or starts is None:
        return state
    old, new = cache.switched_on().minimum(cache.cached_length), starts.minimum(cache.cached_length)
    if torch.equal(old, new):
        return state
    return evolve(state, cache=cache.forget_after(cache.cached_length.where(old == new, old.minimum(new))))
