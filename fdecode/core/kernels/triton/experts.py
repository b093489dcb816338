"""A grouped matmul that reads no value on the host. torch's own does, unless it has bfloat16 on Hopper or later."""

import torch
import triton
import triton.language as tl
from jaxtyping import Float, Int32
from torch import Tensor

ROWS, COLUMNS, DEPTH = tl.constexpr(16), tl.constexpr(64), tl.constexpr(64)


@torch.library.custom_op(
    "fdecode::grouped_matmul", mutates_args=(), schema="(Tensor inputs, Tensor weights, Tensor ends) -> Tensor"
)
def grouped_matmul(
    inputs: Float[Tensor, "rows inputs"],
    weights: Float[Tensor, "experts inputs outputs"],
    ends: Int32[Tensor, "experts"],
) -> Float[Tensor, "rows outputs"]:
    """The rows are sorted by expert, and those of each lie before its entry of `ends`."""
    rows, (experts, depth, width) = len(inputs), weights.shape
    results = inputs.new_empty(rows, width)
    grid = rows // ROWS.value + min(experts, rows), triton.cdiv(width, COLUMNS.value)  # enough for any `ends`
    with torch.cuda.device_of(inputs):
        _grouped_matmul[grid](
            *(inputs.contiguous(), weights, ends.contiguous(), results, *weights.stride()),
            *(depth, width, experts, triton.next_power_of_2(experts)),
            num_stages=4,
        )
    return results


grouped_matmul.register_fake(lambda inputs, weights, ends: inputs.new_empty(inputs.shape[0], weights.shape[2]))


@triton.jit
def _grouped_matmul(
    inputs,
    weights,
    ends,
    results,
    expert_stride,
    input_stride,
    output_stride,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
):
    tile, each = tl.program_id(0), tl.arange(0, PADDED)
    last = tl.load(ends + each, each < EXPERTS, 0)
    first = tl.load(ends + each - 1, (each > 0) & (each < EXPERTS), 0)
    tiles = tl.cdiv(last - first, ROWS)
    earlier = tl.cumsum(tiles, 0) - tiles
    is_mine = (earlier <= tile) & (tile < earlier + tiles)
    end = tl.sum(tl.where(is_mine, last, 0))
    if end > 0:
        rows = tl.sum(tl.where(is_mine, first + (tile - earlier) * ROWS, 0)) + tl.arange(0, ROWS)[:, None]
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        own = weights + tl.sum(tl.where(is_mine, each, 0)).to(tl.int64) * expert_stride + columns * output_stride
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for done in range(0, INPUTS, DEPTH):
            k = done + tl.arange(0, DEPTH)
            left = tl.load(inputs + rows * INPUTS + k[None, :], (rows < end) & (k[None, :] < INPUTS), 0)
            right = tl.load(own + k[:, None] * input_stride, (k[:, None] < INPUTS) & (columns < OUTPUTS), 0)
            total = tl.dot(left, right, total, input_precision="tf32x3")
        tl.store(results + rows * OUTPUTS + columns, total, (rows < end) & (columns < OUTPUTS))
