"""One `[batch, n]` call: plan it, build its inputs, call `fn`, and keep the cache that comes back."""

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from fdecode.core.base.counts import note_call
from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve, mark_dynamic
from fdecode.core.base.shapes import take_columns
from fdecode.core.base.torch_internals import PyTree
from fdecode.core.base.tracing import is_traced, require_values
from fdecode.core.base.transfers import fetch_all, mirrored, send
from fdecode.core.cache.cache import Cache, as_kv_cache
from fdecode.core.forward.activated import adapted_from, without_stale_tokens
from fdecode.core.forward.apart import (
    media_groups,
    needs_several_calls,
    run_apart,
    run_with_stand_ins,
    runs_media_first,
)
from fdecode.core.forward.encoder import ensure_encoded
from fdecode.core.forward.model_inputs import build_inputs
from fdecode.core.forward.plan import CallPlan, plan_call
from fdecode.core.model.model import Model, NeedsMedia, Recorded
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.ops.turns import first_tokens
from fdecode.core.state.host import host_copy
from fdecode.core.state.media import fit_one_call
from fdecode.core.state.state import State


def run_dense(
    model: Model, state: State, version: WeightsVersion, wanted: Int[Tensor, "batch wanted"] | None = None
) -> tuple[Float[Tensor, "batch wanted vocab"], State]:
    """The logits at each row's `wanted` indices (its last, if None), and the state with its new cache and record."""
    state = _pad_for_compile(state) if state.cache is None else without_stale_tokens(state, adapted_from(model, state))
    plan = plan_call(model, state, wanted)
    if plan.kv is None and needs_several_calls(model, state):
        return _prefill_media(model, evolve(state, cache=None), version, wanted)
    try:
        return _run_planned(model, state, version, wanted, plan)
    except NeedsMedia:
        if plan.kv is None or not state.prompt.media or any(runs_media_first(model, state)):
            raise
    return run_dense(model, evolve(state, cache=None), version, wanted)


def _prefill_media(
    model: Model, state: State, version: WeightsVersion, wanted: Int[Tensor, "batch wanted"] | None
) -> tuple[Float[Tensor, "batch wanted vocab"], State]:
    def run(rows: State, wanted: Int[Tensor, "_ _"] | None) -> tuple[Float[Tensor, "_ _ _"], State]:
        return run_dense(model, rows, version, wanted)

    require_values(state.new_length, "A prefill of rows with unlike media", "Call `fd.forward` before the transform.")
    if len(groups := media_groups(model, state)) > 1:
        return run_apart(run, state, groups, wanted)
    if not fit_one_call(state.prompt.media, model.signature):
        return run_with_stand_ins(run, state, wanted)
    # The media and what precedes them run first, so that the later placeholder ids stay tokens.
    assert state.prompt.block_length is not None
    cache = run(first_tokens(state, state.prompt.block_length.clamp(min=1)), None)[1].cache
    state = evolve(state, cache=cache and evolve(cache, pending=None))
    return _run_planned(model, state, version, wanted, plan_call(model, state, wanted))


def _run_planned(
    model: Model, state: State, version: WeightsVersion, wanted: Int[Tensor, "batch wanted"] | None, plan: CallPlan
) -> tuple[Float[Tensor, "batch wanted vocab"], State]:
    length = state.length
    if wanted is None and not plan.aligned:
        wanted = host_copy(state).length[:, None] - 1
    used = None if plan.kv is None else state.cache
    if used is not None and used.version.lacks_hooks_of(version):  # it may act only on a prompt or a vision tower
        run_dense(model, ensure_encoded(model, evolve(state, cache=None), version), version)
    logits, cache, recorded = call_model(model, state, plan, wanted)
    if used is not None and version.hooks:  # a new one may just have steered
        used.check_weights(version)
    if (kv := as_kv_cache(cache, plan.mask, model.cache_length_axis)) is not None:
        if plan.kv is None:  # a model may finish setting up its weights in its first call, as RWKV does
            version = model.weights.version()
        pending = () if plan.aligned else None
        cache = Cache(kv, plan.mask, length, pending, version, model.signature.left_padding, model.differentiable)
        if (starts := adapted_from(model, state)) is not None:
            cache = evolve(cache, adapted_from=starts)
    if recorded:
        positions = plan.index.where((plan.index >= 0) & (plan.index < length[:, None]), -1)
        state = evolve(state, record=evolve(state.record, **recorded, positions=positions))
    return logits, evolve(state, cache=cache)


def call_model(
    model: Model, state: State, plan: CallPlan, wanted: Int[Tensor, "batch wanted"] | None, **flags: bool
) -> tuple[Float[Tensor, "batch wanted vocab"], PyTree, Recorded]:
    """Call `model.fn` once. Returns the wanted logits, and the cache and record that it gave."""
    arguments, inputs = build_inputs(model, state, plan)
    query = plan.index.shape[1]
    # Logits are counted back from the last, since a model may return only the last few.
    back = None
    if wanted is not None:
        index, wanted = (plan.index, wanted) if is_traced() else fetch_all([plan.index, wanted])
        back = (index[:, -1:] - wanted).clamp(0, query - 1)
    needed = 1 if back is None else query if is_traced() else int(back.max()) + 1
    if "rewindable" in model.signature.inputs:
        inputs["rewindable"] = 0 if back is None else needed
    if "logits_to_keep" in model.signature.inputs:
        inputs["logits_to_keep"] = needed
        if back is not None and not is_traced() and needed - 1 > back.numel():  # a few positions, far apart
            kept, order = (query - 1 - back).unique(return_inverse=True)
            inputs["logits_to_keep"], needed, back = mirrored(kept, state.device), len(kept), len(kept) - 1 - order
    note_call(plan.index.numel())
    with model.weights.watching():
        outputs = model.fn(*arguments, **inputs, **flags)
    _check_outputs(outputs, plan.mask.shape[0], needed, model.vocab_size)
    logits = outputs[0]
    if back is not None:
        logits = take_columns(logits, logits.shape[1] - 1 - send(back, logits.device))
    elif logits.shape[1] > 1:
        logits = logits[:, -1:].clone()  # a view would keep the logits of every position alive
    return as_logits(model, logits), outputs[1], outputs[2] if len(outputs) == 3 else {}


def as_logits(model: Model, scores: Shaped[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """On the model's device, and at least float32."""
    if scores.dtype is torch.float32 and scores.device == model.device:
        return scores
    return scores.to(model.device, torch.promote_types(scores.dtype, torch.float32))


def _check_outputs(outputs: object, batch: int, needed: int, vocab_size: int) -> None:
    if not isinstance(outputs, tuple) or len(outputs) not in (2, 3) or not isinstance(outputs[0], Tensor):
        raise DecodeError(f"The model's `fn` must return (logits, cache), got {type(outputs).__name__}.")
    shape = outputs[0].shape
    if len(shape) != 3 or shape[0] != batch or shape[1] < needed or shape[2] != vocab_size:
        raise DecodeError(
            f"The model must return logits of shape [batch={batch}, length, vocab_size={vocab_size}], with a column "
            f"for each token that it is given; got {list(shape)}."
        )


def _pad_for_compile(state: State) -> State:
    """The state with a column of padding if its prompt has one token, since size 1 would compile a second graph."""
    prompt = state.prompt
    if not torch.compiler.is_compiling() or prompt.encoder is not None or prompt.ids.shape[1] != 1:
        return state
    ids = torch.cat([state.pad.expand_as(prompt.ids), prompt.ids], dim=1)
    types = {name: torch.constant_pad_nd(types, (1, 0)) for name, types in prompt.types.items()}
    mark_dynamic((ids, types))
    return evolve(state, prompt=evolve(prompt, ids=ids, types=types))
