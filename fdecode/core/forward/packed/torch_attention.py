"""Attention in plain torch. It is the reference for the others, and the one for gradients."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

from fdecode.core.base.torch_internals import cpu_flash_attention
from fdecode.core.cache.slots import Buffer, Index, Rows
from fdecode.core.forward.packed.batch import Scoring, Segment, Tokens
from fdecode.core.forward.packed.reads import FEW_QUERIES, Read, plan_reads

_LEAST_IN_PLACE = 2**18  # floats of keys in a read; for fewer, a gather costs less than sparse matmuls do


class TorchAttention:
    """Each query takes part in one read of its row's tail, and in one for each prefix that the row shares."""

    name = "torch"

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.plans: dict[int | None, tuple[Sequence[Read], Sequence[Read], Index]] = {}  # by window

    def refusal(self, queries: Tokens, keys: Buffer, values: Buffer, scoring: Scoring) -> str | None:
        return None

    def attend(self, queries: Tokens, keys: Buffer, values: Buffer, scoring: Scoring) -> Tokens:
        if scoring.window not in self.plans:
            # The fused kernel has no gradient for what merges two reads.
            tails, shared = plan_reads(self.segments, scoring.window, share=not torch.is_grad_enabled())
            _, order = np.unique(np.concatenate([tail.queries.values for tail in tails]), return_index=True)
            self.plans[scoring.window] = tails, shared, Index(order.tolist())
        tails, shared, order = self.plans[scoring.window]
        merges = bool(shared) or scoring.sinks is not None
        parts = zip(*(_results_of(tail, queries, keys, values, scoring, merges) for tail in tails), strict=True)
        results = [order.select(each[0] if len(each) == 1 else torch.cat(each, dim=1), 1) for each in parts]
        if not merges:
            return results[0]
        mixed, total = results[0].to(results[1].dtype), results[1]
        for prefix in shared:
            more = _results_of(prefix, queries, keys, values, scoring, True)
            if prefix.queries.counts_up and len(prefix.queries.values) == mixed.shape[1]:
                mixed, total = _merged(mixed, total, *more)
            else:
                rows = prefix.queries.on(mixed.device)
                mixed[:, rows], total[:, rows] = _merged(mixed[:, rows], total[:, rows], *more)
        if scoring.sinks is not None:
            mixed = mixed * (total - scoring.sinks[:, None]).sigmoid()
        return mixed.to(queries.dtype)


def _results_of(
    read: Read, queries: Tokens, keys: Buffer, values: Buffer, scoring: Scoring, merges: bool
) -> Sequence[Tokens]:
    """The result for each of the read's queries, and if it `merges`, the log of the softmax's denominator."""
    if not torch.is_grad_enabled():
        return _read(read, queries, keys, values, scoring, merges)
    # Autograd would keep a copy of a shared prompt for each row. This gathers it again for the backward pass.
    return checkpoint(_read, read, queries, keys, values, scoring, merges, use_reentrant=False)  # pyright: ignore


def _merged(mixed: Tokens, total: Tokens, more: Tokens, its_total: Tokens) -> tuple[Tokens, Tokens]:
    """Attention over the keys of two reads."""
    return mixed.lerp(more.to(mixed.dtype), (its_total - total).sigmoid()), total.logaddexp(its_total)


def _read(
    read: Read, queries: Tokens, keys: Buffer, values: Buffer, scoring: Scoring, merges: bool
) -> Sequence[Tokens]:
    queries = read.queries.select(queries, 1)
    (rows, count), (_, _, heads, dim) = read.positions.shape, queries.shape
    # The heads that share keys become further queries of one head, so that the keys are read once.
    folded = heads // len(keys) if count <= FEW_QUERIES or read.sees_all_columns else 1
    if count > 1:
        queries = queries.reshape(rows, count, -1, folded * dim).transpose(1, 2)
    queries, bias = queries.reshape(rows, -1, count * folded, dim), read.bias(queries, folded)
    is_large = count == 1 and read.block.table.size * len(keys) * dim >= _LEAST_IN_PLACE
    if is_large and _is_plain(queries, keys, values):
        results = _in_place(read, queries, keys, values, bias, scoring, merges)
    else:
        own_keys, own_values = (read.block.read(each).to(queries.dtype) for each in (keys, values))
        results = _attention(queries, own_keys, own_values, bias, scoring, read.is_causal, merges)
    if count > 1:
        results = [each.unflatten(2, (count, folded)).transpose(1, 2) for each in results]
    return [each.reshape(1, rows * count, heads, -1) for each in results]


def _attention(
    queries: Rows, keys: Rows, values: Rows, bias: Rows | None, scoring: Scoring, causal: bool, merges: bool
) -> Sequence[Rows]:
    groups = queries.shape[1] // keys.shape[1]
    if scoring.fused and scoring.softcap is None and not merges:
        if groups > 1 and bias is not None and not queries.is_cpu:  # CUDA's fused kernel takes a mask or groups
            keys, values, groups = keys.repeat_interleave(groups, dim=1), values.repeat_interleave(groups, dim=1), 1
        return [sdpa(queries, keys, values, bias, scoring.dropout, causal, scale=scoring.scale, enable_gqa=groups > 1)]
    plain = scoring.softcap is not None or scoring.dropout or torch.is_grad_enabled() or keys.shape != values.shape
    if queries.is_cpu and not plain:
        mixed, total = cpu_flash_attention(queries, keys, values, 0.0, causal, attn_mask=bias, scale=scoring.scale)
        return mixed, total[..., None]
    keys, values = (each if groups == 1 else each.repeat_interleave(groups, dim=1) for each in (keys, values))
    scores = (queries @ keys.mT).to(torch.promote_types(queries.dtype, torch.float32)) * scoring.scale
    if causal:
        bias = torch.full((1, 1, *scores.shape[2:]), -torch.inf, device=scores.device).triu(1)
    weights, *total = _softmax(scores, bias, scoring, merges)
    return [weights.to(values.dtype) @ values, *total]


def _softmax(scores: Rows, bias: Rows | None, scoring: Scoring, merges: bool) -> Sequence[Rows]:
    if scoring.softcap is not None:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    scores = scores if bias is None else scores + bias
    weights = torch.dropout(scores.softmax(-1), scoring.dropout, True)
    return (weights, scores.logsumexp(-1, keepdim=True)) if merges else (weights,)


def _is_plain(queries: Rows, keys: Buffer, values: Buffer) -> bool:
    is_wide = queries.dtype is keys.dtype is values.dtype and queries.dtype.itemsize >= 4
    return is_wide and type(keys) is Tensor and queries.is_cpu and not torch.is_grad_enabled()


def _in_place(
    read: Read, queries: Rows, keys: Buffer, values: Buffer, bias: Rows | None, scoring: Scoring, merges: bool
) -> Sequence[Rows]:
    """A decode step's two matmuls as sparse ones, which follow the slots. On a CPU, a gather would double its time."""
    copies, flat = queries.shape[2], queries.flatten(0, 2)
    if (key := (keys.shape[:2], copies, flat.dtype)) not in read.kept:
        read.kept[key] = _pattern(read.block.offsets(keys, copies).view(len(flat), -1), keys.shape[:2].numel(), flat)
    pattern = cast(Tensor, read.kept[key])
    scores = torch.sparse.sampled_addmm(pattern, flat, keys.flatten(0, 1).T, beta=0, alpha=scoring.scale).values()
    weights, *total = _softmax(scores.view(*queries.shape[:3], -1), bias, scoring, merges)
    bags = read.block.offsets(values, copies), values.flatten(0, 1), pattern.crow_indices()[:-1]
    return [embedding_bag(*bags, mode="sum", per_sample_weights=weights.view(-1)).view(*queries.shape[:3], -1), *total]


def _pattern(columns: Int[Tensor, "rows width"], size: int, like: Float[Tensor, "..."]) -> Float[Tensor, "rows _"]:
    _spend_warning()
    starts = torch.arange(0, columns.numel() + 1, columns.shape[1], device="cpu")
    parts = starts, columns.flatten(), like.new_zeros(columns.numel())
    return torch.sparse_csr_tensor(*parts, (len(columns), size), check_invariants=False, device="cpu")


@functools.cache
def _spend_warning() -> None:
    """torch warns once in a process that its sparse tensors are in beta, which is nothing that a user can act on."""
    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, 1, device="cpu").to_sparse_csr()
