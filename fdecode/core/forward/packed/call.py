"""Make packed calls: plan them, run each batch, and give each state its logits, its record and its new table."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar, cast

import numpy as np
import torch
from jaxtyping import Float, Int, Int16, Shaped
from torch import Tensor

from fdecode.core.base.counts import note_call
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import autocast_type, host_array
from fdecode.core.base.transfers import mirrored, send
from fdecode.core.cache.cache import Cache
from fdecode.core.cache.checkpoints import CacheUnusable
from fdecode.core.cache.keyvalues import KeyValues, Store, in_one_store
from fdecode.core.cache.pool import Lease, Pool, pool_for
from fdecode.core.cache.slots import Index, Table
from fdecode.core.cache.tape import Tape
from fdecode.core.forward.packed.jobs import Job
from fdecode.core.forward.packed.planner import Plan
from fdecode.core.forward.packed.runner import Runner, runners_of
from fdecode.core.forward.rows import WHOLE, Chunk, Wanted
from fdecode.core.model.model import Capability, Head, Model
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.state.host import host_copies
from fdecode.core.state.record import of_layers
from fdecode.core.state.routing import with_routing
from fdecode.core.state.state import Result, State

T = TypeVar("T")


def run_packed(
    model: Model,
    capability: Capability,
    states: Sequence[State],
    version: WeightsVersion,
    wanted: Sequence[Wanted],
    chunk: Chunk,
    limit: int,
) -> tuple[list[Result], int]:
    """Each state's result, and how many tokens ran. A state that the `limit` cut short has no logits."""
    store, states = _in_one_store(model, states, version)
    with store.lease() as lease:
        plan = Plan(model, states, wanted, limit=limit)
        return run_plan(plan, capability, lease, version, chunk), plan.size


def run_plan(
    plan: Plan, capability: Capability, lease: Lease | Tape, version: WeightsVersion, chunk: Chunk
) -> list[Result]:
    """The `lease` must have been held since before the plan was made."""
    if stuck := [index for index, job in enumerate(plan.jobs) if job.reruns_block]:
        raise CacheUnusable(*stuck)
    model, logits, hidden, routing, row_of, ran = plan.model, [], [], [], {}, []
    runners = [runner for runner in runners_of(model, capability) if runner.refusal(plan) is None]
    recurrence = capability.packing.recurrence
    for places, batch in plan.batches(lease, chunk, recurs=recurrence is not None):
        note_call(len(places))
        if recurrence is not None:
            lease.store.tidy(coming=len(batch.segments))
        output = _first(runners, lambda runner, batch=batch: runner.run(batch))
        if recurrence is not None:
            plan.hand_on(batch, output.checkpoints)
            lease.store.checkpoints.keep(output.checkpoints, recurrence)
        for token in batch.kept:
            row_of[places[token]] = len(row_of)
        logits.append(output.logits)
        hidden.append(output.hidden_states)
        routing.append(output.routing)
        ran += places
    if recurrence is not None:
        for job in plan.jobs[plan.complete :]:
            job.reserve_checkpoints(lease.store.checkpoints)
        lease.store.tidy(ends_call=True)
    scores = _joined(logits) if row_of else torch.zeros(1, model.vocab_size, device=model.device)
    layers = [*zip(*hidden, strict=True)]
    results = []
    for index, job in enumerate(plan.jobs):
        state = evolve(job.state, cache=_cache(model, job, version))
        if job.records and any(row.places for row in job.rows):
            named = tuple(map(plan.layers.index, state.record.layers)) if plan.layers else state.record.layers
            state = _with_hidden_states(state, job, ran, of_layers(layers, named))
        if "experts" in state.record.kinds and any(row.places for row in job.rows):
            state = _with_routing(state, job, ran, routing)
        rows = [[row_of.get(place, 0) for place in row.places_of(row.wanted)] for row in job.rows]
        if index >= plan.complete:
            results.append(Result(None, state))
        elif job.wanted is None:
            results.append(Result(_take(scores, [last for (last,) in rows]), state))
        else:
            results.append(Result(scores, state, torch.tensor(rows, device="cpu")))
    return results


def run_to_head(
    model: Model,
    capability: Capability,
    state: State,
    version: WeightsVersion,
    wanted: Int[Tensor, "batch wanted"],
    ends: list[int],
) -> tuple[Head, Int[Tensor, "batch wanted"]]:
    """One pass over what the state lacks, keeping no cache. Also returns where in its result each wanted token is."""
    store, states = (None, [state]) if state.cache is None else _in_one_store(model, [state], version)

    def run(runner: Runner) -> tuple[Head, Int[Tensor, "batch wanted"]] | None:
        with (store or (Tape(keeps=False) if runner.differentiable else Pool())).lease() as lease:
            if runner.refusal(plan := Plan(model, states, [wanted], ends=ends)) is not None:
                return None
            ((_, batch),) = plan.batches(lease, WHOLE, recurs=capability.packing.recurrence is not None)
            if (head := runner.run_to_head(batch)) is None:
                return None
            note_call(plan.size)
            return head, send(np.array([row.places_of(row.wanted) for row in plan.jobs[0].rows]), wanted.device)

    return _first(runners_of(model, capability), run)


def _first(runners: Sequence[Runner], run: Callable[[Runner], T | None]) -> T:
    for runner in runners:
        if (output := run(runner)) is not None:
            return output
    raise AssertionError("the module's own code runs every batch")


def pool_key(model: Model, version: WeightsVersion) -> Hashable:
    weights = version.identity, version.updates, version.held, version.switches
    return weights, autocast_type(model.device), model.weights.placement()


def _in_one_store(model: Model, states: Sequence[State], version: WeightsVersion) -> tuple[Store, list[State]]:
    kvs = {at: known.cache.selected_kv() for at, known in enumerate(host_copies(states)) if known.cache is not None}
    store, moved = in_one_store(cast(list[KeyValues], [*kvs.values()]), lambda: pool_for(pool_key(model, version)))
    states = list(states)
    for at, kv in zip(kvs, moved, strict=True):
        if (cache := states[at].cache) is not None and kv is not cache.kv:
            states[at] = evolve(states[at], cache=evolve(cache, kv=kv, rows=None))
    return store, states


def _cache(model: Model, job: Job, version: WeightsVersion) -> Cache | None:
    assert job.kv is not None
    if not any(lengths := [len(row.slots) for row in job.rows]):
        return None
    (mask := np.empty(job.kv.table.shape, bool)).fill(True)
    for row, padding in enumerate(job.paddings):
        if padding:
            mask[row, :padding] = False
    mask, cached = mirrored(mask, device := job.state.device), mirrored(np.array(lengths), device)
    pending = () if lengths == job.lengths else None
    return Cache(job.kv, mask, cached, pending, version, model.signature.left_padding, model.differentiable)


def _with_hidden_states(
    state: State, job: Job, ran: list[int], layers: Sequence[Sequence[Float[Tensor, "..."]]]
) -> State:
    """They are laid out as a padded call would have them: a prefill's padding is on the left."""
    index = job.index(with_reruns=False)
    if job.state.cache is None:
        index = index + np.array([[len(row.ids)] for row in job.rows]) - index.shape[1]
    tokens, positions = _tokens_at(job, index, ran)
    hidden = tuple(_laid_out(calls, tokens, positions.shape) for calls in layers)
    return evolve(state, record=evolve(state.record, hidden_states=hidden, positions=positions))


def _with_routing(state: State, job: Job, ran: list[int], calls: Sequence[Int16[Tensor, "_ _ _"]]) -> State:
    tokens, positions = _tokens_at(job, job.index(), ran)
    own = _take(_joined(calls), tokens).unflatten(0, positions.shape)
    return evolve(state, record=with_routing(state.record, max(job.lengths), positions, own))


def _tokens_at(job: Job, index: Table, ran: list[int]) -> tuple[list[int], Int[Tensor, "batch n"]]:
    """Where among all that `ran` each row's tokens at `index` are, and `index` with -1 for those that did not run."""
    places = np.array([row.places_of(own) for row, own in zip(job.rows, index.tolist(), strict=True)])
    return np.argsort(ran)[places].ravel().tolist(), send(np.where(places >= 0, index, -1), job.state.device)


def _laid_out(parts: Sequence[Float[Tensor, "..."]], tokens: list[int], shape: Sequence[int]) -> Float[Tensor, "..."]:
    """One layer's hidden states. A model with several residual streams may have those on an axis before the batch."""
    if len(parts[0]) > 1:
        return torch.stack([_laid_out(streams, tokens, shape) for streams in zip(*parts, strict=True)])
    return _take(_joined([part[0] for part in parts]), tokens).unflatten(0, shape)


def _take(tensor: Shaped[Tensor, "_ *rest"], rows: list[int]) -> Shaped[Tensor, "_ *rest"]:
    if len(rows) < tensor.shape[0] and (values := host_array(tensor)) is not None:
        return torch.from_numpy(values[rows])  # torch would wake its threads for each state
    return Index(rows).select(tensor)


def _joined(parts: Sequence[Shaped[Tensor, "_ *rest"]]) -> Shaped[Tensor, "_ *rest"]:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))
