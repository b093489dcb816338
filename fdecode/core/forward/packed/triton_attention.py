"""Attention on a GPU by our Triton kernel, which follows the tables and gives a token the same bits in any batch."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Int32, Int64
from torch import Tensor

from fdecode.core.base.tracing import autocast_type
from fdecode.core.base.transfers import send
from fdecode.core.cache.slots import Buffer
from fdecode.core.forward.packed.batch import Scoring, Segment, Tokens
from fdecode.core.forward.packed.torch_attention import TorchAttention
from fdecode.core.kernels.spans import SPAN, SpanPlan, plan_tasks, tile_size
from fdecode.core.kernels.trial import fault_of

_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_WIDEST = 512  # head


class TritonAttention:
    name = "Triton"

    def __init__(self, segments: Sequence[Segment], *, splits_prefills: bool = True) -> None:
        self.segments, self.splits_prefills = segments, splits_prefills
        self.tile = 0  # tokens in a task. The first layer chooses, and any other can follow its plan
        self.plans: dict[torch.device, tuple[Int32[Tensor, "_"], int]] = {}

    def refusal(self, queries: Tokens, keys: Buffer, values: Buffer, scoring: Scoring) -> str | None:
        if torch.is_grad_enabled() or scoring.dropout:
            return "it takes no gradients or dropout"
        types, dims = (operands(queries).dtype, keys.dtype, values.dtype), (keys.shape[2], values.shape[2])
        if not all(each in _TYPES for each in types) or max(dims) > _WIDEST:
            return f"it takes only float32, bfloat16 and float16, and heads of up to {_WIDEST}"
        features = scoring.softcap is not None, None if scoring.sinks is None else scoring.sinks.dtype
        return fault_of(_check, queries.device, types, queries.shape[2], len(keys), dims, *features)

    def attend(self, queries: Tokens, keys: Buffer, values: Buffer, scoring: Scoring) -> Tokens:
        from fdecode.core.kernels.triton.attention import attend

        if (device := queries.device) not in self.plans:
            self.tile = tile_for(queries, keys, values)
            numbers, partials = plan_for(self.segments, self.tile, splits_prefills=self.splits_prefills)
            self.plans[device] = send(numbers, device), partials
        plan = send(addresses_of([keys, values]), device), *self.plans[device]
        forms = keys.transpose(0, 1), values.transpose(0, 1)
        return attend(operands(queries)[0], *forms, *plan, False, *scoring[:4])[None]


def operands(queries: Tokens) -> Tokens:
    """The queries in the type of the kernel's matmuls. Like torch's attention, it follows autocast."""
    return queries.to(autocast_type(queries.device) or queries.dtype)


def tile_for(queries: Tokens, keys: Buffer, values: Buffer) -> int:
    height = tile_size(max(keys.shape[2], values.shape[2]), max(each.itemsize for each in (queries, keys, values)))
    return max(1, height * len(keys) // queries.shape[2])


def plan_for(
    segments: Sequence[Segment], tile: int, writes: Sequence[int] = (), *, splits_prefills: bool = True
) -> SpanPlan:
    rows, counts = [each.slots for each in segments], [each.queries for each in segments]
    return plan_tasks(rows, counts, tile, writes, splits_prefills=splits_prefills)


def addresses_of(buffers: Sequence[Buffer]) -> Int64[np.ndarray, "_"]:
    """As the kernel reads them. They keep no buffer alive."""
    return np.array([number for each in buffers for number in (each.data_ptr(), each.shape[1])], np.int64)


def _check(
    device: torch.device,
    types: tuple[torch.dtype, ...],
    heads: int,
    groups: int,
    dims: tuple[int, int],
    is_capped: bool,
    sink_type: torch.dtype | None,
) -> None:
    """A draft check and a decode step that share a span, beside a prefill whose tasks read two."""
    generator, slots = torch.Generator().manual_seed(0), np.random.default_rng(0).permutation(SPAN + 45) + 1
    shared, first, second, third = np.split(slots, [SPAN, SPAN + 5, SPAN + 10])
    segments = [
        Segment(np.append(shared, first), 2, 0),
        Segment(np.append(shared, third), 33, 2),
        Segment(np.append(shared, second), 1, 35),
    ]
    shapes = (1, 36, heads, dims[0]), *((groups, len(slots) + 1, dim) for dim in dims)
    queries, keys, values = (
        torch.randn(each, generator=generator).to(kind) for each, kind in zip(shapes, types, strict=True)
    )
    sinks = None if sink_type is None else torch.randn(heads, generator=generator).to(sink_type)
    scoring = Scoring(2 * dims[0] ** -0.5, SPAN // 2, 2.0 if is_capped else None, sinks)
    expected = TorchAttention(segments).attend(queries.float(), keys.float(), values.float(), scoring)
    scoring = scoring._replace(sinks=None if sinks is None else sinks.to(device))
    kernel = TritonAttention(segments, splits_prefills=False)
    found = kernel.attend(queries.to(device), keys.to(device), values.to(device), scoring)
    tolerance = max(1e-4, 8 * torch.finfo(types[0]).eps)
    torch.testing.assert_close(found.cpu().float(), expected, atol=tolerance, rtol=tolerance)
