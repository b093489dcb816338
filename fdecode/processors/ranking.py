"""Rank a row's scores, and ban tokens by the result.

A pass over the vocabulary is slow on a CPU, so each helper has a short cut there. `bench/shortcuts.py` times them.
On a GPU a kernel finds each cut, with no sort.
"""

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fdecode.core.public import State
from fdecode.extend import host_array, on_host, threshold_by_kernel
from fdecode.processors.rule import Logits, RowFloats, RowInts, upper_bound

_BLOCK, _FEW, _SHORT = 32, 128, 2**16
_BANDS, _BANDS_PER_NAT = 2048, 64


def largest(scores: Logits, count: int) -> tuple[Float[Tensor, "batch count"], Int[Tensor, "batch count"]]:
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


def ban(logits: Logits, rows: Bool[Tensor, "batch"], tokens: Bool[Tensor, "vocab"]) -> Logits:
    """Ban a few tokens in the given rows."""
    if (scores := host_array(logits)) is None:
        return logits.masked_fill(rows[:, None] & tokens, -torch.inf)
    scores = scores.copy()
    scores[rows.numpy().nonzero()[0][:, None], tokens.numpy().nonzero()[0]] = -np.inf
    return torch.from_numpy(scores)


def keep_argmax(logits: Logits, rows: Bool[Tensor, "batch 1"]) -> Logits:
    """In the given rows, ban all but the best token."""
    if on_host(logits) and not rows.any():
        return logits
    others = torch.arange(logits.shape[1], device=logits.device) != logits.argmax(-1, keepdim=True)
    return logits.masked_fill(rows & others, -torch.inf)


def keep_largest(logits: Logits, state: State, k: RowInts, *, most: int | None) -> Logits:
    """Ban what scores under each row's `k`th best. A `k` of 0 bans nothing."""
    batch, vocab = logits.shape
    if batch == 1 and vocab <= _SHORT and (scores := host_array(logits)) is not None:
        rank = vocab - min(int(k) or vocab, vocab)
        return torch.from_numpy(np.where(scores < np.partition(scores[0], rank)[rank], -np.inf, scores))
    if (threshold := threshold_by_kernel(logits, None, k)) is not None:
        return logits.masked_fill(logits < threshold.where(k > 0, -torch.inf), -torch.inf)
    k = k.where(k < vocab, 0)
    best, ids = largest(logits, upper_bound(k, most, vocab - 1) + 1)  # one more, to see a tie at the cut
    return _ban_below(logits, best.gather(1, (k - 1).clamp(min=0)).where(k > 0, -torch.inf), best, ids)


def keep_nucleus(logits: Logits, state: State, p: RowFloats) -> Logits:
    """Ban what scores under the token at which the probabilities, from the best down, add up to `p`."""
    if on_host(logits) and logits[:, :_FEW].isneginf().any():
        best, ids = largest(logits, min(_FEW, logits.shape[1]))
        if best[:, -1].isneginf().all():  # after a top-k, these few hold all the probability
            return _ban_below(logits, nucleus_threshold(best, best.softmax(-1), p), best, ids)
    return logits.masked_fill(logits < nucleus_threshold(logits, logits.softmax(-1), p), -torch.inf)


def _ban_below(
    logits: Logits, threshold: RowFloats, best: Float[Tensor, "batch count"], ids: Int[Tensor, "batch count"]
) -> Logits:
    """Ban what scores under the threshold. If only some of the `best` are left, the others need not be read."""
    if on_host(logits) and (best[:, -1:] < threshold).all():
        return torch.full_like(logits, -torch.inf).scatter_(1, ids, best.masked_fill(best < threshold, -torch.inf))
    return logits.masked_fill(logits < threshold, -torch.inf)


def nucleus_threshold(scores: Logits, probs: Logits, p: RowFloats) -> RowFloats:
    """The score of the token at which `probs`, added up from the best score down, reach `p`."""
    scores, probs, count = scores.detach(), probs.detach(), scores.shape[1]
    if (threshold := threshold_by_kernel(scores, probs, p)) is not None:
        return threshold.where(p < 1, -torch.inf)
    wanted, last = p, count - 1
    if on_host(scores) and count > _BANDS and len(scores):
        # Sorting is slow. Add up the probability in bands of score, and sort only the band in which `p` is reached.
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
