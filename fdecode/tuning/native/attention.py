"""Our C++ attention, for the calls of a snapshot that run the model's own code, and the tables that it follows."""

import ctypes
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from fdecode.core.cache.slots import Buffer, Numbers
from fdecode.core.forward.packed.batch import Scoring, Segment, Tokens
from fdecode.tuning.native import kernels as native
from fdecode.tuning.native.kernels import FORMATS, Kernels


class NativeAttention:
    name = "C++"

    def __init__(self, kernels: Kernels, segments: Sequence[Segment]) -> None:
        self.kernels, self.segments = kernels, segments

    @cached_property
    def tables(self) -> list[ctypes.Array[ctypes.c_char]]:
        return [data_of(np.asarray(each)) for each in flat_tables(self.segments)]

    def refusal(self, queries: Tokens, keys: Buffer, values: Buffer, scoring: Scoring) -> str | None:
        if torch.is_grad_enabled() or scoring.dropout:
            return "it takes no gradients or dropout"
        if not (queries.dtype in FORMATS and is_readable(keys) and is_readable(values)):
            return "it reads only float32, bfloat16 and float16, on a CPU"
        return None

    def attend(self, queries: Tokens, keys: Buffer, values: Buffer, scoring: Scoring) -> Tokens:
        given, (_, tokens, heads, _) = queries.float().contiguous(), queries.shape
        sinks = None if scoring.sinks is None else scoring.sinks.float().contiguous()
        settings = heads, scoring.window or 0, scoring.scale, scoring.softcap or 0
        own = native.Scoring(0, 0, *settings, None if sinks is None else sinks.data_ptr())
        results = given.new_empty(1, tokens, heads, values.shape[2])
        arguments = ctypes.byref(own), describe([keys, values]), *self.tables, given.data_ptr(), results.data_ptr()
        native.check_memory(self.kernels.attend(*arguments, tokens))
        return results.to(queries.dtype)


def flat_tables(segments: Sequence[Segment]) -> tuple[Numbers, list[int], list[int]]:
    """The rows' slots one after another, and for each token, where its row starts and how many of them it sees."""
    starts, lengths, start = [], [], 0
    for slots, queries, _ in segments:
        starts += [start] * queries
        lengths += range(len(slots) - queries + 1, len(slots) + 1)
        start += len(slots)
    return (
        segments[0].slots if len(segments) == 1 else np.concatenate([each.slots for each in segments]),
        starts,
        lengths,
    )


def is_readable(buffer: Shaped[Tensor, "..."]) -> bool:
    return buffer.dtype in FORMATS and buffer.is_cpu and buffer.is_contiguous()


def describe(buffers: Sequence[Shaped[Tensor, "..."]]) -> ctypes.Array[native.Buffer]:
    """The last three axes of each are its heads, its slots and their width. The result keeps none of them alive."""
    own = [native.Buffer(each.data_ptr(), FORMATS[each.dtype], *each.shape[-3:]) for each in buffers]
    return (native.Buffer * len(own))(*own)


def data_of(array: Int[np.ndarray, "..."]) -> ctypes.Array[ctypes.c_char]:
    """A pointer that keeps the array alive. NumPy's own `ctypes` attribute takes far longer."""
    return _NO_BYTES.from_buffer(np.ascontiguousarray(array, np.int64).data)


_NO_BYTES = ctypes.c_char * 0
