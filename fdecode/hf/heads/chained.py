"""Heads that draft token by token. Each step reads a hidden state, and the token that follows it.

    the target ran    a   b   c           and chose d
    layer 0 reads     a,b b,c c,d         and guesses e
    layer 1 reads       ,c  ,d  ,e        and guesses f, from the hidden states of layer 0

The last layer then goes on from its own hidden states.
"""

from abc import abstractmethod
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.base.shapes import take_columns
from fdecode.core.public import last_tokens
from fdecode.hf.heads.cache import Entries, HeadCache, additive
from fdecode.hf.heads.head import Bound, Head, longest
from fdecode.steps.assisted.models import Guesses
from fdecode.steps.assisted.protocol import DraftRequest

_CHUNK = 512  # tokens of a prompt at a time, since each has a mask of all the entries


class _Memo(NamedTuple):
    entries: Entries
    # The last tokens, whose entries in the later layers rest on guesses.
    hidden: Float[Tensor, "batch _ width"]
    positions: Int[Tensor, "batch _"]


class Step(NamedTuple):
    """The inputs of one layer."""

    hidden: Float[Tensor, "batch n width"]
    ids: Int[Tensor, "batch n"]
    positions: Int[Tensor, "batch n"]
    mask: Float[Tensor, "batch 1 n _"]
    cache: HeadCache


class ChainedHead(Head):
    @abstractmethod
    def windows(self) -> list[int | None]:
        """For each of its layers, how many entries it sees, if not all."""

    @abstractmethod
    def run(self, bound: Bound, layer: int, step: Step) -> Float[Tensor, "batch n _"]: ...

    @abstractmethod
    def logits(self, bound: Bound, hidden: Float[Tensor, "batch _"]) -> Float[Tensor, "batch _"]: ...

    def projected(self, bound: Bound, hidden: Float[Tensor, "batch n _"]) -> Float[Tensor, "batch n _"]:
        """What its first layer takes, from the target's hidden states side by side."""
        return hidden

    def guess(self, bound: Bound, request: DraftRequest, guesses: Guesses, memo: _Memo | None) -> _Memo:
        assert request.positions is not None
        hidden = self.projected(bound, torch.cat(request.hidden_states, dim=2).to(bound.like_head))
        index, depth = request.positions.to(hidden.device), len(self.windows())
        if memo is not None and depth > 1:
            index, columns = torch.cat([memo.positions, index], dim=1).sort(1)
            hidden = take_columns(torch.cat([memo.hidden, hidden], dim=1), columns)
        cache = HeadCache({} if memo is None else memo.entries, longest(request.state) + request.count)
        last = slice(max(0, index.shape[1] - depth + 1), None)
        memo = _Memo(cache.entries, hidden[:, last].clone(), index[:, last])
        ids = last_tokens(request.state, index.shape[1]).to(index.device)
        for drafted in range(max(depth, request.count)):  # every layer must see every token
            if drafted >= depth:
                hidden, ids, index = hidden[:, -1:], ids[:, -1:], (index[:, -1:] + 1).where(index[:, -1:] >= 0, -1)
            chunks = zip(*(each.split(_CHUNK, dim=1) for each in (hidden, ids, index)), strict=True)
            hidden = torch.cat([self._step(bound, min(drafted, depth - 1), cache, *each) for each in chunks], dim=1)
            token = guesses.add(self.logits(bound, hidden[:, -1])) if drafted < request.count else ids[:, :1]
            ids = torch.cat([ids[:, 1:], token.to(ids.device)], dim=1)
        return memo

    def _step(
        self,
        bound: Bound,
        layer: int,
        cache: HeadCache,
        hidden: Float[Tensor, "batch n _"],
        ids: Int[Tensor, "batch n"],
        index: Int[Tensor, "batch n"],
    ) -> Float[Tensor, "batch n _"]:
        distances = cache.distances(index)
        mask = additive((distances >= 0) & (distances < (self.windows()[layer] or cache.width)), hidden.dtype)
        return self.run(bound, layer, Step(hidden, ids, index + 1 + layer, mask, cache.at(index)))
