"""Try `varlen_attn` against plain attention, since what it takes depends on the GPU and on torch's version."""

import functools

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from fdecode.core.cache.pool import PAGE, Block, Pool
from fdecode.core.cache.reads import Span
from fdecode.core.cache.varlen import Queries, VarlenRead

_QUERIES = ((1, 1, 1), (3, 1, 20))  # of each row, in a decode step and in another call
_KEYS = (5, PAGE + 7, 40)


@functools.cache
def kernel_fault(device: torch.device, dtype: torch.dtype, heads: int, groups: int, dim: int) -> str | None:
    """Why the kernel cannot serve such heads, or None if it can."""
    if device.type == "cpu" or dtype not in (torch.float16, torch.bfloat16):
        return "it needs half precision on an accelerator"
    generator = torch.Generator().manual_seed(0)
    keys, values = torch.randn(2, groups, sum(_KEYS), dim, generator=generator, device="cpu").to(dtype)
    pool = Pool()
    rows = np.split(tokens := pool.new_numbers(keys.shape[1]), np.cumsum(_KEYS)[:-1])
    pool.layout = pool.layout.repacked(tokens, [tokens[None]], 0, paged=False, room=0)
    for index, entries in enumerate((keys, values)):
        pool.write(index, Block(tokens[None]), entries[None].to(device))
    try:
        for counts in _QUERIES:
            queries = torch.randn(sum(counts), heads, dim, generator=generator, device="cpu").to(dtype)
            spans = [Span(range(count), (), row, 0) for count, row in zip(counts, rows, strict=True)]
            for window, causal in ((None, False), (None, True), (4, True)):
                found = VarlenRead(spans, window, causal=causal).attend(pool, 0, queries.to(device), dim**-0.5)
                parts = zip(queries.split(counts), keys.split(_KEYS, 1), values.split(_KEYS, 1), strict=True)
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
