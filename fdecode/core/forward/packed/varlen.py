"""Attention by torch's `varlen_attn`, which takes rows of any lengths in one call, with no padding and no mask."""

import functools
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch.nn.attention import varlen

from fdecode.core.cache.slots import Buffer, Index
from fdecode.core.forward.packed.batch import Scoring, Tokens
from fdecode.core.forward.packed.reads import Read, Span, plan_spans
from fdecode.core.forward.packed.torch_attention import TorchAttention
from fdecode.core.forward.packed.trial import fault_of


class _RaggedRead(Read):
    """Spans that end with their queries if `causal`, and otherwise are wholly visible to them."""

    def __init__(self, spans: Sequence[Span], window: int | None, *, causal: bool) -> None:
        rows = [span.keys if window is None else span.keys[-(window - 1 + len(span.queries)) :] for span in spans]
        super().__init__(np.concatenate([span.queries for span in spans]), np.concatenate(rows)[None])
        sizes = [len(span.queries) for span in spans], list(map(len, rows))
        self.starts = [Index([0, *accumulate(each)], np.int32) for each in sizes]
        self.longest, self.window = list(map(max, sizes)), (-1 if window is None else window - 1, 0 if causal else -1)


class VarlenAttention(TorchAttention):
    name = "varlen_attn"

    def refusal(self, queries: Tokens, keys: Buffer, values: Buffer, scoring: Scoring) -> str | None:
        if torch.is_grad_enabled() or scoring.softcap is not None or scoring.dropout:
            return "it takes no gradients, soft caps or dropout"
        if queries.dtype.itemsize > 2 or keys.shape[::2] != values.shape[::2]:
            return "it needs half precision, and keys and values of one size"
        return _fault(queries.device, queries.dtype, queries.shape[2], len(keys), keys.shape[2])

    def plan(self, window: int | None) -> tuple[Sequence[Read], Sequence[Read]]:
        """The kernel puts a window at the end of the keys, so a row that is longer than it reads no prefix apart."""
        cut = window if window and any(len(segment.slots) > window for segment in self.segments) else None
        tails, levels = plan_spans(self.segments, share=cut is None)
        return [_RaggedRead(tails, cut, causal=True)], [_RaggedRead(level, None, causal=False) for level in levels]

    def read(
        self, read: Read, queries: Tokens, keys: Buffer, values: Buffer, scoring: Scoring, merges: bool
    ) -> Sequence[Tokens]:
        assert isinstance(read, _RaggedRead)
        own_keys, own_values = (read.block.read(each)[0].to(queries.dtype).transpose(0, 1) for each in (keys, values))
        query_starts, key_starts = (each.on(queries.device) for each in read.starts)
        mixed, total = varlen.varlen_attn(
            read.queries.select(queries[0]).contiguous(),
            own_keys,
            own_values,
            query_starts,
            key_starts,
            *read.longest,
            return_aux=varlen.AuxRequest(lse=True),
            scale=scoring.scale,
            window_size=read.window,
            **({"enable_gqa": queries.shape[2] > len(keys)} if torch.__version__ >= "2.12" else {}),
        )
        return (mixed[None], total.T[None, ..., None]) if merges else (mixed[None],)


_fault = functools.cache(functools.partial(fault_of, VarlenAttention))
