"""Choose the kind of call for each state, and make the calls."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeVar

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.cuda import cuda_of
from fdecode.core.base.errors import DecodeError
from fdecode.core.base.memory import clear_if_out_of_memory
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import is_traced, transforms, with_grad
from fdecode.core.cache.cache import UNLIMITED
from fdecode.core.cache.checkpoints import CacheUnusable
from fdecode.core.cache.pool import note_owner
from fdecode.core.forward.blocks import blocks_of, run_blocks
from fdecode.core.forward.capability import (
    capability_of,
    check_traceable,
    is_packed,
    lacks_block,
    quick_operators,
    serving,
)
from fdecode.core.forward.encoder import ensure_encoded
from fdecode.core.forward.located import located
from fdecode.core.forward.members import combined_logits, members_of, with_members
from fdecode.core.forward.packed.call import run_packed
from fdecode.core.forward.packed.planner import Plan
from fdecode.core.forward.padded.call import run_padded
from fdecode.core.forward.padded.chunks import padded_tokens, run_in_chunks, run_part
from fdecode.core.forward.rescaled import is_rescaled, run_by_scale
from fdecode.core.forward.rows import WHOLE, Chunk, Wanted
from fdecode.core.model.model import Batching, Capability, Model
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.state.host import host_copy
from fdecode.core.state.identity import kinds_of_input
from fdecode.core.state.state import Result, State

T = TypeVar("T")

_DEFAULT_CHUNK = Chunk(512, by_row=True)
_GPU_CHUNK = Chunk(8192, by_row=False)  # for a packed call: enough to keep a GPU busy, in under 1 GB on a model of 8B


def run_model(
    model: Model,
    states: Sequence[State],
    version: WeightsVersion,
    wanted: Sequence[Wanted] | None = None,
    chunk: int | None = None,
    limit: int = UNLIMITED,
) -> list[Result]:
    """Run the states up to their `wanted` tokens (their last, if None), in order, until `limit` tokens have run."""
    wanted = wanted or [None] * len(states)
    with clear_if_out_of_memory():
        ran = in_grad_mode(model, lambda: _run(serving(model, states, version), states, version, wanted, chunk, limit))
    return list(map(still_kept, states, ran))


def still_kept(before: State, result: Result) -> Result:
    """What a call adds to a cache from `keep_cache` depends on that, and so may not be lent either."""
    if before.cache is None or before.cache.is_kept is None or (cache := result.state.cache) is None:
        return result
    return result._replace(state=evolve(result.state, cache=evolve(cache, is_kept=before.cache.is_kept)))


def in_grad_mode(model: Model, run: Callable[[], T]) -> T:
    """Make model calls, which build a graph only if the model is differentiable."""
    if is_traced():
        check_traceable(model)
        if not model.differentiable and "Grad" in transforms() and torch.is_grad_enabled():
            raise DecodeError(
                "`forward` builds no graph for this model, so its gradient would be zero. Wrap it with "
                "`differentiable=True`, or decode under `torch.no_grad()` and score with `fd.token_logprobs`."
            )
    return with_grad(model.differentiable, run)


def _run(
    model: Model,
    states: Sequence[State],
    version: WeightsVersion,
    wanted: Sequence[Wanted],
    chunk: int | None,
    limit: int,
) -> list[Result]:
    states = [ensure_encoded(model, state, version) if state.cache is None else state for state in states]
    if model.parts.combination is not None:
        return _run_members(model, states, version, wanted, chunk, limit)
    states = [located(model, state) if state.prompt.media else state for state in states]
    capability, results, left = capability_of(model), [Result(None, state) for state in states], limit
    groups: dict[tuple[bool, Hashable], list[int]] = {}  # states that are not packed each run alone
    for index, state in enumerate(states):
        packs = _packs(capability, state) and not is_rescaled(model, state)
        groups.setdefault((packs, kinds_of_input(state) if packs else index), []).append(index)
        _check_room(state, limit, packs=packs)
    for (packs, _), group in groups.items():
        own, asked = [states[index] for index in group], [wanted[index] for index in group]
        _try_new_hooks(model, own, version)
        if packs:
            try:
                size = _chunk_for(capability, own, chunk, limit, packs)
                done, ran = run_packed(model, capability, own, version, asked, size, left)
            except CacheUnusable as error:  # nothing has run yet
                own = [evolve(state, cache=None) if at in error.args else state for at, state in enumerate(own)]
                if left < limit:  # those states wait until they go first
                    done, ran = [Result(None, state) for state in own], 0
                else:
                    done, ran = _run(model, own, version, asked, chunk, limit), left
        elif blocks := blocks_of(model, capability, own[0], asked[0]):
            if (ran := blocks.tokens) > left and left < limit:
                continue
            with quick_operators(model, capability):
                result = run_blocks(model, own[0], version, blocks)
                if result.logits is None and (limit == UNLIMITED or lacks_block(result.state)):
                    result = _run_alone(model, version, capability, chunk, result.state, asked[0], False)
            done = [result]
        elif limit < UNLIMITED and not is_rescaled(model, own[0]):
            with quick_operators(model, capability):
                done, ran = run_part(model, own[0], version, left, must_advance=left == limit)
        else:
            ran = padded_tokens(own[0]) if limit < UNLIMITED else 0
            if ran > left and left < limit:  # a rescaled row cannot be cut, so it waits until it goes first
                continue
            with quick_operators(model, capability):
                done = [run_by_scale(partial(_run_alone, model, version, capability, chunk), model, own[0], asked[0])]
        for index, state, result in zip(group, own, done, strict=True):
            if state.cache is not None and version.hooks:  # a new one may just have steered
                state.cache.check_weights(version)
            if state.cache is None and result.state.cache is not None and not is_traced():
                note_owner(result.state.cache.kv.stores(), version.identity)
            results[index] = result
        if limit < UNLIMITED and (left := left - ran) <= 0:
            break
    return results


def _packs(capability: Capability, state: State) -> bool:
    """Finished rows make no packed call, but other ranks may be waiting for one."""
    return is_packed(capability, state) and not (capability.lockstep and host_copy(state).finished.all())


def _run_alone(
    model: Model,
    version: WeightsVersion,
    capability: Capability,
    size: int | None,
    state: State,
    wanted: Int[Tensor, "batch wanted"] | None,
    is_scaled: bool,
) -> Result:
    """Rows of a RoPE that `is_scaled` are never cut into chunks, since the first would look short to the model."""
    packs = _packs(capability, state)
    chunk = WHOLE if is_scaled else _chunk_for(capability, [state], size, UNLIMITED, packs)
    if packs:
        try:
            return run_packed(model, capability, [state], version, [wanted], chunk, UNLIMITED)[0][0].by_row()
        except CacheUnusable:
            return run_padded(model, evolve(state, cache=None), version, wanted)
    if not chunk.by_row:
        return run_in_chunks(model, state, version, chunk)
    # Inputs that are not tensors may have an entry for each row, and media may have to run together.
    is_plain = not state.prompt.options and not state.prompt.media and not state.record.keeps_activations
    if wanted is None and is_plain and capability.batching >= Batching.ROWS and not capability.lockstep:
        return run_in_chunks(model, state, version, chunk if capability.batching >= Batching.CHUNKS else WHOLE)
    return run_padded(model, state, version, wanted)


def _run_members(
    model: Model,
    states: Sequence[State],
    version: WeightsVersion,
    wanted: Sequence[Wanted],
    chunk: int | None,
    limit: int,
) -> list[Result]:
    """Each member has the whole limit. All take the states in one order, so the first always gets nearer to done."""
    views = zip(*[members_of(model, state, version) for state in states], strict=True)
    ran = [run_model(own[0].model, [each.state for each in own], own[0].version, wanted, chunk, limit) for own in views]
    results = []
    for state, *members in zip(states, *ran, strict=True):
        logits = [own for own, _, _ in map(Result.by_row, members) if own is not None]
        combined = combined_logits(model, logits) if len(logits) == len(members) else None
        results.append(Result(combined, with_members(model, state, version, [each.state for each in members])))
    return results


def missing_tokens(model: Model, state: State, version: WeightsVersion) -> int:
    """How many tokens must run before the state has its logits, padding included."""
    if model.parts.combination is not None:
        return sum(missing_tokens(*member) for member in members_of(model, state, version))
    packs = is_packed(capability_of(model), state)
    return Plan(model, [state]).size if packs else padded_tokens(state)


def _chunk_for(capability: Capability, states: Sequence[State], size: int | None, limit: int, packs: bool) -> Chunk:
    """By default there are no chunks if they would change the record, nor for a tape, which takes tokens in order."""
    if size is not None:
        return Chunk(size, by_row=False)
    if capability.lockstep:
        return WHOLE
    if (recurrence := capability.packing.recurrence) is not None and not recurrence.resumes:
        return WHOLE  # a second chunk would have to go token by token
    records = any(each.record.keeps_activations and not (packs and each.record.layers) for each in states)
    is_whole = limit < UNLIMITED or torch.is_grad_enabled() or records
    return WHOLE if is_whole else _GPU_CHUNK if packs and cuda_of(states[0].device) else _DEFAULT_CHUNK


def _check_room(state: State, limit: int, *, packs: bool) -> None:
    if state.batch_size <= limit:
        return
    skips_finished = packs and "hidden_states" not in state.record.kinds
    if (rows := int((~host_copy(state).finished).sum()) if skips_finished else state.batch_size) > limit:
        raise DecodeError(
            f"`max_tokens` is {limit}, but a state has {rows} rows, which get their logits in one call. Raise it, or "
            "split the state with `fd.select_rows`."
        )


def _try_new_hooks(model: Model, states: Sequence[State], version: WeightsVersion) -> None:
    """A hook that is newer than a cache may act only on a prompt or a vision tower, so it is shown the whole rows."""
    for state in states if version.hooks else ():
        if state.cache is not None and state.cache.version.lacks_hooks_of(version):
            _run(model, [evolve(state, cache=None)], version, [None], None, UNLIMITED)
