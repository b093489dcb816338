"""How a beam search scores and picks. The variants override parts of the plain one."""

from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fdecode.core import public as fd
from fdecode.processors.ranking import largest


@dataclass(frozen=True, eq=False)
class Extensions:
    """Ways to extend each prompt's beams by one token. A rank of -inf marks an empty place."""

    beam: Int[Tensor, "batch n"]
    token: Int[Tensor, "batch n"]
    rank: Float[Tensor, "batch n"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Search:
    """Plain beam search, as in transformers. A hypothesis has a `cum_logprob`, and a `rank` that it competes by.

    Every method sees one group of beams: `beams` has `width` rows for each prompt.
    """

    width: int
    num_candidates: int
    length_penalty: float
    early_stopping: bool | Literal["never"]
    groups: int = 1
    diversity_penalty: float = 0.0

    def step_logprobs(self, logprobs: Float[Tensor, "rows vocab"]) -> Float[Tensor, "rows vocab"]:
        """What each token adds to a cumulative log-probability, given the processed log-probabilities."""
        return logprobs

    def propose(
        self, beams: fd.State, cum_logprobs: Float[Tensor, "batch width vocab"], ranks: Float[Tensor, "batch width"]
    ) -> Extensions:
        return best_of(cum_logprobs, self.num_candidates)

    def prioritize(
        self, candidates: fd.State, ranks: Float[Tensor, "batch n"]
    ) -> tuple[Float[Tensor, "batch n"], Bool[Tensor, "batch n"]]:
        """Each candidate's priority for a place in the beam, and whether it may count as a result if it has ended."""
        place = ranks.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        return ranks, place < self.width

    def normalized(self, score: Float[Tensor, "*shape"], length: Int[Tensor, "*#shape"]) -> Float[Tensor, "*shape"]:
        return score / length.clamp(min=1).to(score.dtype) ** self.length_penalty

    def final_rank(self, rank: Float[Tensor, "*shape"], length: Int[Tensor, "*#shape"]) -> Float[Tensor, "*shape"]:
        """What results compete by."""
        return self.normalized(rank, length)

    def reported(
        self,
        final_rank: Float[Tensor, "batch n"],
        cum_logprob: Float[Tensor, "batch n"],
        length: Int[Tensor, "batch n"],
    ) -> Float[Tensor, "batch n"]:
        """A result's score."""
        return final_rank

    def best_attainable(
        self, best: Float[Tensor, "searches"], length: Int[Tensor, "searches"], budget: Int[Tensor, "searches"]
    ) -> Float[Tensor, "searches"]:
        """The highest final rank that the best live beam can reach. It is a true bound only under "never"."""
        if self.early_stopping is True:
            return torch.full_like(best, -torch.inf)
        return self.final_rank(best, budget if self.early_stopping == "never" and self.length_penalty > 0 else length)


def best_of(scores: Float[Tensor, "batch width vocab"], count: int) -> Extensions:
    _, width, vocab = scores.shape
    rank, index = largest(scores.flatten(1), min(count, width * vocab))
    return Extensions(index // vocab, index % vocab, rank)
