"""Which ids were left possible at each new token, in little room.

Beside each token is the number of ids that were banned, and that tells how the rest is written: as the allowed ids, as
the banned ones, or as a bit for each id, whichever takes the fewest 32-bit words. A row has its tokens' words one after
another. For a vocabulary of 96:

    banned   95    0    2        40
    words    17         0 5      3 words of bits
             only 17    not these

A step copies only the newer words. Those join the older ones when they are more than the square root of all.
"""

from __future__ import annotations

from typing import cast

import torch
from jaxtyping import Bool, Float, Int, Int32
from torch import Tensor

from fdecode.core.base.shapes import first_columns
from fdecode.core.base.tracing import is_traced, on_host
from fdecode.core.state.host import host_copy
from fdecode.core.state.per_token import BANNED, write
from fdecode.core.state.record import Support
from fdecode.core.state.state import State

_BITS = 32


def with_more_support(
    state: State, scores: Float[Tensor, "batch n vocab"], takes: Bool[Tensor, "batch n"]
) -> tuple[Support, Int32[Tensor, "batch n"]]:
    """Its words followed by those for the tokens that each row takes, and how many ids the scores ban."""
    is_banned, most = scores.isneginf().flatten(0, 1), _most(state.vocab_size)
    counts = is_banned.sum(1, dtype=torch.int32)
    sizes = _sizes(counts, state.vocab_size) * takes.flatten()
    words = _encoded(is_banned, counts, max(sizes.tolist(), default=0) if on_host(sizes) else most)
    own, is_own = (each.unflatten(0, takes.shape).flatten(1) for each in (words, first_columns(sizes, words.shape[1])))
    old, ends = cast(Support, state.record.support), _ends(state)
    if old.newer.shape[1] ** 2 > 4 * most * (old.older.shape[1] + most):
        old = Support.of(cast(Tensor, support_from(state)))
    settled = old.settled.minimum(ends)  # the rest has been rewound
    newer = old.newer[:, : max((ends - settled).tolist(), default=0)] if on_host(ends) else old.newer
    return Support(old.older, settled, write(newer, ends - settled, own, is_own, own.new_zeros(()))), counts.view_as(
        takes
    )


def banned_at(state: State, row: Int[Tensor, "n"], position: Int[Tensor, "n"]) -> Bool[Tensor, "n vocab"]:
    """The ids that were banned for these new tokens."""
    counts, vocab = state.record.per_token[BANNED], state.vocab_size
    sizes, most = _sizes(counts, vocab), _most(vocab)
    size, columns = sizes[row, position], (sizes.cumsum(1) - sizes)[row, position, None] + _range(most, row)
    words, has_bits = _words(cast(Support, state.record.support), row, columns), (size == most)[:, None]
    ids = words.long().where(first_columns(size, most) & ~has_bits, vocab)
    is_listed = has_bits.new_zeros(len(row), vocab + 1).scatter(1, ids, True)[:, :vocab]
    is_banned = is_listed ^ (counts[row, position, None] > vocab // 2)
    if on_host(size) and not has_bits.any():
        return is_banned
    return (words[..., None] >> _range(_BITS, row) & 1).bool().flatten(1)[:, :vocab].where(has_bits, is_banned)


def support_from(state: State, start: Int[Tensor, "batch"] | None = None) -> Int32[Tensor, "batch _"] | None:
    """The words of each row's new tokens from `start` on, and zeros after them."""
    if (support := state.record.support) is None:
        return None
    first = torch.zeros_like(state.new_length) if start is None else _ends(state, start)
    if is_traced():
        width = support.older.shape[1] + support.newer.shape[1]
    else:
        width = max(_ends(host_copy(state)).tolist(), default=0)
    words = _words(support, torch.arange(len(first), device=first.device), first[:, None] + _range(width, first))
    return words * first_columns(_ends(state) - first, width)


def _words(support: Support, row: Int[Tensor, "n"], columns: Int[Tensor, "n width"]) -> Int32[Tensor, "n width"]:
    def among(words: Int32[Tensor, "batch _"], columns: Int[Tensor, "n width"]) -> Int32[Tensor, "n width"]:
        words = words if words.shape[1] else torch.constant_pad_nd(words, (0, 1))
        return words[row[:, None], columns.clamp(0, words.shape[1] - 1)]

    later = columns - support.settled[row, None]
    return among(support.older, columns).where(later < 0, among(support.newer, later))


def _encoded(is_banned: Bool[Tensor, "n vocab"], counts: Int[Tensor, "n"], width: int) -> Int32[Tensor, "n width"]:
    """The first `width` words of each token. Past its own there may be anything."""
    vocab, most = is_banned.shape[1], _most(is_banned.shape[1])
    listed = (is_banned ^ (counts > vocab // 2)[:, None]).cumsum(1, dtype=torch.int32)
    ids = torch.searchsorted(listed, (1 + _range(width, counts)).repeat(len(counts), 1), out_int32=True)
    if width < most:
        return ids
    bits = torch.constant_pad_nd(is_banned, (0, -vocab % _BITS)).unflatten(1, (most, _BITS))
    bits = (bits * (1 << _range(_BITS, counts))).sum(2, dtype=torch.int32)
    return bits.where((_sizes(counts, vocab) == most)[:, None], ids)


def _ends(state: State, tokens: Int[Tensor, "batch"] | None = None) -> Int[Tensor, "batch"]:
    """How many words each row has for its first so many `tokens`, or for all."""
    sizes = _sizes(state.record.per_token[BANNED], state.vocab_size)
    return (sizes if tokens is None else sizes * first_columns(tokens, sizes.shape[1])).sum(1)


def _sizes(counts: Int[Tensor, "*tokens"], vocab: int) -> Int[Tensor, "*tokens"]:
    return counts.minimum(vocab - counts).clamp(max=_most(vocab))


def _most(vocab: int) -> int:
    return -(-vocab // _BITS)


def _range(count: int, like: Int[Tensor, "..."]) -> Int32[Tensor, "count"]:
    return torch.arange(count, dtype=torch.int32, device=like.device)
