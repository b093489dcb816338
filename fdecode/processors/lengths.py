"""Processors that steer how long a completion is."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fdecode.core.convert import TensorLike
from fdecode.core.errors import DecodeError
from fdecode.core.state import Finish, State
from fdecode.core.tracing import host_array
from fdecode.processors.compose import Processor
from fdecode.processors.settings import COUNT, POSITIVE, Setting, TokenIds, rule, token_ids


def min_new_tokens(n: Setting) -> Processor:
    """Ban the state's eos ids until a row has `n` new tokens."""
    return rule(_min_new_tokens, min_new_tokens=(n, COUNT))


def _min_new_tokens(
    logits: Float[Tensor, "batch vocab"], state: State, n: Int[Tensor, "batch 1"]
) -> Float[Tensor, "batch vocab"]:
    if logits.requires_grad or (scores := host_array(logits)) is None:
        return logits.masked_fill((state.new_length[:, None] < n) & is_eos(state), -torch.inf)
    early, ids = state.new_length.numpy() < n.numpy()[:, 0], state.endings.numpy()[:-1] == int(Finish.EOS)
    scores = scores.copy()
    scores[early.nonzero()[0][:, None], ids.nonzero()[0]] = -torch.inf
    return torch.from_numpy(scores)


def min_length(n: Setting) -> Processor:
    """Ban the state's eos ids until a row has `n` tokens, its prompt included and its padding not."""
    return rule(_min_length, min_length=(n, COUNT))


def _min_length(
    logits: Float[Tensor, "batch vocab"], state: State, n: Int[Tensor, "batch 1"]
) -> Float[Tensor, "batch vocab"]:
    return _min_new_tokens(logits, state, n - state.prompt.length[:, None])


def exponential_decay_length_penalty(start: Setting, factor: Setting) -> Processor:
    """After `start` new tokens, raise the eos scores by their size times `factor ** (tokens past start) - 1`."""
    return rule(_exponential_decay, start=(start, COUNT), factor=(factor, POSITIVE))


def _exponential_decay(
    logits: Float[Tensor, "batch vocab"], state: State, start: Int[Tensor, "batch 1"], factor: Float[Tensor, "batch 1"]
) -> Float[Tensor, "batch vocab"]:
    largest = torch.finfo(logits.dtype).max  # an infinite score has no softmax
    growth = (factor ** (state.new_length[:, None] - start).clamp(min=0) - 1).clamp(max=largest)
    raised = (logits + logits.abs() * growth).clamp(max=largest)
    return raised.where(is_eos(state) & logits.isfinite(), logits)  # a banned eos stays banned


@dataclass(frozen=True)
class Forced:
    tokens: TokenIds
    last: bool

    def __call__(self, logits: Float[Tensor, "batch vocab"], state: State) -> Float[Tensor, "batch vocab"]:
        now = state.new_length == state.max_new_tokens - 1 if self.last else state.length == 1
        only = logits.new_full(logits.shape[1:], -torch.inf).index_fill(0, self.tokens.within(logits), 0)
        return only.where(now[:, None], logits)


def forced_bos_token_id(token: TensorLike) -> Processor:
    """Force the token that follows a prompt of one token, such as a decoder's start token."""
    return Forced(_some("forced_bos_token_id", token), last=False)


def forced_eos_token_id(tokens: TensorLike) -> Processor:
    """Force one of `tokens` into the last place of a row's budget."""
    return Forced(_some("forced_eos_token_id", tokens), last=True)


def _some(name: str, ids: TensorLike) -> TokenIds:
    tokens = token_ids(name, ids)
    if not len(tokens.ids):
        raise DecodeError(f"`{name}` needs at least one id.")
    return tokens


def is_eos(state: State) -> Bool[Tensor, "vocab"]:
    return state.endings[:-1] == int(Finish.EOS)
