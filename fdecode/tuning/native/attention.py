"""Our C++ attention, for the calls of a snapshot that run the model's own code, and the tables that it follows."""

import ctypes
from array import array
from collections.abc import Sequence
from functools import cached_property

import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.cache.slots import Buffer
from fdecode.core.forward.packed.batch import Scoring, Segment, Tokens
from fdecode.tuning.native import kernels as native
from fdecode.tuning.native.kernels import FORMATS, Kernels


class NativeAttention:
    name = "C++"

    def __init__(self, kernels: Kernels, segments: Sequence[Segment]) -> None:
        self.kernels, self.segments = kernels, segments

    @cached_property
    def tables(self) -> tuple[bytes, bytes, bytes]:
        slots, starts, lengths = flat_tables(self.segments)
        return slots, as_bytes(starts), as_bytes(lengths)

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


def flat_tables(segments: Sequence[Segment]) -> tuple[bytes, list[int], list[int]]:
    """The rows' slots one after another, and for each token, where its row starts and how many of them it sees."""
    starts, lengths, start = [], [], 0
    for slots, queries, _ in segments:
        starts += [start] * queries
        lengths += range(len(slots) - queries + 1, len(slots) + 1)
        start += len(slots)
    return b"".join([each.slots.data for each in segments]), starts, lengths


def is_readable(buffer: Shaped[Tensor, "..."]) -> bool:
    return buffer.dtype in FORMATS and buffer.is_cpu and buffer.is_contiguous()


def describe(buffers: Sequence[Shaped[Tensor, "..."]]) -> ctypes.Array[native.Buffer]:
    """The last three axes of each are its heads, its slots and their width. The result keeps none of them alive."""
    own = [native.Buffer(each.data_ptr(), FORMATS[each.dtype], *each.shape[-3:]) for each in buffers]
    return (native.Buffer * len(own))(*own)


def as_bytes(numbers: list[int]) -> bytes:
    """As the kernels read them. Going through NumPy would take far longer."""
    return array("q", numbers).tobytes()
