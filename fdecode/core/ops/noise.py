"""Randomness without a generator: a hash of a row's key, its position and the token id.

Words are 32 bits held in int64, and multipliers are below 2**31, so nothing overflows on any backend. The
arithmetic is the same on tensors and on NumPy's arrays, which are the faster for a few numbers on the host.
`kernels/triton/sampling.py` repeats it for a draw.
"""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int, Integer
from torch import Tensor

from fdecode.core.base.convert import TensorLike, as_integers
from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import host_array
from fdecode.core.state.state import State, check_state

Array = Tensor | np.ndarray

_WORD = 0xFFFFFFFF
_CACHED = 2**15  # so many words stay in the processor's cache from one operation to the next
# Keys made for different purposes never coincide.
_SEED, _COPY, _TURN, DRAW, _LATER = 0x243F6A88, 0x13198A2E, 0x299F31D0, 0x452821E6, 0x38D01377


def _scramble(word: Integer[Array, "*shape"]) -> Integer[Array, "*shape"]:
    """A bijection on 32 bits in which every input bit reaches every output bit."""
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & _WORD
    word = ((word ^ (word >> 15)) * 0x735A2D97) & _WORD
    return word ^ (word >> 15)


def derive(key: Int[Tensor, "batch 2"], counter: Int[Tensor, "batch"] | int, purpose: int) -> Int[Tensor, "batch 2"]:
    """A new key: three Feistel rounds, so distinct keys stay distinct."""
    words, count = host_array(key), host_array(counter) if isinstance(counter, Tensor) else counter
    if words is not None and count is not None:
        return torch.from_numpy(np.stack(_feistel(words, count, purpose), axis=1))
    return torch.stack(_feistel(key, counter, purpose), dim=1)


def _feistel(key: Int[Array, "batch 2"], counter: Any, purpose: int) -> tuple[Any, Any]:
    left, right = key[:, 0], key[:, 1]
    left = left ^ _scramble(right ^ purpose)
    right = right ^ _scramble((left + counter) & _WORD)
    return left ^ _scramble(right), right


def seed_keys(seed: TensorLike | None, batch: int, device: torch.device) -> Int[Tensor, "batch 2"]:
    """One random key for each row. Row 0 gets the same key from `seed=3` as from `seed=[3, ...]`."""
    seeds = torch.randint(2**62, ()) if seed is None else _signed(seed)
    seeds = as_integers(seeds, "seed", device)
    if seeds.ndim > 1 or (seeds.ndim == 1 and seeds.shape[0] != batch):
        raise DecodeError(f"`seed` must be one integer, or one for each of {batch} rows; got {list(seeds.shape)}.")
    words = torch.stack([seeds & _WORD, (seeds >> 32) & _WORD], dim=-1).expand(batch, 2)
    return derive(words, 0 if seeds.ndim else torch.arange(batch, device=device), _SEED)


def _signed(seed: object) -> object:
    """The seeds wrapped into int64, so that any Python integer (a hash, say) is a valid seed."""
    if isinstance(seed, list | tuple):
        return [_signed(each) for each in seed]
    return (seed + 2**63) % 2**64 - 2**63 if type(seed) is int else seed


def selected_keys(key: Int[Tensor, "batch 2"], rows: Int[Tensor, "rows"]) -> Int[Tensor, "rows 2"]:
    """The keys of the selected rows. A row selected once keeps its key; each copy of a row derives a fresh one."""
    ordered, order = rows.sort(stable=True)
    first = torch.searchsorted(ordered, rows)
    repeated = torch.searchsorted(ordered, rows, right=True) - first > 1
    key = key.index_select(0, rows)
    return derive(key, order.argsort() - first, _COPY).where(repeated[:, None], key)


def next_turn_keys(key: Int[Tensor, "batch 2"]) -> Int[Tensor, "batch 2"]:
    return derive(key, 0, _TURN)


def later_keys(key: Int[Tensor, "batch 2"], start: Int[Tensor, "batch"]) -> Int[Tensor, "batch 2"]:
    """The keys of rows that count their new tokens from `start` on."""
    return derive(key, start, _LATER).where(start[:, None] > 0, key)


def draw_keys(state: State, stream: int = 0) -> Int[Tensor, "batch 2"]:
    """The key of each row's next draw."""
    return derive(state.key, state.new_length, (DRAW + stream * 0x3C6EF372 + stream) & _WORD)


def uniforms(keys: Integer[Array, "*#shape 2"], ids: Integer[Array, "*#shape"]) -> Any:
    """The number in (0, 1) that each key gives each id."""
    word = ((ids ^ keys[..., 0]) * 0x2C1B3C6D) & _WORD
    # 23 bits: with 24, the top value would round to 1 and its Gumbel noise be infinite.
    bits = _scramble(word ^ keys[..., 1]) >> 9
    return ((bits.float() if isinstance(bits, Tensor) else bits.astype(np.float32)) + 0.5) * 2.0**-23


def first_uniforms(keys: Int[Tensor, "batch 2"], n: int) -> Float[Tensor, "batch n"]:
    """`uniforms` for the ids from 0 to `n`. The host takes a few rows at a time, in words that wrap by themselves."""
    if (words := host_array(keys)) is None or not n:
        return uniforms(keys[:, None], torch.arange(n, device=keys.device)[None])
    words, ids, step = words.astype(np.uint32)[:, None], np.arange(n, dtype=np.uint32)[None], max(1, _CACHED // n)
    result = np.empty((len(words), n), np.float32)
    for row in range(0, len(words), step):
        result[row : row + step] = uniforms(words[row : row + step], ids)
    return torch.from_numpy(result)


def noise(state: State, n: int, *, stream: int = 0) -> Float[Tensor, "batch n"]:
    """`n` uniform numbers in (0, 1) for each row, which depend only on its key and its `new_length`.

    `sample` uses stream 0, with one number for each token id. Give another random rule its own stream.

    >>> state = fd.init(counter, [[0]], max_new_tokens=1, seed=0)
    >>> torch.equal(fd.noise(state, 3), fd.noise(state, 5)[:, :3])
    True
    """
    check_state(state)
    if n < 0 or not 0 <= stream <= _WORD:
        raise DecodeError(f"`n` must be at least 0 and `stream` from 0 to 2**32 - 1, got {n} and {stream}.")
    return first_uniforms(draw_keys(state, stream), n)


def reseed(state: State, seed: TensorLike | None) -> State:
    """The state with new random keys, from one seed or one for each row, as in `init`.

    >>> first, second = (fd.init(counter, [[0]], max_new_tokens=1, seed=seed) for seed in (1, 2))
    >>> torch.equal(fd.noise(fd.reseed(first, 2), 3), fd.noise(second, 3))
    True
    """
    check_state(state)
    return evolve(state, key=seed_keys(seed, state.batch_size, state.device))
