"""The passes over a vocabulary that sampling makes. Each row of scores has one program."""

import torch
import triton
import triton.language as tl
from jaxtyping import Float32, Int64
from torch import Tensor

BLOCK = tl.constexpr(8192)
MOST = tl.constexpr(2**31 - 1)

_WARPS = 16


@torch.library.custom_op(
    "fdecode::draw",
    mutates_args=(),
    schema="(Tensor logits, Tensor? temperatures, Tensor keys, Tensor counters, int purpose) -> Tensor",
)
def draw(
    logits: Float32[Tensor, "batch vocab"],
    temperatures: Float32[Tensor, "batch 1"] | None,
    keys: Int64[Tensor, "batch 2"],
    counters: Int64[Tensor, "batch"],
    purpose: int,
) -> Int64[Tensor, "batch"]:
    """The argmax of the logits over their temperature plus the noise of `ops/noise.py`, or -1 as in `greedy`."""
    tokens, temperatures = keys.new_empty(len(logits)), None if temperatures is None else temperatures.contiguous()
    tensors = logits.contiguous(), temperatures, keys.contiguous(), counters.contiguous(), tokens
    with torch.cuda.device_of(logits):
        _draw[len(logits),](*tensors, logits.shape[1], purpose, num_warps=_WARPS)
    return tokens


@triton.jit
def _scramble(word):
    word = (word ^ (word >> 16)) * 0x21F0AAAD
    word = (word ^ (word >> 15)) * 0x735A2D97
    return word ^ (word >> 15)


@triton.jit
def _draw(logits, temperatures, keys, counters, tokens, vocab, PURPOSE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    left, right = tl.load(keys + 2 * row).to(tl.uint32), tl.load(keys + 2 * row + 1).to(tl.uint32)
    left ^= _scramble(right ^ PURPOSE)
    right ^= _scramble(left + tl.load(counters + row).to(tl.uint32))
    left ^= _scramble(right)
    best, best_ids = tl.full((BLOCK,), -float("inf"), tl.float32), tl.full((BLOCK,), -1, tl.int32)
    has_nan = tl.zeros((BLOCK,), tl.int1)
    for start in range(0, vocab, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        scores = tl.load(logits + row * vocab + ids, ids < vocab, -float("inf"))
        if temperatures is not None:
            scores = tl.div_rn(scores, tl.load(temperatures + row))  # `/` would round otherwise than torch does
        bits = _scramble(((ids.to(tl.uint32) ^ left) * 0x2C1B3C6D) ^ right) >> 9
        scores -= tl.log(-tl.log((bits.to(tl.float32) + 0.5) * 2.0**-23))
        best, best_ids = tl.where(scores > best, scores, best), tl.where(scores > best, ids, best_ids)
        has_nan |= scores != scores
    token = tl.min(tl.where(best == tl.max(best), best_ids, MOST))
    tl.store(tokens + row, tl.where(tl.max(has_nan.to(tl.int32)) > 0, -1, token))


@torch.library.custom_op(
    "fdecode::threshold", mutates_args=(), schema="(Tensor scores, Tensor? weights, Tensor totals) -> Tensor"
)
def threshold(
    scores: Float32[Tensor, "batch vocab"],
    weights: Float32[Tensor, "batch vocab"] | None,
    totals: Float32[Tensor, "batch 1"],
) -> Float32[Tensor, "batch 1"]:
    """The score at which the weights, added up from the best score down, reach the total. By default each is 1."""
    results, weights = scores.new_empty(len(scores), 1), None if weights is None else weights.contiguous()
    with torch.cuda.device_of(scores):
        _threshold[len(scores),](
            scores.contiguous(), weights, totals.contiguous(), results, scores.shape[1], num_warps=_WARPS
        )
    return results


@triton.jit
def _ordered(bits):
    """From the bits of floats to integers in the same order, and back."""
    return tl.where(bits < 0, bits ^ MOST, bits)


@triton.jit
def _threshold(scores, weights, totals, results, vocab):
    """Halve the range of scores until one is left. After each pass its ends move to scores that occur."""
    row = tl.program_id(0).to(tl.int64)
    total, low, high = tl.load(totals + row), tl.full((), -MOST - 1, tl.int32), tl.full((), MOST, tl.int32)
    while low < high:
        middle = (low | high) - ((low ^ high) >> 1)  # rounded up, and with no overflow
        mass = tl.zeros((BLOCK,), tl.float32)
        above, below = tl.zeros((BLOCK,), tl.int32) + high, tl.zeros((BLOCK,), tl.int32) + low
        for start in range(0, vocab, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            rank = _ordered(tl.load(scores + row * vocab + ids, ids < vocab, 0).to(tl.int32, bitcast=True))
            is_above, is_below = (ids < vocab) & (rank >= middle), (ids < vocab) & (rank < middle)
            if weights is None:
                mass += is_above.to(tl.float32)
            else:
                mass += tl.load(weights + row * vocab + ids, is_above, 0)  # which is mostly true of few
            above = tl.where(is_above, tl.minimum(above, rank), above)
            below = tl.where(is_below, tl.maximum(below, rank), below)
        reached = tl.sum(mass)
        is_enough = (reached >= total) & (reached > 0)
        low, high = tl.where(is_enough, tl.min(above), low), tl.where(is_enough, high, tl.max(below))
    # If the total is never reached, `low` has not moved, and its bits are those of a NaN.
    tl.store(results + row, tl.where(low == -MOST - 1, -float("inf"), _ordered(low).to(tl.float32, bitcast=True)))
