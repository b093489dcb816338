"""Score completions under any model, for gradients."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.base.convert import check_vocabulary
from fdecode.core.base.pytrees import evolve, tensors_in
from fdecode.core.base.tracing import is_traced
from fdecode.core.forward.encoder import encode, ensure_encoded
from fdecode.core.forward.forward import call_model, check_traceable, media_block, run_with_cache
from fdecode.core.forward.plan import plan_prefill
from fdecode.core.model.model import Model, check_model
from fdecode.core.ops.read import last_tokens
from fdecode.core.ops.settings import Range, RowSetting, Setting
from fdecode.core.state.record import Record
from fdecode.core.state.state import State, check_runnable, limits_of


def token_logprobs(model: Model, state: State, *, temperature: Setting = 1.0) -> Float[Tensor, "batch new"]:
    """The log-probability of each new token, laid out as `new_ids` with 0 on padding, from one uncached pass.

    The model need not be the one that generated them. The result is differentiable in its parameters and in
    `inputs_embeds`, whether or not the model was wrapped as `differentiable`.

    >>> state = fd.append(fd.init(counter, [[0]], max_new_tokens=2), [[1, 5]])
    >>> fd.token_logprobs(counter, state).exp().round(decimals=2)
    tensor([[0.9400, 0.0100]])
    """
    check_model(model)
    check_runnable(state)
    if is_traced() or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(state.prompt))):
        check_traceable(model)
    divisor, mask = RowSetting("temperature", temperature, Range(0, exclude_low=True)).per_row(state), state.new_mask
    if not state.new_ids.numel():
        return torch.zeros_like(state.new_ids, dtype=torch.float32)
    tokens = state.new_ids.where(mask, 0)
    limits = limits_of(model)
    limits.check_length(state.prompt.length, state.new_length)
    if model.vocab_size < state.vocab_size:
        check_vocabulary(tokens, "state", model.vocab_size)
        check_vocabulary(last_tokens(state, state.ids.shape[1]).clamp(min=0), "state", limits.prompt_vocab_size)
    index = state.prompt.length[:, None] + torch.arange(mask.shape[1], device=mask.device)
    logits = _uncached_logits(model, state, index.minimum(state.length[:, None]) - 1)
    logprobs = (logits / divisor.to(logits)[..., None]).log_softmax(-1)
    return logprobs.gather(2, tokens[..., None])[..., 0].where(mask, 0)


def _uncached_logits(
    model: Model, state: State, wanted: Int[Tensor, "batch wanted"]
) -> Float[Tensor, "batch wanted vocab"]:
    """The logits at each row's `wanted` indices, from a pass over everything, the encoder included."""
    version, state = model.weights.version(), evolve(state, cache=None, record=Record())
    encoder = state.prompt.encoder
    state = encode(model, state) if encoder and encoder.version else ensure_encoded(model, state, version)
    if media_block(model, state) is not None:
        return run_with_cache(model, state, version, wanted)[0]
    # With padding on the right no query is fully masked, which could put NaN into a gradient.
    plan = plan_prefill(model, state, left_padding=False)
    return call_model(model, state, plan, wanted, **{"use_cache": False} if "use_cache" in model.signature else {})[0]
