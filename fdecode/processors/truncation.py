"""Processors that reshape a row's distribution, or cut off its tail by rank.

Each cut is a threshold on the score, so tokens that tie at it all stay, in any batch and on any device.
"""

from __future__ import annotations

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.state import State
from fdecode.core.tracing import host_array, on_host
from fdecode.processors.compose import Processor
from fdecode.processors.settings import NON_NEGATIVE, PROBABILITY, Setting, rule, sized_rule

_BLOCK, _FEW, _SHORT = 32, 128, 2**16
_BANDS, _BANDS_PER_NAT = 2048, 64


def temperature(value: Setting) -> Processor:
    """Divide the logits by `value`. At 0 only the best token is left, so that row is greedy."""
    return rule(_temperature, temperature=(value, NON_NEGATIVE))


def _temperature(
    logits: Float[Tensor, "batch vocab"], state: State, value: Float[Tensor, "batch 1"]
) -> Float[Tensor, "batch vocab"]:
    greedy = value < 1e-30  # dividing by less would overflow
    scaled = logits / value.masked_fill(greedy, 1)
    if on_host(logits) and not greedy.any():
        return scaled
    others = torch.arange(logits.shape[1], device=logits.device) != logits.argmax(-1, keepdim=True)
    return scaled.masked_fill(greedy & others, -torch.inf)


def top_k(k: Setting) -> Processor:
    """Keep the `k` best tokens. 0 keeps all."""
    return sized_rule(_top_k, "top_k", k)


def _top_k(
    logits: Float[Tensor, "batch vocab"], state: State, k: Int[Tensor, "batch 1"], *, most: int | None
) -> Float[Tensor, "batch vocab"]:
    vocab = logits.shape[1]
    short_row = logits.shape[0] == 1 and vocab <= _SHORT
    if short_row and not logits.requires_grad and (scores := host_array(logits)) is not None:
        # Here the many small operations below cost more than NumPy's pass over all scores.
        rank = vocab - min(int(k) or vocab, vocab)
        return torch.from_numpy(np.where(scores < np.partition(scores[0], rank)[rank], -np.inf, scores))
    cuts = (k > 0) & (k < vocab)
    if on_host(logits):
        most = max(k[cuts].tolist(), default=1)
    count = max(1, min(vocab if most is None else most + 1, vocab))  # one more, to see a tie at the cut
    best, ids = largest(logits, count)
    return _cut(logits, best.gather(1, (k - 1).where(cuts, 0)).where(cuts, -torch.inf), best, ids)


def largest(
    scores: Float[Tensor, "batch vocab"], count: int
) -> tuple[Float[Tensor, "batch count"], Int[Tensor, "batch count"]]:
    """`topk`. The best few lie within the few blocks with the highest maxima, which a CPU finds much faster."""
    batch, vocab = scores.shape
    if not on_host(scores) or 4 * count * _BLOCK > vocab:
        return tuple(scores.topk(count))  # pyright: ignore[reportReturnType]
    whole = vocab - vocab % _BLOCK
    blocks = scores[:, :whole].unflatten(1, (-1, _BLOCK)).amax(2).topk(count, sorted=False).indices
    ids = (blocks[..., None] * _BLOCK + torch.arange(_BLOCK)).flatten(1)
    ids = torch.cat([ids, torch.arange(whole, vocab).expand(batch, -1)], dim=1)
    best, order = scores.gather(1, ids).topk(count)
    return best, ids.gather(1, order)


def _cut(
    logits: Float[Tensor, "batch vocab"],
    threshold: Float[Tensor, "batch 1"],
    best: Float[Tensor, "batch count"],
    ids: Int[Tensor, "batch count"],
) -> Float[Tensor, "batch vocab"]:
    """Ban what scores under the threshold. If only some of the `best` are left, the others need not be read."""
    if on_host(logits) and (best[:, -1:] < threshold).all():
        return torch.full_like(logits, -torch.inf).scatter_(1, ids, best.masked_fill(best < threshold, -torch.inf))
    return logits.masked_fill(logits < threshold, -torch.inf)


def top_p(p: Setting) -> Processor:
    """Keep the fewest best tokens whose probabilities add up to `p`. The best always stays."""
    return rule(_top_p, top_p=(p, PROBABILITY))


def _top_p(
    logits: Float[Tensor, "batch vocab"], state: State, p: Float[Tensor, "batch 1"]
) -> Float[Tensor, "batch vocab"]:
    if on_host(logits) and logits[:, :_FEW].isneginf().any():
        best, ids = largest(logits, min(_FEW, logits.shape[1]))
        if best[:, -1].isneginf().all():  # after a top-k, these few hold all the probability
            return _cut(logits, _nucleus_edge(best, best.softmax(-1), p), best, ids)
    return logits.masked_fill(logits < _nucleus_edge(logits, logits.softmax(-1), p), -torch.inf)


def typical_p(p: Setting) -> Processor:
    """Keep the tokens whose surprise is nearest the entropy, up to a total probability of `p` (Meister et al. 2023)."""
    return rule(_typical_p, typical_p=(p, PROBABILITY))


def _typical_p(
    logits: Float[Tensor, "batch vocab"], state: State, p: Float[Tensor, "batch 1"]
) -> Float[Tensor, "batch vocab"]:
    logprobs = logits.log_softmax(-1)
    probs = logprobs.exp()
    typicality = -(logprobs + entropy(probs)).abs()
    return logits.masked_fill(typicality < _nucleus_edge(typicality, probs, p), -torch.inf)


def entropy(probs: Float[Tensor, "batch vocab"]) -> Float[Tensor, "batch 1"]:
    return torch.special.entr(probs).sum(-1, keepdim=True)


def _nucleus_edge(
    scores: Float[Tensor, "batch vocab"], probs: Float[Tensor, "batch vocab"], p: Float[Tensor, "batch 1"]
) -> Float[Tensor, "batch 1"]:
    """The score of the token at which `probs`, added up from the best score down, reach `p`."""
    scores, probs, count = scores.detach(), probs.detach(), scores.shape[1]
    wanted, last = p, count - 1
    if on_host(scores) and count > _BANDS and len(scores):
        # Sorting is dear. Add up the probability in bands of score, and sort only the band in which `p` is reached.
        depth = (scores.amax(-1, keepdim=True) - scores).mul_(_BANDS_PER_NAT).nan_to_num_(0)
        band = depth.clamp_(max=_BANDS - 1).long()
        upto = torch.zeros(len(scores), _BANDS + 1, dtype=torch.float64)
        upto[:, 1:] = upto[:, 1:].scatter_add(1, band, probs.double()).cumsum(1)
        edge_band = (upto[:, 1:] < p.double().minimum(upto[:, -1:])).sum(1, keepdim=True)
        outside = band != edge_band
        scores, wanted = scores.masked_fill(outside, -torch.inf), p - upto.gather(1, edge_band)
        last = (count - 1 - outside.count_nonzero(1)[:, None]).clamp(min=0)
        count = int(last.max()) + 1
    best, order = largest(scores, count)
    below = (probs.gather(1, order).cumsum(-1) < wanted).sum(-1, keepdim=True)
    # Rounding can make the sum reach 1 early, so 1 is a case of its own.
    return best.gather(1, below.clamp(max=last)).where(p < 1, -torch.inf)
