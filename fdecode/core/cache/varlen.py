"""Attention by torch's `varlen_attn`, which takes rows of any lengths in one call, with no padding and no mask.

Its block table wants pages of 256 tokens, while the pool gives out single slots. So it is shown the pool as pages that
overlap, one from each slot on. A row that lies in one run of slots is then read where it is:

    slots   0 | a b c d e | x y         with pages of 3, the tables are [1, 4] and [6]
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.attention import varlen

from fdecode.core.base.transfers import send
from fdecode.core.cache.layout import Numbers
from fdecode.core.cache.pool import PAGE, Block, Pool
from fdecode.core.cache.reads import Span

Queries = Float[Tensor, "_tokens _heads _dim"]
_TRIAL = ((1, 1, 1), (3, 1, 20))  # each row's queries in a decode step, and in another call
_TRIAL_KEYS = (5, PAGE + 7, 40)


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


@functools.cache
def kernel_fault(device: torch.device, dtype: torch.dtype, heads: int, groups: int, dim: int) -> str | None:
    """Why the kernel cannot serve such heads, or None if it can. That depends on the GPU and on torch's version."""
    if device.type == "cpu" or dtype not in (torch.float16, torch.bfloat16):
        return "it needs half precision on an accelerator"
    generator = torch.Generator().manual_seed(0)
    keys, values = torch.randn(2, groups, sum(_TRIAL_KEYS), dim, generator=generator, device="cpu").to(dtype)
    pool = Pool()
    rows = np.split(tokens := pool.new_numbers(keys.shape[1]), np.cumsum(_TRIAL_KEYS)[:-1])
    pool.layout = pool.layout.repacked(tokens, [tokens[None]], 0, paged=False, room=0)
    for index, entries in enumerate((keys, values)):
        pool.write(index, Block(tokens[None]), entries[None].to(device))
    try:
        for counts in _TRIAL:
            queries = torch.randn(sum(counts), heads, dim, generator=generator, device="cpu").to(dtype)
            spans = [Span(range(count), (), row, 0) for count, row in zip(counts, rows, strict=True)]
            for window, causal in ((None, False), (None, True), (4, True)):
                found = VarlenRead(spans, window, causal=causal).attend(pool, 0, queries.to(device), dim**-0.5)
                parts = zip(
                    queries.split(counts), keys.split(_TRIAL_KEYS, 1), values.split(_TRIAL_KEYS, 1), strict=True
                )
                expected = map(torch.cat, zip(*(_plain(*part, window, causal) for part in parts), strict=True))
                for ours, plain in zip(found, expected, strict=True):
                    torch.testing.assert_close(ours.float().cpu(), plain, atol=0.05, rtol=0.05)
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, RuntimeError, TypeError) as error:  # the last is torch 2.11's, which takes no block table
        return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
    return None


def _plain(
    queries: Queries,
    keys: Float[Tensor, "groups length dim"],
    values: Float[Tensor, "groups length dim"],
    window: int | None,
    causal: bool,
) -> tuple[Queries, Queries]:
    (count, heads, dim), (groups, length, _) = queries.shape, keys.shape
    keys, values = (each.float().repeat_interleave(heads // groups, dim=0) for each in (keys, values))
    behind = torch.from_numpy(np.subtract.outer(np.arange(length - count, length), np.arange(length)))
    scores = queries.float().transpose(0, 1) @ keys.mT * dim**-0.5
    scores = scores.masked_fill(((behind < 0) | (behind >= (window or length))) & causal, -torch.inf)
    return (scores.softmax(-1) @ values).transpose(0, 1), scores.logsumexp(-1).T[..., None]
