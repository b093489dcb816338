"""Processors that steer how long a completion is."""

from __future__ import annotations

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fdecode.core.state import Finish, State
from fdecode.processors.compose import Processor
from fdecode.processors.settings import COUNT, Setting, rule


def min_new_tokens(n: Setting) -> Processor:
    """Ban the state's eos ids until a row has `n` new tokens."""
    return rule(_min_new_tokens, min_new_tokens=(n, COUNT))


def _min_new_tokens(
    logits: Float[Tensor, "batch vocab"], state: State, n: Int[Tensor, "batch 1"]
) -> Float[Tensor, "batch vocab"]:
    return logits.masked_fill((state.new_length[:, None] < n) & is_eos(state), -torch.inf)


def is_eos(state: State) -> Bool[Tensor, "vocab"]:
    return state.endings[:-1] == int(Finish.EOS)
