"""Attention by torch's `varlen_attn`, which takes rows of any lengths in one call, with no padding and no mask.

Its block table wants pages of 256 tokens, while the pool gives out single slots. So it is shown the pool as pages that
overlap, one from each slot on. A row that lies in one run of slots is then read where it is:

    slots   0 | a b c d e | x y         with pages of 3, the tables are [1, 4] and [6]
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.attention import varlen

from fdecode.core.base.transfers import send
from fdecode.core.cache.layout import Numbers
from fdecode.core.cache.pool import PAGE, Block, Pool
from fdecode.core.cache.reads import Span

Queries = Float[Tensor, "_tokens _heads _dim"]


class VarlenRead:
    """Spans that end with their queries if `causal`, and otherwise are wholly visible to them."""

    def __init__(self, spans: Sequence[Span], window: int | None, *, causal: bool) -> None:
        self.queries = np.concatenate([span.queries for span in spans])
        self.counts = np.array([len(span.queries) for span in spans])
        rows = [span.keys if window is None else span.keys[-(window - 1 + len(span.queries)) :] for span in spans]
        self.lengths, self.block = np.array(list(map(len, rows))), Block(np.concatenate(rows)[None])
        self.window = (-1 if window is None else window - 1, 0 if causal else -1)
        self.kept: dict[object, list[Int[Tensor, "..."]]] = {}  # the kernel's indices, which layers share

    def attend(self, pool: Pool, layer: int, queries: Queries, scale: float) -> tuple[Queries, Queries]:
        """The result for each of its queries, and the log of the softmax's denominator."""
        with pool.lock:
            keys, starts = pool.pages(2 * layer, self.block, self.lengths, queries.dtype)
            values, _ = pool.pages(2 * layer + 1, self.block, self.lengths, queries.dtype)
        if (key := (queries.device, starts.tobytes())) not in self.kept:
            self.kept[key] = [send(each.astype(np.int32), queries.device) for each in self._indices(starts)]
        query_starts, key_starts, lengths, table = self.kept[key]
        mixed, total = varlen.varlen_attn(
            queries if queries.stride(2) == 1 else queries.contiguous(),
            keys,
            values,
            query_starts,
            key_starts,
            int(self.counts.max()),
            int(self.lengths.max()),
            return_aux=varlen.AuxRequest(lse=True),
            scale=scale,
            window_size=self.window,
            enable_gqa=queries.shape[1] > keys.shape[2],
            seqused_k=lengths,
            block_table=table,
        )
        return mixed, total.T[..., None]

    def _indices(self, starts: Numbers) -> list[Int[np.ndarray, "..."]]:
        firsts = np.arange(0, self.lengths.max(), PAGE)
        table = (starts[:, None] + firsts) * (firsts < self.lengths[:, None])
        return [np.append(0, self.counts.cumsum()), np.append(0, self.lengths.cumsum()), self.lengths, table]
