"""Choose a token from scores."""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.base.errors import DecodeError, describe
from fdecode.core.base.tracing import host_array
from fdecode.core.base.transfers import CPU, send
from fdecode.core.kernels.trial import serves
from fdecode.core.ops.noise import DRAW, derive, draw_keys, first_uniforms, seed_keys, uniforms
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
    return sample_at(logits, state, None)


def sample_at(
    logits: Float[Tensor, "batch vocab"], state: State, temperature: Float[Tensor, "#batch 1"] | None
) -> Int[Tensor, "batch"]:
    """`sample` of the logits over a temperature above 0. On a GPU all of that is one kernel.

    >>> state = fd.init(counter, [[0]], max_new_tokens=1, seed=0)
    >>> fd.extend.sample_at(torch.tensor([[0.0, 0.1, 0.0]]), state, torch.tensor([[0.001]])).tolist()
    [1]
    """
    _check_rows(logits, state)
    logits = logits.detach().to(torch.promote_types(logits.dtype, torch.float32))
    if temperature is not None:
        temperature = send(temperature.to(logits.dtype), logits.device).expand(len(logits), 1)
    if serves(_check_draw, logits) and logits.device == state.device:
        from fdecode.core.kernels.triton.sampling import draw

        return draw(logits, temperature, state.key, state.new_length, DRAW)
    return greedy(add_gumbel_noise(logits if temperature is None else logits / temperature, state))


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
    # Noise is keyed by token id, so none is needed for banned tokens, or for rows that have no others.
    live = np.flatnonzero((allowed := scores != -np.inf).any(1))
    if np.count_nonzero(allowed) * 4 < len(live) * scores.shape[1]:
        (rows, ids), noisy = np.divmod(np.flatnonzero(allowed), scores.shape[1]), scores.copy()
        noisy[rows, ids] += _gumbel(uniforms(words[rows], ids))
        return torch.from_numpy(noisy)
    noise = _gumbel(first_uniforms(keys[live], logits.shape[1]).numpy())
    if len(live) == len(scores):
        return torch.from_numpy(scores + noise)
    (noisy := scores.copy())[live] += noise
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


def _check_draw(device: torch.device) -> None:
    from fdecode.core.kernels.triton.sampling import draw

    logits, counters = torch.randn(4, 9008, generator=torch.Generator().manual_seed(0)), torch.arange(4)
    keys, logits[0], logits[1, 9000] = seed_keys(0, 4, CPU), -torch.inf, torch.nan
    noise = -first_uniforms(derive(keys, counters, DRAW), logits.shape[1]).log().neg().log()
    for heat in (None, torch.full((4, 1), 0.25)):
        given = (None if each is None else each.to(device) for each in (logits, heat, keys, counters))
        torch.testing.assert_close(
            draw(*given, DRAW).cpu(), greedy((logits if heat is None else logits / heat) + noise)
        )


def _describe(logits: object) -> str:
    return "None (a state has logits only after `fd.forward`)" if logits is None else describe(logits)
