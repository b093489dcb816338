"""Processors that reshape a row's distribution, or cut off its tail by rank.

Each cut is a threshold on the score, so tokens that tie at it all stay, in any batch and on any device.
"""

import torch

from fdecode.core.public import State
from fdecode.extend import Setting
from fdecode.processors.compose import Processor
from fdecode.processors.ranking import keep_argmax, keep_largest, keep_nucleus, nucleus_threshold
from fdecode.processors.rule import NON_NEGATIVE, PROBABILITY, Logits, RowFloats, rule, sized_rule


def temperature(value: Setting) -> Processor:
    """Divide the logits by `value`. At 0 only the best token is left, so that row is greedy.

    >>> state = fd.init(counter, [[0]], max_new_tokens=1)
    >>> fd.temperature(0.5)(torch.tensor([[2.0, 1.0, -1.0]]), state).tolist()
    [[4.0, 2.0, -2.0]]
    """
    return rule(_temperature, temperature=(value, NON_NEGATIVE))


def _temperature(logits: Logits, state: State, value: RowFloats) -> Logits:
    greedy = value < 1e-30  # dividing by less would overflow
    return keep_argmax(logits / value.masked_fill(greedy, 1), greedy)


def top_k(k: Setting) -> Processor:
    """Keep the `k` best tokens. 0 keeps all.

    >>> state = fd.init(counter, [[0]], max_new_tokens=1)
    >>> fd.top_k(2)(torch.tensor([[2.0, 1.0, -1.0]]), state).tolist()
    [[2.0, 1.0, -inf]]
    """
    return sized_rule(keep_largest, "top_k", k)


def top_p(p: Setting) -> Processor:
    """Keep the fewest best tokens whose probabilities add up to `p`. The best always stays.

    >>> state = fd.init(counter, [[0]], max_new_tokens=1)
    >>> fd.top_p(0.9)(torch.tensor([[2.0, 1.0, -1.0]]), state).tolist()
    [[2.0, 1.0, -inf]]
    """
    return rule(keep_nucleus, top_p=(p, PROBABILITY))


def typical_p(p: Setting) -> Processor:
    """Keep the tokens whose surprise is nearest the entropy, up to a total probability of `p` (Meister et al. 2023).

    >>> state = fd.init(counter, [[0]], max_new_tokens=1)
    >>> fd.typical_p(0.9)(torch.tensor([[2.0, 1.0, -1.0]]), state).tolist()
    [[2.0, 1.0, -inf]]
    """
    return rule(_typical_p, typical_p=(p, PROBABILITY))


def _typical_p(logits: Logits, state: State, p: RowFloats) -> Logits:
    logprobs = logits.log_softmax(-1)
    probs = logprobs.exp()
    typicality = -(logprobs + entropy(probs)).abs()
    return logits.masked_fill(typicality < nucleus_threshold(typicality, probs, p), -torch.inf)


def entropy(probs: Logits) -> RowFloats:
    return torch.special.entr(probs).sum(-1, keepdim=True)
