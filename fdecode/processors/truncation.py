"""Processors that reshape a row's distribution, or cut off its tail by rank.

Each cut is a threshold on the score, so tokens that tie at it all stay, in any batch and on any device.
"""

import torch
from torch import Tensor

from fdecode.core.public import State
from fdecode.extend import RowSetting, Setting, on_host
from fdecode.processors.compose import Chain, Processor, chain
from fdecode.processors.ranking import keep_argmax, keep_largest, keep_nucleus, nucleus_threshold
from fdecode.processors.rule import NON_NEGATIVE, PROBABILITY, Logits, RowFloats, Rule, rule, sized_rule

_COLDEST = 1e-30  # dividing by less would overflow


def temperature(value: Setting) -> Processor:
    """Divide the logits by `value`. At 0 only the best token is left, so that row is greedy.

    >>> state = fd.init(counter, [[0]], max_new_tokens=1)
    >>> fd.temperature(0.5)(torch.tensor([[2.0, 1.0, -1.0]]), state).tolist()
    [[4.0, 2.0, -2.0]]
    """
    setting = RowSetting("temperature", value, NON_NEGATIVE)
    is_warm = isinstance(setting.given, Tensor) and on_host(setting.given) and bool((setting.given > _COLDEST).all())
    return Rule(_divided if is_warm else _temperature, (setting,))


def _temperature(logits: Logits, state: State, value: RowFloats) -> Logits:
    greedy = value < _COLDEST
    return keep_argmax(logits / value.masked_fill(greedy, 1), greedy)


def _divided(logits: Logits, state: State, value: RowFloats) -> Logits:
    return logits / value


def split_temperature(process: Processor | None) -> tuple[Processor | None, RowSetting | None]:
    """The processor without its last part and that part's setting, if it is a temperature known to be above 0."""
    *others, last = process.processors if isinstance(process, Chain) and process.processors else (process,)
    return (chain(*others), last.settings[0]) if isinstance(last, Rule) and last.apply is _divided else (process, None)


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
