"""Processors that cut by a threshold on probability or score. None of them bans every token."""

import math

import torch

from fdecode.core.public import DecodeError, State, noise
from fdecode.extend import Setting
from fdecode.processors.compose import Processor
from fdecode.processors.rule import NON_NEGATIVE, POSITIVE, PROBABILITY, Logits, RowFloats, rule
from fdecode.processors.truncation import entropy

_XTC_STREAM = 0x585443  # far from the streams that users pick


def min_p(p: Setting) -> Processor:
    """Keep the tokens that are at least `p` times as likely as the row's best.

    >>> fd.min_p(0.2)(torch.tensor([[2.0, 1.0, -1.0]]), fd.init(counter, [[0]], max_new_tokens=1)).tolist()
    [[2.0, 1.0, -inf]]
    """
    return rule(_min_p, min_p=(p, PROBABILITY))


def _min_p(logits: Logits, state: State, p: RowFloats) -> Logits:
    return _above(logits, logits.amax(-1, keepdim=True) + p.log())


def epsilon_cutoff(epsilon: Setting) -> Processor:
    """Keep the tokens whose probability is at least `epsilon` (Hewitt et al. 2022).

    >>> state = fd.init(counter, [[0]], max_new_tokens=1)
    >>> fd.epsilon_cutoff(0.3)(torch.tensor([[2.0, 1.0, -1.0]]), state).tolist()
    [[2.0, -inf, -inf]]
    """
    return rule(_epsilon_cutoff, epsilon_cutoff=(epsilon, PROBABILITY))


def _epsilon_cutoff(logits: Logits, state: State, epsilon: RowFloats) -> Logits:
    return _above(logits, logits.logsumexp(-1, keepdim=True) + epsilon.log())


def eta_cutoff(epsilon: Setting) -> Processor:
    """As `epsilon_cutoff`, with the threshold lowered to `sqrt(epsilon) * exp(-entropy)` where that is less.

    >>> state = fd.init(counter, [[0]], max_new_tokens=1)
    >>> fd.eta_cutoff(0.1)(torch.tensor([[2.0, 1.0, -1.0]]), state).tolist()
    [[2.0, 1.0, -inf]]
    """
    return rule(_eta_cutoff, eta_cutoff=(epsilon, PROBABILITY))


def _eta_cutoff(logits: Logits, state: State, epsilon: RowFloats) -> Logits:
    return _epsilon_cutoff(logits, state, epsilon.minimum(epsilon.sqrt() * (-entropy(logits.softmax(-1))).exp()))


def top_n_sigma(n: Setting) -> Processor:
    """Keep the tokens within `n` standard deviations of the best score (Tang et al. 2024). Banned ones do not count.

    >>> state = fd.init(counter, [[0]], max_new_tokens=1)
    >>> fd.top_n_sigma(1)(torch.tensor([[2.0, 1.0, -1.0]]), state).tolist()
    [[2.0, 1.0, -inf]]
    """
    return rule(_top_n_sigma, top_n_sigma=(n, NON_NEGATIVE))


def _top_n_sigma(logits: Logits, state: State, n: RowFloats) -> Logits:
    allowed = logits.masked_fill(logits.isneginf(), torch.nan)
    sigma = (allowed - allowed.nanmean(-1, keepdim=True)).square().nanmean(-1, keepdim=True).sqrt()
    return _above(logits, logits.amax(-1, keepdim=True) - n * sigma)


def xtc(threshold: Setting = 0.1, probability: Setting = 0.5) -> Processor:
    """Exclude top choices: with that `probability`, ban all tokens at or above `threshold` but the least likely one.

    Its coin is the row's keyed noise, so a seed repeats it.

    >>> state = fd.init(counter, [[0]], max_new_tokens=1)
    >>> fd.xtc(threshold=0.2, probability=1)(torch.tensor([[2.0, 1.0, -1.0]]), state).tolist()
    [[-inf, 1.0, -1.0]]
    """
    return rule(_xtc, threshold=(threshold, PROBABILITY), probability=(probability, PROBABILITY))


def _xtc(logits: Logits, state: State, threshold: RowFloats, probability: RowFloats) -> Logits:
    top = (logits.softmax(-1) >= threshold) & logits.isfinite()
    least = logits.where(top, torch.inf).amin(-1, keepdim=True)
    return logits.masked_fill((logits > least) & (noise(state, 1, stream=_XTC_STREAM) < probability), -torch.inf)


def mirostat(tau: Setting = 5.0, eta: Setting = 0.1) -> Processor:
    """Mirostat 2 (Basu et al. 2021): keep the mean surprise near `tau` bits, learning at the rate `eta`.

    Its running threshold is derived from the processed log-probabilities, so the state needs `record="logprobs"`, and
    this processor should be the last.

    >>> state = fd.init(counter, [[0]], max_new_tokens=1, record="logprobs")
    >>> fd.mirostat(tau=1.5)(torch.tensor([[2.0, 1.0, -1.0]]), state).tolist()
    [[2.0, 1.0, -inf]]
    """
    return rule(_mirostat, tau=(tau, POSITIVE), eta=(eta, NON_NEGATIVE))


def _mirostat(logits: Logits, state: State, tau: RowFloats, eta: RowFloats) -> Logits:
    logprobs = state.record.processed_logprobs
    if logprobs is None:
        raise DecodeError('`mirostat` reads the recorded log-probabilities. Pass `record="logprobs"` to `fd.init`.')
    sampled = state.generated_mask & logprobs.isfinite()  # a token that was forced in says nothing
    error = (-logprobs / math.log(2) - tau).where(sampled, 0).sum(-1, keepdim=True)
    most_bits = 2 * tau - eta * error
    return _above(logits, logits.logsumexp(-1, keepdim=True) - most_bits * math.log(2))


def _above(logits: Logits, threshold: RowFloats) -> Logits:
    """Ban what scores under the threshold, but never the best."""
    return logits.masked_fill(logits < threshold.minimum(logits.amax(-1, keepdim=True)), -torch.inf)
