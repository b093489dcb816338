"""Choose a token from scores."""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.base.errors import DecodeError, describe
from fdecode.core.base.tracing import host_array
from fdecode.core.ops.noise import draw_keys, first_uniforms, uniforms
from fdecode.core.state.state import State, check_state


def greedy(logits: Float[Tensor, "batch vocab"]) -> Int[Tensor, "batch"]:
    """Each row's best token (the lowest id among equals), or -1 if all are banned or one is NaN.

    >>> fd.greedy(torch.tensor([[0.0, 2.0], [-torch.inf, -torch.inf]])).tolist()
    [1, -1]
    """
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        raise DecodeError(f"`logits` must be a [batch, vocab] tensor, got {_describe(logits)}.")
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
    _check_rows(logits, state)
    logits = logits.detach().to(torch.promote_types(logits.dtype, torch.float32))
    return greedy(add_gumbel_noise(logits, state))


def add_gumbel_noise(logits: Float[Tensor, "batch vocab"], state: State) -> Float[Tensor, "batch vocab"]:
    """The logits plus the noise of each row's next draw. `sample` takes their argmax; their top k are k distinct draws.

    >>> logits, state = torch.zeros(1, 10), fd.init(counter, [[0]], max_new_tokens=1, seed=0)
    >>> fd.extend.add_gumbel_noise(logits, state).argmax(-1) == fd.sample(logits, state)
    tensor([True])
    """
    _check_rows(logits, state)
    keys = draw_keys(state)
    scores, words = host_array(logits), host_array(keys)
    if scores is None or words is None:
        return logits - first_uniforms(keys, logits.shape[1]).to(logits.device).log().neg_().log_()
    # torch would wake its threads for each operator, which takes longer than a row's arithmetic.
    if np.count_nonzero(allowed := scores != -np.inf) * 4 >= scores.size:
        return torch.from_numpy(scores + _gumbel(first_uniforms(keys, logits.shape[1]).numpy()))
    # Noise is keyed by token id, so none is needed for banned tokens.
    (rows, ids), noisy = np.divmod(np.flatnonzero(allowed), scores.shape[1]), scores.copy()
    noisy[rows, ids] += _gumbel(uniforms(words[rows], ids))
    return torch.from_numpy(noisy)


def _check_rows(logits: object, state: State) -> None:
    check_state(state)
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[0] != state.batch_size:
        raise DecodeError(f"`logits` must be [batch, vocab] for {state.batch_size} rows, got {_describe(logits)}.")


def _gumbel(uniform: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """It overwrites its argument."""
    for step in (np.log, np.negative, np.log, np.negative):
        step(uniform, out=uniform)
    return uniform


def _describe(logits: object) -> str:
    return "None (a state has logits only after `fd.forward`)" if logits is None else describe(logits)
