"""Score completions under any model, for gradients."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

from fdecode.core.call import call_uncached
from fdecode.core.convert import check_vocabulary
from fdecode.core.gradients import check_transformable
from fdecode.core.model import Model, check_model
from fdecode.core.read import history
from fdecode.core.state import State, check_state, limits_of
from fdecode.core.tracing import is_traced
from fdecode.core.tree import tensors_in
from fdecode.processors.settings import POSITIVE, Setting, parameter


def token_logprobs(model: Model, state: State, *, temperature: Setting = 1.0) -> Float[Tensor, "batch new"]:
    """The log-probability of each new token, laid out as `new_ids` with 0 on padding, from one uncached pass.

    The model need not be the one that generated them. The result is differentiable in its parameters and in
    `inputs_embeds`, whether or not the model was wrapped as `differentiable`.

    >>> state = fd.append(fd.init(counter, [[0]], max_new_tokens=2), [[1, 5]])
    >>> fd.token_logprobs(counter, state).exp().round(decimals=2)
    tensor([[0.9400, 0.0100]])
    """
    check_model(model)
    check_state(state)
    if is_traced() or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(state.prompt))):
        check_transformable(model, needs_graph=False)
    heat, mask = parameter("temperature", temperature, POSITIVE).per_row(state), state.new_mask
    if not state.new_ids.numel():
        return torch.zeros_like(state.new_ids, dtype=torch.float32)
    tokens = state.new_ids.where(mask, 0)
    limits = limits_of(model)
    limits.check_length(state.prompt.length, state.new_length)
    if model.vocab_size < state.vocab_size:
        check_vocabulary(tokens, "state", model.vocab_size)
        check_vocabulary(history(state).clamp(min=0), "state", limits.prompt_vocab_size)
    before = (state.prompt.length[:, None] - 1 + torch.arange(mask.shape[1], device=mask.device)).minimum(
        state.length[:, None] - 1
    )
    logits = call_uncached(model, state, before)
    logprobs = (logits / heat.to(logits)[..., None]).log_softmax(-1)
    return logprobs.gather(2, tokens[..., None])[..., 0].where(mask, 0)
