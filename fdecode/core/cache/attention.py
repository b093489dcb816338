"""The attention of a packed call: it writes the new keys and values, and reads each row's through its table."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import repeat
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

from fdecode.core.base.torch_internals import cpu_flash_attention
from fdecode.core.base.transfers import send
from fdecode.core.cache.keyvalues import Store
from fdecode.core.cache.layout import Numbers
from fdecode.core.cache.pool import Block, Entries, Pool, Rows, index_unless_all
from fdecode.core.cache.reads import FEW_QUERIES, Read, Segment, plan_reads, plan_spans
from fdecode.core.cache.tape import Tape
from fdecode.core.cache.varlen import VarlenRead
from fdecode.core.cache.varlen_trial import kernel_fault

Tokens: TypeAlias = Float[Tensor, "1 _tokens _heads _dim"]
"""Queries, or what attention gives for them. The log of a softmax's denominator has the same axes, the last of 1."""

AnyRead: TypeAlias = Read | VarlenRead


class Scoring(NamedTuple):
    """How one layer turns the products of queries and keys into weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Float[Tensor, "_heads"] | None = None  # a further score for each head, with no value
    dropout: float = 0.0
    fused: bool = True  # whether a fused kernel may be used, which has no second derivative


class PackedAttention:
    """For one call of `segments`. `written` has the number of each token in the call, or 0 if it is stored already."""

    def __init__(self, store: Store, segments: Sequence[Segment], written: Numbers) -> None:
        self.store, self.segments, self.written = store, segments, Block(written[None])
        self.share = not torch.is_grad_enabled()  # the fused kernel has no gradient for what merges two reads
        self.plans: dict[int | None, tuple[list[Read], list[Read]]] = {}
        self.varlen_plans: dict[int | None, tuple[list[VarlenRead], list[VarlenRead]]] = {}
        self.kept: dict[Hashable, Tensor | None] = {}  # indices and masks, which all layers share
        self.last_layer: tuple[Rows, ...] = ()

    def reads(self, window: int | None) -> tuple[list[Read], list[Read]]:
        if window not in self.plans:
            self.plans[window] = plan_reads(self.segments, window, share=self.share)
        return self.plans[window]

    def varlen_reads(self, window: int | None) -> tuple[list[VarlenRead], list[VarlenRead]]:
        """The kernel puts a window at the end of the keys, so a row that is longer than it reads no prefix apart."""
        if window not in self.varlen_plans:
            cut = window if window and any(len(segment.tokens) > window for segment in self.segments) else None
            tails, levels = plan_spans(self.segments, share=cut is None)
            shared = [VarlenRead(level, None, causal=False) for level in levels]
            self.varlen_plans[window] = [VarlenRead(tails, cut, causal=True)], shared
        return self.varlen_plans[window]

    def attend(self, layer: int, queries: Tokens, keys: Rows, values: Rows, scoring: Scoring) -> Tokens:
        self.store.write(2 * layer, self.written, keys)
        self.store.write(2 * layer + 1, self.written, values)
        self.last_layer = (keys, values)
        takes_kernel = not queries.is_cpu and self._takes_kernel(queries, keys, values, scoring)
        tails, shared = (self.varlen_reads if takes_kernel else self.reads)(scoring.window)
        merges = bool(shared) or scoring.sinks is not None
        read = self._read if self.share else self._read_for_autograd
        results = [read(self.store, tail, layer, queries, scoring, merges) for tail in tails]
        mixed = self._in_call_order(results, 0, tails)
        if not merges:
            return mixed
        total = self._in_call_order(results, 1, tails)
        mixed = mixed.to(total.dtype)
        for prefix in shared:
            more, rows = read(self.store, prefix, layer, queries, scoring, True), self._index(prefix, queries)
            if rows is None:
                mixed, total = _merged(mixed, total, *more)
            else:
                mixed[:, rows], total[:, rows] = _merged(mixed[:, rows], total[:, rows], *more)
        if scoring.sinks is not None:
            mixed = mixed * (total - scoring.sinks[:, None]).sigmoid()
        return mixed.to(queries.dtype)

    def finish(self) -> None:
        self.store.vouch_for(self.written, self.last_layer)

    def _takes_kernel(self, queries: Tokens, keys: Rows, values: Rows, scoring: Scoring) -> bool:
        if not isinstance(self.store, Pool) or scoring.softcap is not None or scoring.dropout:
            return False
        alike = keys.shape == values.shape and queries.dtype is keys.dtype is values.dtype
        return alike and not kernel_fault(queries.device, queries.dtype, queries.shape[2], keys.shape[1], keys.shape[3])

    def _read(
        self, store: Store, read: AnyRead, layer: int, queries: Tokens, scoring: Scoring, merges: bool
    ) -> Sequence[Tokens]:
        """The result for each of the read's queries, and if it `merges`, the log of the softmax's denominator."""
        if (index := self._index(read, queries)) is not None:
            queries = queries.index_select(1, index)
        if isinstance(read, VarlenRead):
            assert isinstance(store, Pool)
            return [each[None] for each in read.attend(store, layer, queries[0], scoring.scale)]
        with store.lock:  # so that both come in the same pieces
            keys, values = store.read(2 * layer, read.block), store.read(2 * layer + 1, read.block)
        (rows, count), (_, _, heads, dim), (_, groups, width, _) = read.queries.shape, queries.shape, keys[0].shape
        # The heads that share keys become further queries of one head, so that the keys are read once.
        folded = heads // groups if count <= FEW_QUERIES or read.positions.min() >= width else 1
        if count > 1:
            queries = queries.reshape(rows, count, -1, folded * dim).transpose(1, 2)
        queries = queries.reshape(rows, -1, count * folded, dim)
        causal = count > FEW_QUERIES and read.is_causal()
        bias = None if causal else self._bias(read, queries, folded)
        if len(keys) == 1:
            results = _attention(queries, keys[0], values[0], bias, scoring, causal, merges)
        else:
            sizes = list(map(len, keys))
            pieces = zip(
                queries.split(sizes), keys, values, repeat(None) if bias is None else bias.split(sizes), strict=False
            )
            parts = [_attention(*piece, scoring, causal, merges) for piece in pieces]
            results = [torch.cat(each) for each in zip(*parts, strict=True)]
        if count > 1:
            results = [each.unflatten(2, (count, folded)).transpose(1, 2) for each in results]
        return [each.reshape(1, rows * count, heads, -1) for each in results]

    def _read_for_autograd(
        self, store: Store, read: AnyRead, layer: int, queries: Tokens, scoring: Scoring, merges: bool
    ) -> Sequence[Tokens]:
        """Autograd would keep a copy of a shared prompt for each row. This gathers it again for the backward pass."""

        def again(queries: Tokens, keys: Entries, values: Entries) -> Sequence[Tokens]:
            return self._read(Tape({0: keys, 1: values}), read, 0, queries, scoring, merges)

        assert isinstance(store, Tape)
        keys, values = store.entries[2 * layer], store.entries[2 * layer + 1]
        return checkpoint(again, queries, keys, values, use_reentrant=False)  # pyright: ignore[reportReturnType]

    def _index(self, read: AnyRead, queries: Tokens) -> Int[Tensor, "_"] | None:
        if (key := (read, queries.device)) not in self.kept:
            self.kept[key] = index_unless_all(read.queries.ravel(), queries.shape[1], queries.device)
        return self.kept[key]

    def _bias(self, read: Read, queries: Rows, folded: int) -> Float[Tensor, "rows 1 _ width"] | None:
        if (key := (read, queries.device, queries.dtype, folded)) in self.kept:
            return self.kept[key]
        bias = None
        if (visible := read.visible()) is not None:
            visible = visible if visible.shape[1] == 1 or folded == 1 else visible.repeat(folded, axis=1)
            # It is finite, since a query may see nothing of a shared prefix that its window has passed.
            lowest = queries.new_full((), torch.finfo(queries.dtype).min)
            bias = torch.where(send(visible[:, None], queries.device), 0, lowest)
        if read.queries.shape[1] <= FEW_QUERIES:  # the masks of a long prompt would add up to its square
            self.kept[key] = bias
        return bias

    def _in_call_order(self, results: Sequence[Sequence[Tokens]], which: int, tails: Sequence[AnyRead]) -> Tokens:
        joined = results[0][which] if len(results) == 1 else torch.cat([each[which] for each in results], dim=1)
        if (key := (tails[0], joined.device, "order")) not in self.kept:
            queries = np.concatenate([read.queries.ravel() for read in tails])
            order = np.empty(self.written.table.size, np.int64)
            order[queries[::-1]] = np.arange(len(queries))[::-1]  # of a repeated query, the first counts
            self.kept[key] = index_unless_all(order, len(queries), joined.device)
        return joined if (order := self.kept[key]) is None else joined.index_select(1, order)


def _merged(mixed: Tokens, total: Tokens, more: Tokens, its_total: Tokens) -> tuple[Tokens, Tokens]:
    """Attention over the keys of two reads."""
    return mixed.lerp(more.to(mixed.dtype), (its_total - total).sigmoid()), total.logaddexp(its_total)


def _attention(
    queries: Rows, keys: Rows, values: Rows, bias: Rows | None, scoring: Scoring, causal: bool, merges: bool
) -> Sequence[Rows]:
    if keys.dtype is not queries.dtype or values.dtype is not queries.dtype:  # as under autocast
        keys, values = keys.to(queries.dtype), values.to(queries.dtype)
    groups = queries.shape[1] // keys.shape[1]
    if scoring.fused and scoring.softcap is None and not merges:
        return [sdpa(queries, keys, values, bias, scoring.dropout, causal, scale=scoring.scale, enable_gqa=groups > 1)]
    plain = scoring.softcap is not None or scoring.dropout or torch.is_grad_enabled() or keys.shape != values.shape
    if queries.is_cpu and not plain:
        mixed, total = cpu_flash_attention(queries, keys, values, 0.0, causal, attn_mask=bias, scale=scoring.scale)
        return mixed, total[..., None]
    keys, values = (each if groups == 1 else each.repeat_interleave(groups, dim=1) for each in (keys, values))
    scores = (queries @ keys.mT).to(torch.promote_types(queries.dtype, torch.float32)) * scoring.scale
    if scoring.softcap is not None:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    if causal:
        bias = torch.full(scores.shape[2:], -torch.inf, device=scores.device).triu(1)
    scores = scores if bias is None else scores + bias
    mixed = torch.dropout(scores.softmax(-1), scoring.dropout, True).to(values.dtype) @ values
    return (mixed, scores.logsumexp(-1, keepdim=True)) if merges else (mixed,)
