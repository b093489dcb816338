"""Attention through a plan of `spans.py`.

The kernels load the addresses of the pool's buffers from memory. So a CUDA graph serves any pool, wherever it moves.
"""

import math

import torch
import triton
import triton.language as tl
from jaxtyping import Float, Int32, Int64
from torch import Tensor

from fdecode.core.kernels import spans

SPAN, HEADER = tl.constexpr(spans.SPAN), tl.constexpr(spans.HEADER)
PER_TOKEN, PER_TASK = tl.constexpr(spans.PER_TOKEN), tl.constexpr(spans.PER_TASK)
LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(-1e30)  # it is finite, so that a span of which a token sees nothing gives no NaN

_MOST_PROGRAMS = 512  # for each head. They take the tasks in turn
_NO_WINDOW = 2**30


@torch.library.custom_op(
    "fdecode::attend",
    mutates_args=(),  # it may write the pool, but that is no argument, and nothing that is compiled reads it
    schema="(Tensor queries, Tensor keys, Tensor values, Tensor addresses, Tensor plan, SymInt partials, bool stores, "
    "float scale, int? window, float? softcap, Tensor? sinks) -> Tensor",
)
def attend(
    queries: Float[Tensor, "tokens heads dim"],
    keys: Float[Tensor, "_ groups dim"],
    values: Float[Tensor, "_ groups value_dim"],
    addresses: Int64[Tensor, "4"],
    plan: Int32[Tensor, "_"],
    partials: int,
    stores: bool,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Float[Tensor, "heads"] | None,
) -> Float[Tensor, "tokens heads value_dim"]:
    """`addresses` has that of the keys' buffer and its number of slots, and then the same for the values.

    If it `stores`, the keys and values are those of the call's tokens. Otherwise only their type and shape count.
    """
    (tokens, heads, dim), (_, groups, value_dim) = queries.shape, values.shape
    sizes = dim, value_dim, *(max(16, triton.next_power_of_2(each)) for each in (dim, value_dim))
    widest, itemsize = max(sizes), max(each.itemsize for each in (queries, keys, values))
    sums = queries.new_empty(partials, heads, value_dim, dtype=torch.float32)
    stats, results = sums.new_empty(partials, heads, 2), queries.new_empty(tokens, heads, value_dim)
    window, rounding = min(window or _NO_WINDOW, _NO_WINDOW), {"enable_fp_fusion": False}
    with torch.cuda.device_of(queries):
        if stores:
            _store[tokens, groups](keys.contiguous(), values.contiguous(), addresses, plan, *sizes, num_warps=1)
        _read[min(partials, _MOST_PROGRAMS), groups](
            *(queries.contiguous(), keys.new_empty(0), values.new_empty(0), addresses, plan, sums, stats),
            *(scale, window, softcap, heads, heads // groups, *sizes),
            TILE=spans.tile_size(widest, itemsize),
            num_warps=4 if widest <= 128 and itemsize == 2 else 8,
            num_stages=3 if widest * itemsize < 1024 or itemsize == 2 else 1,
            **rounding,
        )
        sinks = None if sinks is None else sinks.contiguous()
        _merge[tokens, triton.cdiv(heads, 4)](
            plan, sums, stats, sinks, results, window, heads, value_dim, sizes[3], num_warps=2, **rounding
        )
    return results


attend.register_fake(lambda queries, keys, values, *_: queries.new_empty(*queries.shape[:2], values.shape[2]))


@triton.jit
def _buffer(addresses, like, group, DIM: tl.constexpr):
    """Where one head's slots begin."""
    start = tl.multiple_of(tl.load(addresses).to(tl.pointer_type(like.dtype.element_ty)), 16)
    return start + group * tl.load(addresses + 1) * DIM


@triton.jit
def _store(
    keys,
    values,
    addresses,
    plan,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
):
    token, group = tl.program_id(0), tl.program_id(1)
    slot = tl.load(plan + HEADER + token * PER_TOKEN + 3).to(tl.int64)
    if slot > 0:
        source, d, e = token.to(tl.int64) * tl.num_programs(1) + group, tl.arange(0, WIDTH), tl.arange(0, VALUE_WIDTH)
        key = tl.load(keys + source * DIM + d, d < DIM)
        value = tl.load(values + source * VALUE_DIM + e, e < VALUE_DIM)
        tl.store(_buffer(addresses, keys, group, DIM) + slot * DIM + d, key, d < DIM)
        tl.store(_buffer(addresses + 2, values, group, VALUE_DIM) + slot * VALUE_DIM + e, value, e < VALUE_DIM)


@triton.jit
def _fold(top, weight, total, more_top, more_weight, more_total):
    """Two partial results as one. Each has its greatest score, and its sums of weights and values relative to that."""
    new_top = tl.maximum(top, more_top)
    old, new = tl.exp2(top - new_top), tl.exp2(more_top - new_top)
    return new_top, weight * old + more_weight * new, total * old[:, None] + more_total * new[:, None]


@triton.jit
def _nothing(HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    return (
        tl.full((HEIGHT,), LOWEST, tl.float32),
        tl.zeros((HEIGHT,), tl.float32),
        tl.zeros((HEIGHT, WIDTH), tl.float32),
    )


@triton.jit(do_not_specialize=["window"])
def _read(
    queries,
    like_keys,
    like_values,
    addresses,
    plan,
    sums,
    stats,
    scale,
    window,
    softcap,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,  # the heads that read the same keys
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):
    """Write a partial result for each token of each task, and each head that reads this program's keys."""
    group, d, e = tl.program_id(1), tl.arange(0, WIDTH)[None, :], tl.arange(0, VALUE_WIDTH)[None, :]
    keys, values = _buffer(addresses, like_keys, group, DIM), _buffer(addresses + 2, like_values, group, VALUE_DIM)
    for index in range(tl.program_id(0), tl.load(plan), tl.num_programs(0)):
        task = plan + tl.load(plan + 1) + index * PER_TASK
        order, pairs, slots = plan + tl.load(task), tl.load(task + 1) * SHARING, plan + tl.load(task + 2)
        begin, end = tl.load(task + 3), tl.load(task + 4)
        for done in range(0, pairs, TILE):
            pair = done + tl.arange(0, TILE)
            token, head = tl.load(order + pair // SHARING, pair < pairs, 0), group * SHARING + pair % SHARING
            length = tl.load(plan + HEADER + token * PER_TOKEN, pair < pairs, 0)
            low, high = tl.maximum(length - window, begin), tl.minimum(length, end)  # of the positions that it sees
            sees = low < high
            first, last = tl.min(tl.where(sees, low, end)), tl.max(tl.where(sees, high, 0))
            own = tl.load(
                queries + (token.to(tl.int64) * HEADS + head)[:, None] * DIM + d, sees[:, None] & (d < DIM), 0
            )
            top, weight, total = _nothing(TILE, VALUE_WIDTH)
            for span in range(first // SPAN * SPAN, last, SPAN):
                span_top, span_weight, span_total = _nothing(TILE, VALUE_WIDTH)
                for block in range(tl.maximum(span, first // TILE * TILE), tl.minimum(span + SPAN, last), TILE):
                    position = block + tl.arange(0, TILE)
                    is_read = (position >= first) & (position < last)
                    slot = tl.load(slots + position, is_read, 0).to(tl.int64)[:, None]  # slot 0 holds zeros
                    key = tl.load(keys + slot * DIM + d, d < DIM, 0).to(own.dtype)
                    scores = tl.dot(own, tl.trans(key), input_precision="tf32x3") * scale
                    if softcap is not None:
                        scores = (2 * tl.sigmoid(2 * scores / softcap) - 1) * softcap  # tanh
                    visible = (position[None, :] >= low[:, None]) & (position[None, :] < high[:, None])
                    scores = tl.where(visible, scores * LOG2_E, -float("inf"))
                    new_top = tl.maximum(span_top, tl.max(scores, 1))
                    weights, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(span_top - new_top)
                    value = tl.load(values + slot * VALUE_DIM + e, e < VALUE_DIM, 0).to(own.dtype)
                    span_top, span_weight = new_top, span_weight * kept + tl.sum(weights, 1)
                    span_total = tl.dot(
                        weights.to(own.dtype), value, span_total * kept[:, None], input_precision="tf32x3"
                    )
                top, weight, total = _fold(top, weight, total, span_top, span_weight, span_total)
            partial = tl.load(plan + HEADER + token * PER_TOKEN + 1, sees, 0) + begin // SPAN
            place = partial.to(tl.int64) * HEADS + head
            tl.store(sums + place[:, None] * VALUE_DIM + e, total, sees[:, None] & (e < VALUE_DIM))
            tl.store(stats + 2 * place, top, sees)
            tl.store(stats + 2 * place + 1, weight, sees)


@triton.jit(do_not_specialize=["window"])
def _merge(plan, sums, stats, sinks, results, window, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Fold one token's partial results, for four heads."""
    token, head, d = tl.program_id(0), tl.program_id(1) * 4 + tl.arange(0, 4), tl.arange(0, WIDTH)[None, :]
    facts, inside = plan + HEADER + token * PER_TOKEN, (head[:, None] < HEADS) & (d < DIM)
    length, first, count = tl.load(facts), tl.load(facts + 1), tl.load(facts + 2)
    passed = tl.minimum(tl.maximum(length - window, 0) // SPAN, tl.maximum(count - 1, 0))
    top, weight, total = _nothing(4, WIDTH)
    for partial in tl.range(first + passed, first + count, num_stages=4):
        place = partial * tl.full((4,), HEADS, tl.int64) + head
        more_top, more_weight = (
            tl.load(stats + 2 * place, head < HEADS, 0),
            tl.load(stats + 2 * place + 1, head < HEADS, 0),
        )
        more_total = tl.load(sums + place[:, None] * DIM + d, inside, 0)
        top, weight, total = _fold(top, weight, total, more_top, more_weight, more_total)
    if sinks is not None:
        sink = tl.load(sinks + head, head < HEADS, 0).to(tl.float32) * LOG2_E
        top, weight, total = _fold(top, weight, total, sink, 1.0, tl.zeros((4, WIDTH), tl.float32))
    mixed = total / tl.where(weight == 0, 1, weight)[:, None]  # padding sees nothing, and gets 0
    tl.store(results + (token.to(tl.int64) * HEADS + head)[:, None] * DIM + d, mixed, inside)
