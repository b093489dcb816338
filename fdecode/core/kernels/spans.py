"""Plan the work of the attention kernel, as one array of integers that every layer of a call reads.

A row's positions are cut into spans of 256. Attention over each span is summed by itself, and those partial results
are folded in order. So a token gets the same bits however the spans are dealt out, and in any batch.

A *task* has some tokens read some spans. A row with few queries has a task for each span, so that a long row keeps the
whole GPU busy. Rows with the same slot at the end of a span have the same keys in it, and share that task:

    spans    0      1      2
    row a    1 .. 9 10..17 18 19       tasks: span 0 for a, b and c; span 1 for a and b; span 1 for c;
    row b    1 .. 9 10..17 20                 span 2 for a; span 2 for b
    row c    1 .. 9 21 22

The array has, one after another:

    header   the number of tasks, and where they begin
    tokens   for each: how many positions it sees, its first partial result, their number, and the slot to write
    order    the tokens, with those that share spans side by side
    tasks    for each: where its tokens are in `order`, their number, where position 0 of its slots would be, and
             the first and the last-plus-one position that it reads
    slots    of each row, but for the spans that it shares with the one before
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Int32

SPAN = 256
HEADER, PER_TOKEN, PER_TASK = 2, 4, 5
_FEW_QUERIES = 32  # a row with no more is always split into its spans
_BUSY_QUERIES = (
    512  # those of the other rows keep the GPU busy if they are more, and each task then reads all its spans
)
_MOST_PARTIALS = 2**14  # as it does if splitting those rows would need room for more

_PerRow = Int[np.ndarray, "rows"]


class SpanPlan(NamedTuple):
    numbers: Int32[np.ndarray, "_"]
    partials: int


def tile_size(dim: int, itemsize: int) -> int:
    """The keys in one matmul, and the pairs of a token and a head. A few such tiles fit in shared memory.

    It must not depend on the call, or a token's bits would.
    """
    return max(16, min(128, 2**15 // (itemsize << (dim - 1).bit_length())) // itemsize)


def plan_tasks(
    rows: Sequence[Int[np.ndarray, "_"]],
    counts: Sequence[int],
    tile: int,
    writes: Sequence[int] = (),
    *,
    splits_prefills: bool = True,
) -> SpanPlan:
    """The last `counts` slots of the rows are the call's tokens, in order. A task has at most `tile` of them.

    If `writes` has more slots than there are tokens, the others are padding, which sees nothing.
    """
    lengths, queries = np.fromiter(map(len, rows), np.int64, len(rows)), np.array(counts, np.int64)
    is_split = queries <= _FEW_QUERIES
    many = queries[~is_split]
    is_split |= splits_prefills and many.sum() <= _BUSY_QUERIES and many @ lengths[~is_split] <= _MOST_PARTIALS * SPAN
    seen = (lengths - queries + 1).repeat(queries) + _counting(queries)
    partials = np.where(is_split.repeat(queries), -(-seen // SPAN), 1)
    tokens = np.zeros((max(len(seen), len(writes)), PER_TOKEN), np.int64)
    tokens[: len(seen), :3] = np.stack([seen, _starts(partials), partials], 1)
    tokens[: len(writes), 3] = writes

    by_prefix, is_shared = _sharing(rows, lengths, is_split)
    offsets, lengths, queries, is_split = (each[by_prefix] for each in (_starts(queries), lengths, queries, is_split))
    order, skipped = offsets.repeat(queries) + _counting(queries), is_shared.sum(1) * SPAN
    slots = [rows[row][start:] for row, start in zip(by_prefix.tolist(), skipped.tolist(), strict=True)]

    # A run is one span of some neighbouring rows. It is read through the slots of the first of them.
    span, row = np.nonzero(np.arange(is_shared.shape[1])[:, None] * SPAN < np.where(is_split, lengths, 1))
    runs = np.flatnonzero(~is_shared[row, span])
    sizes = np.add.reduceat(queries[row], runs)
    pieces = -(-sizes // tile)
    row, begin, done = row[runs].repeat(pieces), span[runs].repeat(pieces) * SPAN, _counting(pieces) * tile
    order_at = HEADER + tokens.size
    tasks_at = order_at + len(order)
    origins = tasks_at + len(row) * PER_TASK + _starts(lengths - skipped) - skipped
    tasks = (
        order_at + _starts(queries)[row] + done,
        np.minimum(tile, sizes.repeat(pieces) - done),
        origins[row],
        begin,
        np.where(is_split[row], begin + SPAN, lengths[row]),
    )
    parts = [np.array([len(row), tasks_at]), tokens.ravel(), order, np.stack(tasks, 1).ravel(), *slots]
    return SpanPlan(np.concatenate(parts, dtype=np.int32), int(partials.sum()))


def _sharing(
    rows: Sequence[Int[np.ndarray, "_"]], lengths: _PerRow, is_split: Bool[np.ndarray, "rows"]
) -> tuple[_PerRow, Bool[np.ndarray, "rows spans"]]:
    """The rows in the order of their prefixes, and which spans each then has in common with the one before."""
    ends = np.zeros((len(rows), -(-lengths.max() // SPAN)), np.int64)
    ends[np.arange(ends.shape[1]) < lengths[:, None] // SPAN] = np.concatenate([row[SPAN - 1 :: SPAN] for row in rows])
    ends[~is_split] = 0
    ends = ends[order := np.lexsort(ends.T[::-1])]
    is_shared = np.zeros(ends.shape, bool)
    is_shared[1:] = (ends[1:] == ends[:-1]) & (ends[1:] > 0)
    return order, is_shared


def _starts(sizes: Int[np.ndarray, "n"]) -> Int[np.ndarray, "n"]:
    return sizes.cumsum() - sizes


def _counting(sizes: Int[np.ndarray, "_"]) -> Int[np.ndarray, "_"]:
    """For sizes 2 and 3, that is 0 1 0 1 2."""
    return np.arange(sizes.sum()) - _starts(sizes).repeat(sizes)
