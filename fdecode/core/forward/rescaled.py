"""Models whose RoPE is rescaled past some length. They choose its frequencies by the highest position in a call.

A row must get what it gets alone and uncached, so each has a *scale*: 0 up to that length, and beyond it a number for
its frequencies. Only rows of one scale share a call, and a cache that was computed at another scale is not used.
"""

from collections.abc import Callable, Iterator

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import is_readable, require_values
from fdecode.core.forward.rows import run_apart
from fdecode.core.model.model import Model, leaves_of
from fdecode.core.state.host import host_copy
from fdecode.core.state.state import Result, State


def scales_at(model: Model, state: State, length: Int[Tensor, "batch n"]) -> Int[Tensor, "batch n"] | None:
    """The scale of each row when it has so many tokens. None if all are 0."""
    if not (rules := [each.parts.rescaling for each in leaves_of(model) if each.parts.rescaling]):
        return None
    if not is_readable(length) and state.ids.shape[1] <= min(rule.after for rule in rules):
        return None
    require_values(length, "A RoPE that is rescaled for long rows")
    if state.prompt.positions is not None:
        length = state.prompt.positions_of(length - 1).amax(2) + 1
    scales = torch.stack([(length > rule.after) * (length if rule.by_length else 1) for rule in rules]).sum(0)
    return scales if scales.any() else None


def is_rescaled(model: Model, state: State) -> bool:
    """Whether any of its rows, or of their caches, has a scale above 0."""
    if model.parts.rescaling is None:
        return False
    known = host_copy(state)
    has_rescaled_cache = state.cache is not None and state.cache.rope_scale is not None
    return has_rescaled_cache or scales_at(model, known, known.length[:, None]) is not None


def run_by_scale(
    run: Callable[[State, Int[Tensor, "_ _"] | None, bool], Result],
    model: Model,
    state: State,
    wanted: Int[Tensor, "batch wanted"] | None,
) -> Result:
    """Run the rows of each scale together. `run` is also told whether their scale is above 0."""
    if not is_rescaled(model, state):
        return run(state, wanted, False)
    require_values(state.new_length, "A RoPE that is rescaled for long rows")
    found = scales_at(model, state, state.length[:, None])
    scales = torch.zeros_like(state.length) if found is None else found[:, 0]
    groups: dict[int, list[int]] = {}
    for row, scale in enumerate(scales.tolist()):
        groups.setdefault(scale, []).append(row)
    if len(groups) > 1:
        return run_apart(lambda *rows: run_by_scale(run, model, *rows), state, list(groups.values()), wanted)
    (scale,) = groups
    if (cache := state.cache) is not None and not (is_good := cache.scales() == scale).all():
        state = evolve(state, cache=cache.forget_after(state.length * is_good) if is_good.any() else None)
    logits, state, _ = run(state, wanted, scale > 0)
    return Result(
        logits, evolve(state, cache=state.cache and evolve(state.cache, rope_scale=scales if scale else None))
    )


def tokens_by_scale(
    model: Model, state: State, length: Int[Tensor, "batch n"], mask: Bool[Tensor, "batch n"]
) -> Iterator[Bool[Tensor, "batch n"]]:
    """The tokens of `mask` at each scale, if each is scored when its row has that `length`."""
    scales = scales_at(model, state, length.where(mask, 1))
    yield from [mask] if scales is None else (mask & (scales == scale) for scale in scales[mask].unique())
