"""Which ids were left possible at each new token, in little room.

Beside each token is the number of ids that were banned, and that tells how the rest is written: as the allowed ids, as
the banned ones, or as a bit for each id, whichever takes the fewest 32-bit words. A row has its tokens' words one after
another. For a vocabulary of 96:

    banned   95    0    2        40
    words    17         0 5      3 words of bits
             only 17    not these
"""

import torch
from jaxtyping import Bool, Float, Int, Int32
from torch import Tensor

from fdecode.core.base.shapes import first_columns, take_columns
from fdecode.core.base.tracing import is_readable, on_host
from fdecode.core.state.host import host_copy
from fdecode.core.state.per_token import BANNED, write
from fdecode.core.state.state import State

_BITS = 32


def with_more_support(
    state: State, scores: Float[Tensor, "batch n vocab"], takes: Bool[Tensor, "batch n"]
) -> tuple[Int32[Tensor, "batch _"], Int32[Tensor, "batch n"]]:
    """Its words followed by those for the tokens that each row takes, and how many ids the scores ban."""
    old, is_banned = state.record.support, scores.isneginf().flatten(0, 1)
    assert old is not None
    counts = is_banned.sum(1, dtype=torch.int32)
    sizes = _sizes(counts, state.vocab_size) * takes.flatten()
    words = _encoded(is_banned, counts, max(sizes.tolist(), default=0) if on_host(sizes) else _most(state.vocab_size))
    if is_readable(state.new_length):  # the rest has been rewound, or was room that no row took
        old = old[:, : max(_ends(host_copy(state)).tolist(), default=0)]
    own, is_own = (each.unflatten(0, takes.shape).flatten(1) for each in (words, first_columns(sizes, words.shape[1])))
    return write(old, _ends(state), own, is_own, old.new_zeros(())), counts.view_as(takes)


def banned_at(state: State, row: Int[Tensor, "n"], position: Int[Tensor, "n"]) -> Bool[Tensor, "n vocab"]:
    """The ids that were banned for these new tokens."""
    support, counts, vocab = state.record.support, state.record.per_token[BANNED], state.vocab_size
    assert support is not None
    sizes, most = _sizes(counts, vocab), _most(vocab)
    size, columns = sizes[row, position], (sizes.cumsum(1) - sizes)[row, position, None] + _range(most, row)
    support = support if support.shape[1] else torch.constant_pad_nd(support, (0, 1))
    words, has_bits = support[row[:, None], columns.clamp(max=support.shape[1] - 1)], (size == most)[:, None]
    ids = words.long().where(first_columns(size, most) & ~has_bits, vocab)
    is_listed = has_bits.new_zeros(len(row), vocab + 1).scatter(1, ids, True)[:, :vocab]
    is_banned = is_listed ^ (counts[row, position, None] > vocab // 2)
    if on_host(size) and not has_bits.any():
        return is_banned
    return (words[..., None] >> _range(_BITS, row) & 1).bool().flatten(1)[:, :vocab].where(has_bits, is_banned)


def support_from(state: State, start: Int[Tensor, "batch"] | None = None) -> Int32[Tensor, "batch _"] | None:
    """The words of each row's new tokens from `start` on, and zeros after them."""
    if (support := state.record.support) is None or not support.shape[1]:
        return support
    first = torch.zeros_like(state.new_length) if start is None else _ends(state, start)
    count = _ends(state) - first
    width = max(count.tolist(), default=0) if on_host(count) else support.shape[1]
    return take_columns(support, first[:, None] + _range(width, first)) * first_columns(count, width)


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
