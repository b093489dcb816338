"""Choose a token from scores."""

from __future__ import annotations

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.errors import DecodeError
from fdecode.core.noise import draw_keys, uniforms
from fdecode.core.state import State, check_state
from fdecode.core.tracing import host_array


def greedy(logits: Float[Tensor, "batch vocab"]) -> Int[Tensor, "batch"]:
    """Each row's best token (the lowest id among equals), or -1 if all are banned or one is NaN.

    >>> fd.greedy(torch.tensor([[0.0, 2.0], [-torch.inf, -torch.inf]])).tolist()
    [1, -1]
    """
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        raise DecodeError(f"`logits` must be a [batch, vocab] tensor, got {describe(logits)}.")
    if (scores := host_array(logits)) is not None:
        tokens = scores.argmax(1)
        for row, token in enumerate(tokens.tolist()):
            if not scores.item(row, token) > -torch.inf:
                tokens[row] = -1
        return torch.from_numpy(tokens)
    best, token = logits.max(dim=-1)
    return token.where(best > -torch.inf, -1)  # NaN wins `max`, and fails the comparison


def sample(logits: Float[Tensor, "batch vocab"], state: State) -> Int[Tensor, "batch"]:
    """A draw from each row's softmax, or -1 as in `greedy`. The same state always draws the same.

    >>> state = fd.init(counter, [[0]], max_new_tokens=1, seed=0)
    >>> fd.sample(torch.tensor([[-torch.inf, 0.0, -torch.inf]]), state).tolist()
    [1]
    """
    check_state(state)
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[0] != state.batch_size:
        raise DecodeError(f"`logits` must be [batch, vocab] for {state.batch_size} rows, got {describe(logits)}.")
    logits = logits.detach().to(torch.promote_types(logits.dtype, torch.float32))
    return greedy(perturbed(logits, draw_keys(state)))


def perturbed(logits: Float[Tensor, "batch vocab"], keys: Int[Tensor, "batch 2"]) -> Float[Tensor, "batch vocab"]:
    """The logits plus Gumbel noise."""
    scores, words = host_array(logits), host_array(keys)
    if scores is not None and words is not None and np.count_nonzero(allowed := scores != -np.inf) * 4 < scores.size:
        # Noise is keyed by token id, so that of banned tokens need not be made.
        places = np.flatnonzero(allowed)
        rows, ids = np.divmod(places, scores.shape[1])
        noise = _gumbel(torch.from_numpy(uniforms(words[rows], ids)))
        return logits.put(torch.from_numpy(places), noise.to(logits.dtype), accumulate=True)
    return logits + _gumbel(uniforms(keys[:, None], torch.arange(logits.shape[1], device=logits.device)[None]))


def _gumbel(uniform: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    return -(-uniform.log()).log()


def describe(value: object) -> str:
    if value is None:
        return "None (a state has logits only after `fd.forward`)"
    return f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
