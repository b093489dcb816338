"""Score completions under any model, for gradients."""

import functools
from dataclasses import replace

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fdecode.core.base.convert import check_vocabulary
from fdecode.core.base.pytrees import evolve, tensors_in
from fdecode.core.base.tracing import is_traced
from fdecode.core.cache.pool import Pool
from fdecode.core.cache.tape import Tape
from fdecode.core.forward.activated import scoring_passes
from fdecode.core.forward.apart import needs_several_calls
from fdecode.core.forward.dense import as_logits, call_model, run_dense
from fdecode.core.forward.encoder import encode, ensure_encoded
from fdecode.core.forward.fast_step import fast_step_for
from fdecode.core.forward.forward import check_traceable, freedom_of
from fdecode.core.forward.model_inputs import build_inputs
from fdecode.core.forward.packed import is_packable
from fdecode.core.forward.packed_calls import Chunk, PackedCalls
from fdecode.core.forward.packing import job_for, pack
from fdecode.core.forward.plan import plan_prefill
from fdecode.core.model.model import Freedom, Head, Model, check_model
from fdecode.core.ops.read import last_tokens
from fdecode.core.ops.settings import Range, RowSetting, Setting
from fdecode.core.state.record import Record
from fdecode.core.state.state import State, check_runnable, limits_of

_SLICE = 128  # positions whose logits are held at a time


def token_logprobs(model: Model, state: State, *, temperature: Setting = 1.0) -> Float[Tensor, "batch new"]:
    """The log-probability of each new token, laid out as `new_ids` with 0 on padding, from one uncached pass.

    The model need not be the one that generated them. The result is differentiable in its parameters and in
    `inputs_embeds`, whether or not the model was wrapped as `differentiable`. A transformers model with no hooks
    holds the logits of only a few positions at a time, in the backward pass too.

    >>> state = fd.append(fd.init(counter, [[0]], max_new_tokens=2), [[1, 5]])
    >>> fd.token_logprobs(counter, state).exp().round(decimals=2)
    tensor([[0.9400, 0.0100]])
    """
    check_model(model)
    check_runnable(state)
    if is_traced() or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(state.prompt))):
        check_traceable(model)
    divisor, mask = RowSetting("temperature", temperature, Range(0, exclude_low=True)).per_row(state), state.new_mask
    if not state.new_ids.numel() or (not is_traced() and not mask.any()):
        return torch.zeros_like(state.new_ids, dtype=torch.float32)
    tokens = state.new_ids.where(mask, 0)
    limits = limits_of(model)
    limits.check_length(state.prompt.length, state.new_length)
    if model.vocab_size < state.vocab_size:
        check_vocabulary(tokens, "state", model.vocab_size)
        check_vocabulary(last_tokens(state, state.ids.shape[1]).clamp(min=0), "state", limits.prompt_vocab_size)
    index = state.prompt.length[:, None] + torch.arange(mask.shape[1], device=mask.device)
    divisor = divisor.to(mask.device).expand_as(mask)
    scores = (_scores(model, rows, index, tokens, divisor, own) for rows, own in scoring_passes(model, state, index))
    return functools.reduce(torch.add, scores)


def _scores(
    model: Model,
    state: State,
    index: Int[Tensor, "batch new"],
    tokens: Int[Tensor, "batch new"],
    divisor: Shaped[Tensor, "batch new"],
    mask: Bool[Tensor, "batch new"],
) -> Float[Tensor, "batch new"]:
    head, rows = _uncached_pass(model, state, index.minimum(state.length[:, None]) - 1)
    if is_traced():  # which hides the mask's values, and cannot recompute
        return _logprobs(model, head, rows.flatten(), tokens.flatten(), divisor.flatten()).view_as(mask).where(mask, 0)
    slices = zip(*(each[mask].split(_SLICE) for each in (rows, tokens, divisor)), strict=True)
    # The backward pass computes each slice's logits again.
    scores = torch.cat([checkpoint(_logprobs, model, head, *each, use_reentrant=False) for each in slices])  # pyright: ignore
    return scores.new_zeros(mask.shape).masked_scatter(mask, scores)


def _logprobs(
    model: Model, head: Head, rows: Int[Tensor, "n"], tokens: Int[Tensor, "n"], divisor: Shaped[Tensor, "n"]
) -> Float[Tensor, "n"]:
    logits = as_logits(model, head.logits_of(head.hidden.flatten(0, 1)[rows.to(head.hidden.device)]))
    return (logits / divisor.to(logits)[:, None]).log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def _uncached_pass(
    model: Model, state: State, wanted: Int[Tensor, "batch wanted"]
) -> tuple[Head, Int[Tensor, "batch wanted"]]:
    """A pass over everything, the encoder included, and where in its flattened result each wanted token is."""
    version, state = model.weights.version(), evolve(state, cache=None, record=Record())
    encoder, freedom = state.prompt.encoder, freedom_of(model, keeps_cache=False)
    state = encode(model, state) if encoder and encoder.version else ensure_encoded(model, state, version)
    if freedom is Freedom.PACK and is_packable(state):
        return _packed_pass(model, state, wanted)
    if needs_several_calls(model, state):
        logits = run_dense(model, state, version, wanted)[0]
    else:
        # With padding on the right no query is fully masked, which could put NaN into a gradient.
        plan = plan_prefill(model, state, left_padding=False)
        flags = {"use_cache": False} if "use_cache" in model.signature else {}
        if freedom > Freedom.NONE:
            arguments, inputs, _ = build_inputs(model, state, plan)
            head = _as_head(model.fn(*arguments, **inputs, **flags, defer_head=True)[0])
            ends = head.hidden.shape[1] * torch.arange(1, len(wanted) + 1, device=wanted.device)[:, None]
            return head, ends - plan.width + wanted  # counted from the end, since an adapter may put tokens first
        logits = call_model(model, state, plan, wanted, **flags)[0]
    return _as_head(logits), torch.arange(wanted.numel(), device=wanted.device).view_as(wanted)


def _packed_pass(
    model: Model, state: State, wanted: Int[Tensor, "batch wanted"]
) -> tuple[Head, Int[Tensor, "batch wanted"]]:
    # Nothing follows a row's last token, so that one need not run.
    job = replace(job_for(state, None, wanted), end=((state.length - 1) * (state.new_length > 0)).tolist())
    rows = pack([job])
    if (step := fast_step_for(model, [state])) is not None:
        packed = PackedCalls(model, Pool(), rows)
        (call,) = packed.calls(Chunk())
        if (given := call.for_step()) and (hidden := step.body(*given)) is not None:
            return Head(hidden[None], step.tail), torch.from_numpy(packed.places_of(job, job.wanted))
    packed = PackedCalls(model, Tape({}, keeps=False), rows)
    (call,) = packed.calls(Chunk())
    head = _as_head(call.run(model, defer_head=True)[0])
    return head, torch.from_numpy(packed.places_of(job, job.wanted)).to(wanted.device)


def _as_head(result: Head | Float[Tensor, "batch n vocab"]) -> Head:
    return result if isinstance(result, Head) else Head(result, lambda logits: logits)
