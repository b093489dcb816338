"""Stochastic beam search (Kool, van Hoof and Welling 2019): a sample of sequences without replacement."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode import extend
from fdecode.core import public as fd
from fdecode.steps.beams.search import Extensions, Search, best_of


@dataclass(frozen=True, eq=False, kw_only=True)
class Stochastic(Search):
    """A prefix's rank is the largest Gumbel-perturbed log-probability among the sequences that begin with it."""

    def step_logprobs(self, logprobs: Float[Tensor, "rows vocab"]) -> Float[Tensor, "rows vocab"]:
        # The children of a prefix must share out exactly its probability.
        return logprobs.log_softmax(-1).masked_fill(logprobs.isneginf(), -torch.inf)

    def propose(
        self, beams: fd.State, cum_logprobs: Float[Tensor, "batch width vocab"], ranks: Float[Tensor, "batch width"]
    ) -> Extensions:
        noisy = extend.add_gumbel_noise(cum_logprobs.flatten(0, 1), beams).reshape(cum_logprobs.shape)
        noisy, tokens = noisy.topk(min(self.num_candidates, cum_logprobs.shape[2]))  # conditioning keeps this order
        best = best_of(_with_maximum(noisy, ranks[..., None]), self.num_candidates)
        return Extensions(best.beam, tokens.flatten(1).gather(1, best.beam * tokens.shape[2] + best.token), best.rank)

    def final_rank(self, rank: Float[Tensor, "*shape"], length: Int[Tensor, "*#shape"]) -> Float[Tensor, "*shape"]:
        return rank

    def reported(
        self,
        final_rank: Float[Tensor, "batch n"],
        cum_logprob: Float[Tensor, "batch n"],
        length: Int[Tensor, "batch n"],
    ) -> Float[Tensor, "batch n"]:
        return self.normalized(cum_logprob, length)


def _with_maximum(
    noisy: Float[Tensor, "batch width n"], maximum: Float[Tensor, "batch width 1"]
) -> Float[Tensor, "batch width n"]:
    """Sorted Gumbels, conditioned on their largest being `maximum`: -log(e^-maximum - e^-largest + e^-noisy)."""
    gap = (-(noisy - noisy[..., :1]).expm1()).log() - noisy  # in this form, nothing overflows
    return (-torch.logaddexp(-maximum, gap)).masked_fill(noisy.isneginf(), -torch.inf)
