"""Processors that steer how long a completion is."""

from dataclasses import dataclass

import torch

from fdecode.core.public import DecodeError, State, rowwise
from fdecode.extend import Setting, eos_mask
from fdecode.processors.compose import Processor
from fdecode.processors.matching import IdsLike, TokenIds, token_ids
from fdecode.processors.ranking import ban
from fdecode.processors.rule import COUNT, POSITIVE, Logits, RowFloats, RowInts, rule


def min_new_tokens(n: Setting) -> Processor:
    """Ban the state's eos ids until a row has `n` new tokens.

    >>> state = fd.init(counter, [[0]], max_new_tokens=4, eos_token_id=1)
    >>> fd.completions(fd.run(partial(fd.greedy_step, counter, process=fd.min_new_tokens(2)), state))
    [[0, 0, 1]]
    """
    return rule(_min_new_tokens, min_new_tokens=(n, COUNT))


def _min_new_tokens(logits: Logits, state: State, n: RowInts) -> Logits:
    return ban(logits, state.new_length < n[:, 0], eos_mask(state))


def min_length(n: Setting) -> Processor:
    """Ban the state's eos ids until a row has `n` tokens, its prompt included and its padding not.

    >>> state = fd.init(counter, [[0]], max_new_tokens=4, eos_token_id=1)
    >>> fd.completions(fd.run(partial(fd.greedy_step, counter, process=fd.min_length(2)), state))
    [[0, 1]]
    """
    return rule(_min_length, min_length=(n, COUNT))


def _min_length(logits: Logits, state: State, n: RowInts) -> Logits:
    return _min_new_tokens(logits, state, n - (state.length - state.new_length)[:, None])


def exponential_decay_length_penalty(start: Setting, factor: Setting) -> Processor:
    """After `start` new tokens, raise the eos scores by their size times `factor ** (tokens past start) - 1`.

    >>> state = fd.append(fd.init(counter, [[0]], max_new_tokens=9, eos_token_id=0), [[1, 2, 3]])
    >>> fd.exponential_decay_length_penalty(1, 2)(torch.ones(1, 10), state)[0, :2].tolist()
    [4.0, 1.0]
    """
    return rule(_exponential_decay, start=(start, COUNT), factor=(factor, POSITIVE))


def _exponential_decay(logits: Logits, state: State, start: RowInts, factor: RowFloats) -> Logits:
    largest = torch.finfo(logits.dtype).max  # an infinite score has no softmax
    growth = (factor ** (state.new_length[:, None] - start).clamp(min=0) - 1).clamp(max=largest)
    raised = (logits + logits.abs() * growth).clamp(max=largest)
    return raised.where(eos_mask(state) & logits.isfinite(), logits)  # a banned eos stays banned


@rowwise
@dataclass(frozen=True)
class Forced:
    tokens: TokenIds
    last: bool

    def __call__(self, logits: Logits, state: State) -> Logits:
        now = state.new_length == state.max_new_tokens - 1 if self.last else state.length == 1
        only = logits.new_full(logits.shape[1:], -torch.inf).index_fill(0, self.tokens.within(logits), 0)
        return only.where(now[:, None], logits)


def forced_bos_token_id(token: IdsLike) -> Processor:
    """Force the token that follows a prompt of one token, such as a decoder's start token.

    >>> state = fd.init(counter, [[0]], max_new_tokens=3)
    >>> fd.completions(fd.run(partial(fd.greedy_step, counter, process=fd.forced_bos_token_id(7)), state))
    [[7, 8, 9]]
    """
    return Forced(_nonempty_ids("forced_bos_token_id", token), last=False)


def forced_eos_token_id(tokens: IdsLike) -> Processor:
    """Force one of `tokens` into the last place of a row's budget.

    >>> state = fd.init(counter, [[0]], max_new_tokens=3)
    >>> fd.completions(fd.run(partial(fd.greedy_step, counter, process=fd.forced_eos_token_id(7)), state))
    [[1, 2, 7]]
    """
    return Forced(_nonempty_ids("forced_eos_token_id", tokens), last=True)


def _nonempty_ids(name: str, ids: IdsLike) -> TokenIds:
    tokens = token_ids(name, ids)
    if not len(tokens.ids):
        raise DecodeError(f"`{name}` needs at least one id.")
    return tokens
