"""Give each member of a combined model its own view of a state, and make one state of their results."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fdecode.core.base.errors import DecodeError, check_result
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.shapes import last_columns
from fdecode.core.base.tracing import on_host
from fdecode.core.cache.cache import Cache
from fdecode.core.cache.members import MemberCaches
from fdecode.core.forward.activated import adapted_from
from fdecode.core.forward.model_inputs import as_logits
from fdecode.core.model.model import Model
from fdecode.core.model.weights import WeightsVersion, without_readings
from fdecode.core.state.record import only_inputs, without_replay
from fdecode.core.state.state import State


class Member(NamedTuple):
    model: Model
    state: State
    version: WeightsVersion


def members_of(model: Model, state: State, version: WeightsVersion) -> list[Member]:
    """Each member with its own cache and encoder outputs. Only the first records, or replays experts."""
    assert model.parts.combination is not None
    members, caches, encoder = [], _member_caches(state.cache), state.prompt.encoder
    for index, (member, own) in enumerate(zip(model.parts.combination.models, version.members, strict=True)):
        if adapted_from(member, state) is not None:
            raise DecodeError("`fd.combine` cannot serve a model with an activated LoRA. Switch to another adapter.")
        prompt, record = state.prompt, without_replay(only_inputs(state.record)) if index else state.record
        # Outputs that the user gave serve every member, and each encodes again in place of another model's.
        if encoder is not None and encoder.version is not None and encoder.version.matches(version):
            prompt = evolve(prompt, encoder=evolve(encoder, outputs=encoder.outputs[index], version=own))
        members.append(Member(member, evolve(state, prompt=prompt, record=record, cache=caches.get(index)), own))
    return members


def _member_caches(cache: Cache | None) -> dict[int, Cache]:
    """Each one, told of the tokens that were appended or taken back since its last call."""
    if cache is None or not isinstance(kv := cache.selected_kv(), MemberCaches):
        return {}
    return {
        index: each.forget_after(cache.cached_length)
        if each.pending is None or cache.pending is None
        else evolve(each, pending=cache.pending)
        for index, each in kv.caches.items()
    }


def with_members(model: Model, state: State, version: WeightsVersion, ran: Sequence[State]) -> State:
    """The state with the caches of its members' states, and the first one's record."""
    caches, cache = {index: each.cache for index, each in enumerate(ran) if each.cache is not None}, None
    if caches:
        length = torch.stack([each.cached_length for each in caches.values()]).amax(0)
        width = max(1, *length.tolist()) if on_host(length) else state.ids.shape[1]
        pending = () if all(each.pending is not None and not each.pending for each in caches.values()) else None
        own = tuple(caches[index].version if index in caches else each for index, each in enumerate(version.members))
        kv, mask = MemberCaches(caches, length), last_columns(length, width)
        # torch 2.11 cannot compile `_replace`.
        version = without_readings(version.identity, adapters=version.adapters, members=own, rules=version.rules)
        cache = Cache(kv, mask, length, pending, version, True, model.differentiable)
    return evolve(state, cache=cache, record=ran[0].record)


def combined_logits(model: Model, logits: Sequence[Float[Tensor, "*places vocab"]]) -> Float[Tensor, "*places vocab"]:
    assert model.parts.combination is not None
    flat = [each.flatten(0, -2) for each in logits]
    result = check_result("The `rule` of `fd.combine`", model.parts.combination.rule(*flat), flat[0].shape, "float")
    return as_logits(model, result).reshape(logits[0].shape)
