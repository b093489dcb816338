"""Processors that forbid particular tokens."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from fdecode.core.convert import TensorLike
from fdecode.core.state import State
from fdecode.processors.compose import Processor
from fdecode.processors.settings import TokenIds, token_ids


@dataclass(frozen=True)
class SuppressTokens:
    tokens: TokenIds
    at_start: bool

    def __call__(self, logits: Float[Tensor, "batch vocab"], state: State) -> Float[Tensor, "batch vocab"]:
        banned = logits.index_fill(1, self.tokens.within(logits), -torch.inf)
        return banned.where((state.new_length == 0)[:, None], logits) if self.at_start else banned


def suppress_tokens(ids: TensorLike, *, at_start: bool = False) -> Processor:
    """Ban the given tokens: always, or with `at_start` only as the first token of a completion."""
    return SuppressTokens(token_ids("suppress_tokens", ids), at_start)
