"""Processors that forbid or favour particular tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.public import DecodeError, State, rowwise
from fdecode.extend import Range, RowSetting, Setting, TensorLike, require_values, to_device
from fdecode.processors.compose import Processor, chain
from fdecode.processors.matching import IdsLike, Sequences, TokenIds, history, sequences, token_ids
from fdecode.processors.rule import Logits, rule

_BIAS = Range(allow_neg_inf=True)

AllowedFn: TypeAlias = Callable[[int, Int[Tensor, "length"]], IdsLike]


@rowwise
@dataclass(frozen=True)
class SuppressTokens:
    tokens: TokenIds
    at_start: bool

    def __call__(self, logits: Logits, state: State) -> Logits:
        banned = logits.index_fill(1, self.tokens.within(logits), -torch.inf)
        return banned.where((state.new_length == 0)[:, None], logits) if self.at_start else banned


def suppress_tokens(ids: IdsLike, *, at_start: bool = False) -> Processor:
    """Ban the given tokens: always, or with `at_start` only as the first token of a completion.

    >>> state = fd.init(counter, [[0]], max_new_tokens=1)
    >>> fd.suppress_tokens([1])(torch.zeros(1, 3), state).tolist()
    [[0.0, -inf, 0.0]]
    """
    return SuppressTokens(token_ids("suppress_tokens", ids), at_start)


@rowwise
@dataclass(frozen=True, eq=False)
class Bias:
    """Adds to the last token of each sequence, in the rows that end with the rest of it."""

    sequences: Sequences

    def __call__(self, logits: Logits, state: State, bias: Float[Tensor, "*#rows count"]) -> Logits:
        added = to_device(bias.to(logits.dtype), logits.device).where(self.sequences.begun(state), 0)
        return logits.index_add(1, self.sequences.tokens.within(logits)[:, -1], added)


def sequence_bias(
    biases: Mapping[tuple[int, ...], Setting] | Mapping[int, Setting] | Sequence[Sequence[object]],
) -> Processor:
    """Add a bias to the last token of a sequence whenever the rest of it has just been seen.

    `biases` maps tuples of ids to numbers (`-inf` bans), or lists `[ids, bias]` pairs.

    >>> state = fd.init(counter, [[0]], max_new_tokens=1)
    >>> fd.sequence_bias({(0, 2): 5.0, (1, 1): 5.0})(torch.zeros(1, 3), state).tolist()
    [[0.0, 0.0, 5.0]]
    """
    return _biased("sequence_bias", biases)


def logit_bias(biases: Mapping[int, Setting]) -> Processor:
    """Add a bias to single tokens.

    >>> fd.logit_bias({1: 2.0, 2: -torch.inf})(torch.zeros(1, 3), fd.init(counter, [[0]], max_new_tokens=1)).tolist()
    [[0.0, 2.0, -inf]]
    """
    return _biased("logit_bias", biases)


def bad_words_ids(words: TensorLike) -> Processor:
    """Never complete any of these sequences of ids.

    >>> state = fd.init(counter, [[0]], max_new_tokens=1)
    >>> fd.bad_words_ids([[0, 2], [1, 1]])(torch.zeros(1, 3), state).tolist()
    [[0.0, 0.0, -inf]]
    """
    banned = sequences("bad_words_ids", words)
    return partial(Bias(banned), bias=torch.tensor([-torch.inf]).expand(len(banned.tokens.ids)))


def _biased(name: str, biases: Any) -> Processor:
    try:
        pairs = [(ids, bias) for ids, bias in (biases.items() if isinstance(biases, Mapping) else biases)]
    except (TypeError, ValueError):
        raise DecodeError(f"`{name}` must map token ids to biases, or be a list of [ids, bias] pairs.") from None
    pairs = [([ids] if isinstance(ids, int) else ids, bias) for ids, bias in pairs]
    # Plain numbers, of which there may be thousands, are added in one go.
    numbers = [(ids, bias) for ids, bias in pairs if isinstance(bias, int | float)]
    values = RowSetting(name, [bias for _, bias in numbers], _BIAS).given
    assert isinstance(values, Tensor)
    fixed = partial(Bias(sequences(name, [ids for ids, _ in numbers])), bias=values)
    others = [(ids, bias) for ids, bias in pairs if not isinstance(bias, int | float)]
    return chain(fixed, *(rule(Bias(sequences(name, [ids])), **{name: (bias, _BIAS)}) for ids, bias in others))


@dataclass(frozen=True)
class AllowedTokens:
    allowed: AllowedFn

    @property
    def rowwise_if(self) -> tuple[object, ...]:
        return (self.allowed,)  # which is told the index of each row

    def __call__(self, logits: Logits, state: State) -> Logits:
        require_values(state.new_ids, "`prefix_allowed_tokens_fn`")
        keep = state.finished[:, None].expand_as(logits).clone()
        for row, (tokens, finished) in enumerate(zip(history(state), state.finished.tolist(), strict=True)):
            if not finished:
                allowed = token_ids("prefix_allowed_tokens_fn", self.allowed(row, tokens[tokens >= 0]))
                keep[row, allowed.within(logits)] = True
        return logits.masked_fill(~keep, -torch.inf)


def prefix_allowed_tokens_fn(allowed: AllowedFn) -> Processor:
    """Keep only the ids that `allowed(row, tokens)` lists. It gets each live row's index and its unpadded tokens.

    >>> state = fd.init(counter, [[0]], max_new_tokens=1)
    >>> fd.prefix_allowed_tokens_fn(lambda row, tokens: [2])(torch.zeros(1, 3), state).tolist()
    [[-inf, -inf, 0.0]]
    """
    if not callable(allowed):
        raise DecodeError(f"`prefix_allowed_tokens_fn` must be a function, got a {type(allowed).__name__}.")
    return AllowedTokens(allowed)
