"""How a beam search scores and picks. The variants override parts of the plain one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fdecode.core.state import State
from fdecode.processors.truncation import largest


@dataclass(frozen=True, eq=False)
class Proposals:
    """Ways to extend each prompt's beams by one token. One with a rank of -inf is none."""

    beam: Int[Tensor, "batch n"]
    token: Int[Tensor, "batch n"]
    rank: Float[Tensor, "batch n"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Search:
    """Plain beam search, as in transformers. A hypothesis has a `total` log-probability, and a `rank` to compete by.

    Every method sees one group of beams: `beams` has `width` rows for each prompt.
    """

    width: int
    proposals: int
    length_penalty: float
    early_stopping: bool | Literal["never"]
    groups: int = 1
    diversity_penalty: float = 0.0

    def gains(self, logprobs: Float[Tensor, "rows vocab"]) -> Float[Tensor, "rows vocab"]:
        """What each token adds to a total, given the processed log-probabilities."""
        return logprobs

    def propose(
        self, beams: State, totals: Float[Tensor, "batch width vocab"], ranks: Float[Tensor, "batch width"]
    ) -> Proposals:
        return best_of(totals, self.proposals)

    def sort_out(
        self, tried: State, ranks: Float[Tensor, "batch n"]
    ) -> tuple[Float[Tensor, "batch n"], Bool[Tensor, "batch n"]]:
        """Each proposal's claim to a place in the beam, and whether it may count as a result if it has ended."""
        place = ranks.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        return ranks, place < self.width

    def normalized(self, score: Float[Tensor, "*shape"], length: Int[Tensor, "*#shape"]) -> Float[Tensor, "*shape"]:
        return score / length.clamp(min=1).to(score.dtype) ** self.length_penalty

    def final_rank(self, rank: Float[Tensor, "*shape"], length: Int[Tensor, "*#shape"]) -> Float[Tensor, "*shape"]:
        """What results compete by."""
        return self.normalized(rank, length)

    def reported(
        self, final_rank: Float[Tensor, "rows"], total: Float[Tensor, "rows"], length: Int[Tensor, "rows"]
    ) -> Float[Tensor, "rows"]:
        """A result's score."""
        return final_rank

    def hope(
        self, best: Float[Tensor, "searches"], length: Int[Tensor, "searches"], budget: Int[Tensor, "searches"]
    ) -> Float[Tensor, "searches"]:
        """The final rank that the best live beam is taken to reach at most. Only "never" makes that a true bound."""
        if self.early_stopping is True:
            return torch.full_like(best, -torch.inf)
        return self.final_rank(best, budget if self.early_stopping == "never" and self.length_penalty > 0 else length)


def best_of(scores: Float[Tensor, "batch width vocab"], count: int) -> Proposals:
    _, width, vocab = scores.shape
    rank, index = largest(scores.flatten(1), min(count, width * vocab))
    return Proposals(index // vocab, index % vocab, rank)
