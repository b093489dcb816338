"""One padded call: plan it, build its inputs, call `fn`, and keep the cache that comes back."""

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from fdecode.core.base.counts import note_call
from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve, mark_dynamic
from fdecode.core.base.shapes import take_columns
from fdecode.core.base.torch_internals import PyTree
from fdecode.core.base.tracing import is_traced, require_values
from fdecode.core.base.transfers import fetch, fetch_all, mirrored, send
from fdecode.core.cache.cache import Cache, as_kv_cache
from fdecode.core.cache.checkpoints import CacheUnusable
from fdecode.core.forward.activated import adapted_from, without_stale_tokens
from fdecode.core.forward.model_inputs import as_logits, sequence_arguments, token_inputs
from fdecode.core.forward.padded.later import by_usable_cache, due_in, fits_one_call, later_inputs, run_in_pieces
from fdecode.core.forward.padded.media import media_groups, needs_several_calls, run_with_stand_ins, runs_media_first
from fdecode.core.forward.padded.plan import CallPlan, plan_call, plan_prefill
from fdecode.core.forward.padded.turns import turns_of
from fdecode.core.forward.rows import Run, run_apart
from fdecode.core.model.model import Head, Model, ModelInputs, NeedsMedia, Recorded, as_head
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.ops.turns import first_tokens
from fdecode.core.state.embeds import has_appended_embeds
from fdecode.core.state.host import host_copy
from fdecode.core.state.media import fit_one_call, joined_inputs, masks_at
from fdecode.core.state.record import Record, of_layers, output_flags
from fdecode.core.state.routing import with_routing
from fdecode.core.state.state import Result, State, with_results_of


def run_padded(
    model: Model, state: State, version: WeightsVersion, wanted: Int[Tensor, "batch wanted"] | None = None
) -> Result:
    """For the logits at each row's `wanted` indices, or at its last."""
    state = _pad_for_compile(state) if state.cache is None else without_stale_tokens(state, adapted_from(model, state))
    plan = plan_call(model, state, wanted)
    if plan.kv is None and len(groups := by_usable_cache(state)) > 1:
        return run_apart(_running(model, version), state, groups, wanted)
    due, state = due_in(state, plan), state if plan.kv is not None else evolve(state, cache=None)
    if (plan.kv is None or due) and (turns := turns_of(model, state)):
        return run_apart(_running(turns.model, version), state, turns.groups, wanted)
    if due and not fits_one_call(model, state, plan, due):
        return _run_later_media(model, state, version, wanted, plan)
    if plan.kv is None and not due and needs_several_calls(model, state):
        return _prefill_media(model, state, version, wanted)
    try:
        return _run_planned(model, state, version, wanted, plan)
    except CacheUnusable:  # another thread has just dropped a checkpoint
        pass
    except NeedsMedia:
        if plan.kv is None or not state.prompt.media or any(runs_media_first(model, state)):
            raise
    return run_padded(model, evolve(state, cache=None), version, wanted)


def _running(model: Model, version: WeightsVersion) -> Run:
    return lambda rows, wanted: run_padded(model, rows, version, wanted)


def _run_later_media(
    model: Model, state: State, version: WeightsVersion, wanted: Int[Tensor, "batch wanted"] | None, plan: CallPlan
) -> Result:
    def run(rows: State, wanted: Int[Tensor, "_ _"] | None, plan: CallPlan | None = None) -> Result:
        return (
            run_padded(model, rows, version, wanted)
            if plan is None
            else _run_planned(model, rows, version, wanted, plan)
        )

    if state.batch_size > 1:
        return run_apart(run, state, [[row] for row in range(state.batch_size)], wanted)
    return run_in_pieces(run, model, state, plan, wanted)


def _prefill_media(
    model: Model, state: State, version: WeightsVersion, wanted: Int[Tensor, "batch wanted"] | None
) -> Result:
    run = _running(model, version)
    require_values(state.new_length, "A prefill of rows with unlike media", "Call `fd.forward` before the transform.")
    if len(groups := media_groups(model, state)) > 1:
        return run_apart(run, state, groups, wanted)
    if not fit_one_call(state.prompt.media, model.signature):
        return run_with_stand_ins(run, state, wanted)
    # The media and what precedes them run first, so that the later placeholder ids stay tokens.
    assert state.prompt.block_length is not None
    block = state.prompt.block_length.clamp(min=1)
    inside, after = (
        (None, None) if wanted is None else (wanted.minimum(block[:, None] - 1), wanted.maximum(block[:, None]))
    )
    early, ran, _ = run(first_tokens(state, block), inside)
    state = with_results_of(state, ran)
    result = _run_planned(model, state, version, after, plan_call(model, state, after))
    if wanted is None or early is None or result.logits is None:
        return result
    return Result(early.where((wanted < block[:, None])[..., None], result.logits), result.state)


def _run_planned(
    model: Model, state: State, version: WeightsVersion, wanted: Int[Tensor, "batch wanted"] | None, plan: CallPlan
) -> Result:
    length, wants_last = state.length, wanted is None
    if wants_last and not plan.aligned:
        wanted = host_copy(state).length[:, None] - 1
    logits, cache, recorded = _call(model, state, plan, wanted)
    if (kv := as_kv_cache(cache, plan.mask, model.cache_length_axis)) is not None:
        if plan.kv is None:  # a model may finish setting up its weights in its first call, as RWKV does
            version = model.weights.version()
        pending = () if plan.aligned else None
        cache = Cache(kv, plan.mask, length, pending, version, model.signature.left_padding, model.differentiable)
        if (starts := adapted_from(model, state)) is not None:
            cache = evolve(cache, adapted_from=starts)
        if not is_traced() and kv.recurrence() is not None:
            cache = _with_checkpoints_at_ends(cache, state)
    if recorded:
        positions = plan.index.where((plan.index >= 0) & (plan.index < length[:, None]), -1)
        state = evolve(state, record=_with_recorded(state, dict(recorded), positions))
    return Result(logits.select(1, 0) if wants_last else logits, evolve(state, cache=cache))


def _with_recorded(state: State, recorded: Recorded, positions: Int[Tensor, "batch query"]) -> Record:
    record = state.record
    if (routing := recorded.pop("routing", None)) and "experts" in record.kinds:
        record = with_routing(record, state.prompt.ids.shape[1] + state.new_ids.shape[1], positions, *routing)
    if record.layers:
        recorded["hidden_states"] = of_layers(recorded["hidden_states"], record.layers)
    return evolve(record, **recorded, positions=positions) if recorded else record


def _with_checkpoints_at_ends(cache: Cache, state: State) -> Cache:
    """A row keeps the last checkpoint in its table, so that must not be one of the padding on its right."""
    if not cache.kv.is_table():
        return cache
    mask = fetch(cache.mask)
    if (padding := mask.cumsum(1) > host_copy(state).length[:, None]).any():
        cache = evolve(cache, kv=cache.kv.only(mask & ~padding))
    for store in cache.kv.stores():
        store.tidy(ends_call=True)
    return cache


def run_to_head(
    model: Model, state: State, version: WeightsVersion, wanted: Int[Tensor, "batch wanted"], *, defers_head: bool
) -> tuple[Head, Int[Tensor, "batch wanted"]]:
    """One pass of a state with no cache. Also returns where in its flattened result each wanted token is."""
    in_order = torch.arange(wanted.numel(), device=wanted.device).view_as(wanted)
    # With padding on the right no query is fully masked, which could put NaN into a gradient.
    plan = plan_prefill(model, state, left_padding=False)
    due = due_in(state, plan)
    is_one_call = fits_one_call(model, state, plan, due) if due else not needs_several_calls(model, state)
    if not is_one_call:
        logits = run_padded(model, state, version, wanted).logits
        assert logits is not None
        return Head((logits,)), in_order
    flags = {"use_cache": False} if "use_cache" in model.signature else {}
    flags |= {} if model.parts.capability is None else {"output_head_input": True}
    if not defers_head:
        logits, _, recorded = _call(model, state, plan, wanted, **flags)
        return as_head(logits, recorded), in_order
    arguments, inputs = _inputs(model, state, plan)
    result, _, recorded = _call_fn(model, plan, arguments, inputs | flags | {"defer_head": True})
    head = as_head(result, recorded)
    ends = head.values[0].shape[1] * torch.arange(1, len(wanted) + 1, device=wanted.device)[:, None]
    return head, ends - plan.mask.shape[1] + wanted  # from the end, since an adapter may put tokens first


def _call_fn(model: Model, plan: CallPlan, arguments: tuple[PyTree, ...], inputs: ModelInputs) -> PyTree:
    note_call(plan.index.numel())
    with model.weights.watching():
        return model.fn(*arguments, **inputs)


def _call(
    model: Model, state: State, plan: CallPlan, wanted: Int[Tensor, "batch wanted"] | None, **flags: bool
) -> tuple[Float[Tensor, "batch wanted vocab"], PyTree, Recorded]:
    """Call `model.fn` once. Returns the wanted logits, and the cache and record that it gave."""
    arguments, inputs = _inputs(model, state, plan)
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
    outputs = _call_fn(model, plan, arguments, inputs | flags)
    _check_outputs(outputs, plan.mask.shape[0], needed, model.vocab_size)
    recorded = outputs[2] if len(outputs) == 3 else {}
    if "head_input" in recorded:
        recorded["head_input"] = tuple(_counted_back(each, back) for each in recorded["head_input"])
    return as_logits(model, _counted_back(outputs[0], back)), outputs[1], recorded


def _counted_back(
    values: Shaped[Tensor, "batch _ width"], back: Int[Tensor, "batch _"] | None
) -> Shaped[Tensor, "batch _ width"]:
    if back is not None:
        return take_columns(values, values.shape[1] - 1 - send(back, values.device))
    return values if values.shape[1] == 1 else values[:, -1:].clone()  # a view would keep every position's alive


def _inputs(model: Model, state: State, plan: CallPlan) -> tuple[tuple[PyTree, ...], ModelInputs]:
    """The four positional arguments of `model.fn`, and its other inputs."""
    prompt, is_prefill = state.prompt, plan.kv is None
    context = dict(prompt.options, **prompt.inputs)
    if prompt.encoder is not None:
        context["encoder_outputs"] = prompt.encoder.outputs
        context["encoder_attention_mask"] = prompt.encoder.inputs.get("attention_mask")
    inputs = context | token_inputs(model, state, plan.index, plan.ids, is_prefill)
    if "inputs_embeds" in inputs and model.parts.check_embeds is not None and has_appended_embeds(state):
        model.parts.check_embeds(model, context)
    if state.record.kinds:
        inputs |= output_flags(state.record.kinds) | (
            {"output_routing": True} if "experts" in state.record.kinds else {}
        )
    if due := due_in(state, plan):
        inputs |= later_inputs(model, state, plan, due, inputs)
    elif prompt.media:
        inputs |= masks_at(prompt.media, plan.index) | (joined_inputs(prompt.media) if is_prefill else {})
    if (starts := adapted_from(model, state)) is not None:
        inputs["adapted_tokens"] = (plan.index[:, -1] + 1 - starts).clamp(0, plan.index.shape[1])
    sequence, cache = sequence_arguments(inputs), None if plan.kv is None else plan.kv.open()
    return (*sequence, plan.mask if "attention_mask" in model.signature.inputs else None, cache), inputs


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
