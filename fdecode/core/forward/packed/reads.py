"""Plan a packed call's attention: which queries read which cached tokens together.

A prefix that several rows share is read once, by all their queries. What is left of each row is its tail:

    a b c d | e f G       one read of `a b c d` for G, J and K,
            | h i J K     and one of the two tails, as a padded block

The plan follows from the tables alone, never from where the tokens lie, so the same call always rounds the same way.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from fdecode.core.base.transfers import send
from fdecode.core.cache.slots import Block, Index, Numbers
from fdecode.core.forward.packed.batch import Segment

FEW_QUERIES = 32  # with more, a row's attention is bound by arithmetic, and gains nothing from a shared read
_MOST_QUERIES = 512  # of one row in one read
_MOST_SCORES = 2**22  # of one head in one read, which bounds its mask and its gather
_LEAST_SAVED = 64  # tokens not read, under which another read costs more
_READ_COST = 8  # reading a key from memory, in queries that attend to it
_CALL_COST = 4096  # another read, in the same unit


class Span(NamedTuple):
    """Queries, by their index in the call and their position, and the keys that they read, from position `first`."""

    queries: Sequence[int]
    positions: Sequence[int]
    keys: Numbers
    first: int


class Read:
    """Spans as one padded batch: their queries, by their index in the call, and their slots.

    A span with fewer queries repeats its last one.
    """

    def __init__(self, spans: Sequence[Span], window: int | None) -> None:
        count, self.window = max(len(span.queries) for span in spans), window
        queries, positions = (
            np.array([[*each, *[each[-1]] * (count - len(each))] for each in field])
            for field in ([span.queries for span in spans], [span.positions for span in spans])
        )
        positions -= np.array([[span.first] for span in spans])  # now they count the block's columns
        table = np.zeros((len(spans), max(len(span.keys) for span in spans)), np.int64)
        for row, span in zip(table, spans, strict=True):
            row[: len(span.keys)] = span.keys
        passed = 0 if window is None else max(0, int(positions.min()) - window + 1)
        self.queries, self.block = Index(queries.ravel().tolist()), Block(table[:, passed:])
        self.positions, width = positions - passed, table.shape[1] - passed
        self.sees_all_columns = self.positions.min() >= width
        # If each row's queries are its keys, attention kernels know the mask.
        fits = FEW_QUERIES < count == width and (window is None or window >= width)
        self.is_causal = fits and not self.positions[:, 0].any()
        self.kept: dict[Hashable, Tensor | None] = {}  # masks and the like, which all layers share

    def bias(self, like: Float[Tensor, "..."], folded: int) -> Float[Tensor, "rows 1 _ width"] | None:
        """What to add to the scores, if each query is there `folded` times. None if it sees all, or is causal."""
        if (key := (like.device, like.dtype, folded)) in self.kept or self.is_causal:
            return self.kept.get(key)
        table, positions, bias = self.block.table, self.positions[:, :, None], None
        visible, columns = table[:, None] > 0, np.arange(table.shape[1])
        if (self.positions.min(1) < visible.sum((1, 2)) - 1).any():
            visible = visible & (columns <= positions)
        if self.window is not None and positions.max() >= self.window:
            visible = visible & (columns > positions - self.window)
        if not visible.all():
            visible = visible if visible.shape[1] == 1 or folded == 1 else visible.repeat(folded, axis=1)
            # It is finite, since a query may see nothing of a shared prefix that its window has passed.
            bias = torch.where(send(visible[:, None], like.device), 0, like.new_full((), torch.finfo(like.dtype).min))
        if positions.shape[1] <= FEW_QUERIES:  # the masks of a long prompt would add up to its square
            self.kept[key] = bias
        return bias


def plan_reads(segments: Sequence[Segment], window: int | None, *, share: bool) -> tuple[list[Read], list[Read]]:
    """The reads of the tails, in which each query takes part once, and those of the shared prefixes."""
    levels, starts = _shared_prefixes([segment for segment in segments if share and segment.queries <= FEW_QUERIES])
    tails = [span for segment in segments for span in _tails(segment, starts.get(segment.offset, 0))]
    shared = [read for level in levels for read in _batched(level, window) if read.block.table.size]
    return list(_batched(tails, window)), shared


def _tails(segment: Segment, first: int) -> Iterator[Span]:
    length = len(segment.slots)
    for done in range(0, segment.queries, _MOST_QUERIES):
        start = length - segment.queries + done
        end = min(length, start + _MOST_QUERIES)
        queries = range(segment.offset + done, segment.offset + done + end - start)
        yield Span(queries, range(start, end), segment.slots[first:end], first)


def _shared_prefixes(segments: Sequence[Segment]) -> tuple[list[list[Span]], dict[int, int]]:
    """The shared spans at each depth of the rows' tree, and by each segment's offset, where its tail starts."""
    levels: list[list[Span]] = []
    starts: dict[int, int] = {}
    branches = [(segments, 0, 0, 0)]  # rows that agree before `at`, and have shared reads up to `start`
    for rows, at, start, depth in branches:
        by_token: dict[int, list[Segment]] = {}
        for row in rows:
            starts[row.offset] = start
            if at < len(row.slots) - row.queries:
                by_token.setdefault(row.slots.item(at), []).append(row)
        for group in (group for group in by_token.values() if len(group) > 1):
            end = _end_of_agreement(group, at)
            if (len(group) - 1) * (end - start) < _LEAST_SAVED:
                branches.append((group, end, start, depth))
                continue
            queries = [query for row in group for query in range(row.offset, row.offset + row.queries)]
            positions = [place for row in group for place in range(len(row.slots) - row.queries, len(row.slots))]
            levels += [[]] if depth == len(levels) else []
            levels[depth].append(Span(queries, positions, group[0].slots[start:end], start))
            branches.append((group, end, end, depth + 1))
    return levels, starts


def _end_of_agreement(rows: Sequence[Segment], at: int) -> int:
    """Rows that hold the same slot hold the same ones before it."""
    places = range(at, min(len(row.slots) - row.queries for row in rows))
    return at + bisect_left(places, True, key=lambda place: len({row.slots.item(place) for row in rows}) > 1)


def _batched(spans: Sequence[Span], window: int | None) -> Iterator[Read]:
    """The spans in batches of similar size, each in the order of the rows."""
    sizes = [(len(span.queries), len(span.keys)) for span in spans]
    batch: list[int] = []
    queries = keys = needed = 0
    for index in sorted(range(len(spans)), key=lambda index: -(sizes[index][0] + _READ_COST) * sizes[index][1]):
        count, width = sizes[index]
        queries, keys, own = max(queries, count), max(keys, width), (count + _READ_COST) * width
        padded = (len(batch) + 1) * (queries + _READ_COST) * keys
        if batch and (padded > 1.5 * (needed + own) + _CALL_COST or padded > _MOST_SCORES):
            yield Read([spans[each] for each in sorted(batch)], window)
            batch, queries, keys, needed = [], count, width, 0
        batch.append(index)
        needed += own
    if batch:
        yield Read([spans[each] for each in sorted(batch)], window)
