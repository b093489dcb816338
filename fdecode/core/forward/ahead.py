"""Queue a decode step on the GPU while the one before it still runs, so that the GPU never waits for Python.

A call is planned on the host, which does not yet know the newest tokens. So it guesses that each row that ran in the
last call is still live, and the GPU supplies the ids. Only then does the host wait, and correct the result.
"""

import numpy as np
import torch
from jaxtyping import Bool

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.memory import clear_if_out_of_memory
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import is_traced, with_grad
from fdecode.core.base.transfers import fetch, is_known, mirrored, send
from fdecode.core.cache.cache import Cache
from fdecode.core.cache.keyvalues import KeyValues
from fdecode.core.cache.pool import Pool
from fdecode.core.cache.slots import Numbers, Table
from fdecode.core.forward.capability import capability_of, is_packed, serving
from fdecode.core.forward.dispatch import still_kept
from fdecode.core.forward.forward import check_pair
from fdecode.core.forward.packed.call import run_plan
from fdecode.core.forward.packed.planner import Plan, has_more_than_ids
from fdecode.core.forward.packed.runner import runners_of
from fdecode.core.forward.rows import WHOLE
from fdecode.core.model.model import Model, check_model
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.state.host import host_copy, known_copy, reading
from fdecode.core.state.state import Finish, State, check_state, zero_finished


def forward_ahead(model: Model, state: State) -> State:
    """`forward`, if a CUDA graph can be queued before the host has read the state's tokens. Otherwise, the state.

    Call it right after appending one token to each row, and before asking whether the rows have finished. It makes the
    step's one wait, so `to_host` then needs none. A row that has just met an eos or a stop, or is the same as
    another, runs one token in vain.

    >>> state = fd.greedy_step(counter, fd.init(counter, [[0]], max_new_tokens=2))
    >>> fd.extend.forward_ahead(counter, state) is state  # on a CPU
    True
    """
    check_model(model)
    check_state(state)
    if model.parts.method is None or model.differentiable or state.logits is not None:
        return state
    if is_known(state.new_length) or is_traced() or (guess := _guess(state)) is None:
        return state
    try:
        with clear_if_out_of_memory():
            return with_grad(False, lambda: _run(model, state, guess, check_pair(model, state)))
    except DecodeError:  # `forward` meets it again, unless all rows have finished
        return state


def _guess(state: State) -> State | None:
    """The state's copy on the host, if no row has just ended but by its budget, and all took different tokens."""
    cache = state.cache
    if cache is None or cache.rows is not None or has_more_than_ids(state) or state.record.keeps_activations:
        return None
    if not isinstance(kv := cache.kv, KeyValues) or not isinstance(kv.store, Pool):
        return None
    if (known := known_copy(state)) is None or known.cache is None:
        return None
    cached, (rows, width) = known.cache.cached_length, state.new_ids.shape
    has_run = cached == known.cache.mask.sum(1)  # any other row has padding on the right
    new_length = cached + 1 - known.prompt.length
    is_live = has_run & (new_length < known.max_new_tokens)
    parents = kv.table[is_live.numpy(), -1]
    # Rows that are the same so far mostly take the same token, and a call that has waited runs that once.
    if not len(parents) or 2 * len(np.unique(parents)) <= len(parents):
        return None
    if not ((new_length > 0) & (new_length <= width))[is_live].all():
        return None
    ids = torch.arange(rows, device="cpu")[:, None].expand(rows, width)
    return evolve(known, new_ids=ids, new_length=new_length, finish_reason=~is_live * int(Finish.STOP))


def _run(model: Model, state: State, guess: State, version: WeightsVersion) -> State:
    model = serving(model, [state], version)
    if not model.parts.runners or not is_packed(capability := capability_of(model), guess):
        return state
    assert state.cache is not None
    with state.cache.kv.stores()[0].lease() as lease:
        plan, live = Plan(model, [state], known=[guess]), ~guess.finished
        places = (torch.arange(len(live), device="cpu") * state.new_ids.shape[1] + guess.new_length - 1)[live]
        # A row that has failed has the pad id there, which may be no token.
        plan.inputs = {"input_ids": state.new_ids.flatten()[send(places, state.device)].clamp(0, model.vocab_size - 1)}
        if runners_of(model, capability)[0].refusal(plan) is not None:
            return state
        with reading(state):
            logits, ran, _ = still_kept(state, *run_plan(plan, capability, lease, version, WHOLE))
        known = host_copy(state)
        if not (known.finished | (live & (known.new_length == guess.new_length))).all():
            return state  # it had not taken one token in each live row
        assert logits is not None and ran.cache is not None and isinstance(ran.cache.kv, KeyValues)
        _store_once(ran.cache.kv.table, live.numpy(), known.new_ids.flatten()[places].numpy())
    cache = _without_last(ran.cache, (known.finished & live).numpy())
    return evolve(ran, cache=cache, logits=zero_finished(logits, state), logits_version=version)


def _store_once(table: Table, ran: Bool[np.ndarray, "batch"], ids: Numbers) -> None:
    """Give the rows that were the same, and have taken the same token, one slot for it. No state has the table yet."""
    _, first, group = np.unique(table[ran, -2] << 32 | ids & 0xFFFFFFFF, return_index=True, return_inverse=True)
    table[ran, -1] = table[ran, -1][first][group]


def _without_last(cache: Cache, rows: Bool[np.ndarray, "batch"]) -> Cache:
    """The cache as if these rows had not run. Their last tokens count as rewound."""
    if not rows.any():
        return cache
    return evolve(
        cache, cached_length=mirrored(fetch(cache.cached_length).numpy() - rows, cache.mask.device), pending=None
    )
