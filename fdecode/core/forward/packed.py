"""Run packed calls, and give each state its logits, its record and its new table."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import is_traced
from fdecode.core.base.transfers import fetch, mirrored, send
from fdecode.core.cache.cache import Cache
from fdecode.core.cache.keyvalues import KeyValues, Store, in_one_store
from fdecode.core.cache.layout import Numbers
from fdecode.core.cache.pool import index_unless_all
from fdecode.core.forward.dense import as_logits
from fdecode.core.forward.fast_step import FastStep
from fdecode.core.forward.packed_calls import Chunk, PackedCall, PackedCalls
from fdecode.core.forward.packing import Job, PackedRow, job_for
from fdecode.core.model.model import Model, Recorded
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.state.host import host_copies, host_copy
from fdecode.core.state.state import State

_DEFAULT_CHUNK = Chunk(512)


class Result(NamedTuple):
    logits: Float[Tensor, "batch wanted vocab"]  # of no meaning where a wanted token did not run
    state: State


def is_packable(state: State) -> bool:
    """Whether all that the state gives the model belongs to single tokens, but for what it has cached."""
    prompt, cache = state.prompt, state.cache
    if is_traced() or prompt.inputs or prompt.options or prompt.encoder or "attentions" in state.record.kinds:
        return False
    if any(media.masks for media in prompt.media):
        return False
    if prompt.block_length is not None:
        known = host_copy(state)
        reused = 0 if known.cache is None else known.cache.cached_length.minimum(known.length - 1)
        if (fetch(prompt.block_length) > reused).any():
            return False
    return cache is None or isinstance(cache.kv, KeyValues)


def default_chunk(states: Sequence[State]) -> Chunk:
    """There are no chunks if they would change the record."""
    return Chunk() if any(state.record.keeps_activations for state in states) else _DEFAULT_CHUNK


def open_jobs(
    model: Model, states: Sequence[State], version: WeightsVersion, wanted: Int[Tensor, "batch wanted"] | None = None
) -> tuple[Store, list[Job]]:
    known = host_copies(states, wanted)
    kvs = [state.cache and state.cache.selected_kv() for state in known]
    store, moved = in_one_store([kv for kv in kvs if isinstance(kv, KeyValues)], _pool_key(model, version))
    moved.reverse()
    parts = zip(states, known, kvs, strict=True)
    return store, [job_for(state, copy, kv and moved.pop(), wanted) for state, copy, kv in parts]


def _pool_key(model: Model, version: WeightsVersion) -> Hashable:
    return (
        (version.identity, version.updates, version.held, version.switches),
        autocast_type(model),
        model.weights.placement(),
    )


def autocast_type(model: Model) -> torch.dtype | None:
    kind = model.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def run_packed(
    model: Model, store: Store, rows: Sequence[PackedRow], version: WeightsVersion, chunk: Chunk
) -> list[Result]:
    """The result of each of the rows' jobs, in order."""
    packed = PackedCalls(model, store, rows)
    wanted = {job: packed.places_of(job, job.wanted) for job in packed.rows}
    is_wanted = np.zeros(len(packed.written) + 1, bool)  # the last entry is for -1, which is no place
    for places in wanted.values():
        is_wanted[places] = True
    records = any("hidden_states" in job.state.record.kinds for job in wanted)
    logits, hidden, count, row_of = [], [], 0, np.zeros(len(is_wanted), np.int64)
    for call in packed.calls(chunk):
        kept = is_wanted[call.places].nonzero()[0]
        scores, recorded = _run(model, call, kept, packed.fast_step, records=records)
        row_of[call.places[kept]] = np.arange(count, count := count + len(kept))
        logits.append(scores)
        hidden.append((call.places, recorded.get("hidden_states", ())))
    scores = _joined(logits) if count else torch.zeros(1, model.vocab_size, device=model.device)
    results = []
    for job, places in wanted.items():
        state = evolve(job.state, cache=_cache(model, job, packed.tables[job], version))
        if "hidden_states" in state.record.kinds and any(len(row.places) for row in packed.rows[job]):
            state = _with_hidden_states(state, job, packed, hidden)
        results.append(Result(_take(scores, row_of[places]), state))
    return results


def _run(
    model: Model, call: PackedCall, kept: Numbers, step: FastStep | None, *, records: bool
) -> tuple[Float[Tensor, "kept vocab"], Recorded]:
    if step is not None and (given := call.for_step()) and (logits := step(*given, kept)) is not None:
        return logits, {}
    flags: dict[str, object] = {"output_hidden_states": True} if records else {}
    if "logits_to_keep" in model.signature:
        are_last = not len(kept) or kept[0] == len(call.places) - len(kept)
        flags["logits_to_keep"] = max(1, len(kept)) if are_last else mirrored(kept, model.device)
        kept = np.arange(len(kept))
    logits, _, recorded = call.run(model, **flags)
    return as_logits(model, _take(logits[0], kept)), recorded


def _cache(model: Model, job: Job, kv: KeyValues, version: WeightsVersion) -> Cache | None:
    mask, lengths = kv.table > 0, np.count_nonzero(kv.table, axis=1)
    if not lengths.any():
        return None
    pending = () if lengths.tolist() == job.length else None
    mask, lengths = (mirrored(each, job.state.device) for each in (mask, lengths))
    return Cache(kv, mask, lengths, pending, version, model.signature.left_padding, model.differentiable)


def _with_hidden_states(
    state: State, job: Job, packed: PackedCalls, calls: Sequence[tuple[Numbers, Sequence[Float[Tensor, "1 _ _"]]]]
) -> State:
    """They are laid out as a `[batch, n]` call would have them: a prefill's padding is on the left."""
    index = job.index
    if job.state.cache is None:
        index = index + np.array(job.end)[:, None] - job.query
    places = packed.places_of(job, index)
    rows = np.concatenate([ran for ran, _ in calls]).argsort()[places]
    layers = zip(*(hidden for _, hidden in calls), strict=True)
    hidden = tuple(_take(_joined([part[0] for part in parts]), rows) for parts in layers)
    positions = send(np.where(places >= 0, index, -1), state.device)
    return evolve(state, record=evolve(state.record, hidden_states=hidden, positions=positions))


def _take(tensor: Shaped[Tensor, "_ width"], rows: Int[np.ndarray, "*shape"]) -> Shaped[Tensor, "*shape width"]:
    if (index := index_unless_all(rows.ravel(), len(tensor), tensor.device)) is not None:
        tensor = tensor.index_select(0, index)
    return tensor if rows.ndim == 1 else tensor.unflatten(0, rows.shape)


def _joined(parts: Sequence[Shaped[Tensor, "_ *rest"]]) -> Shaped[Tensor, "_ *rest"]:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))
