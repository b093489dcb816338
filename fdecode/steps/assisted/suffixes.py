"""Draft from other rows too: guess that the text goes on as the most similar text did."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from fdecode import extend
from fdecode.core import public as fd
from fdecode.steps.assisted.protocol import Drafter, DraftRequest

_Numbers: TypeAlias = Int[np.ndarray, "_"]

_LONGEST = 256  # tokens of a match
_VOTERS = 32  # of equally long matches, the latest that have a say
_LEAST_CHANCE = 0.3  # that a draft is right so far, going by the votes
_MOST_COMPARED = 2**21  # tokens at a time. Of more matches than that allows, the latest count
_BUCKETS = 2**16


def suffix_lookup(*states: fd.State) -> Drafter:
    """Draft what followed the longest match of each row's last tokens: in the row, the rest of its batch, or `states`.

    Give it the last epoch's rollouts, or an earlier run of the same evaluation. It keeps only their tokens. A match has
    from 2 to 256 tokens. Where the longest ones go on in different ways, the draft follows most of them.

    >>> earlier = fd.append(fd.init(counter, [[1, 2]], max_new_tokens=4), [[3, 4, 5, 6]])
    >>> start = fd.assisted_init(fd.init(counter, [[1, 2]], max_new_tokens=4), fd.suffix_lookup(earlier))
    >>> fd.assisted_step(counter, start).accepted.tolist()
    [3]
    """
    for state in states:
        if isinstance(state, list | tuple) and all(isinstance(each, fd.State) for each in state):
            raise fd.DecodeError("`suffix_lookup` takes states as separate arguments: `fd.suffix_lookup(*states)`.")
        extend.check_state(state)
    return SuffixLookup(_Index.of(_joined(extend.to_host(*states))))


@dataclass(frozen=True, eq=False)
class SuffixLookup:
    earlier: _Index

    def __call__(self, request: DraftRequest, memo: object) -> tuple[Int[Tensor, "batch n"], None]:
        (known,) = extend.to_host(request.state)
        tails = fd.last_tokens(known, _LONGEST).numpy()
        # The batch grows in every round, so only the pairs that are asked for are indexed.
        indexes = self.earlier, _Index.of(_joined([known]), only=_pairs(tails[:, -2], tails[:, -1]))
        drafts = np.full((len(tails), request.count), -1)
        for row in np.flatnonzero(request.wanted()):
            found = [index.longest_matches(tails[row]) for index in indexes]
            longest = max(length for length, _ in found)
            followers = [
                index.text[start : start + request.count].tolist()
                for index, (length, starts) in zip(indexes, found, strict=True)
                for start in (starts[-_VOTERS:] if length == longest else ())
            ]
            # A match of two or three tokens is often chance, so it earns only a short draft.
            guess = _most_common(followers)[: 2 * longest - 1]
            drafts[row, : len(guess)] = guess
        return torch.from_numpy(drafts), None


@dataclass(frozen=True, eq=False)
class _Index:
    """A text, and the places of its tokens, sorted by the pair of tokens before each."""

    text: _Numbers
    pairs: _Numbers
    places: _Numbers

    @staticmethod
    def of(text: _Numbers, only: _Numbers | None = None) -> _Index:
        pairs, counts = _pairs(text[:-2], text[1:-1]), (text[:-2] >= 0) & (text[1:-1] >= 0) & (text[2:] >= 0)
        if only is not None:
            (is_asked := np.zeros(_BUCKETS, bool))[only % _BUCKETS] = True
            counts &= is_asked[pairs % _BUCKETS]
        places = np.flatnonzero(counts)
        places = places[pairs[places].argsort(kind="stable")]
        return _Index(text, pairs[places], places + 2)

    def longest_matches(self, tail: _Numbers) -> tuple[int, _Numbers]:
        """How long they are, and the place of the token that follows each."""
        pair, length = _pairs(tail[-2:-1], tail[-1:]), 2
        places = self.places[slice(*self.pairs.searchsorted([pair[0], pair[0] + 1]))]
        while len(places) and length < len(tail):  # most matches end early, so compare ever more tokens at a time
            back = np.arange(length + 1, min(4 * length, len(tail)) + 1)
            places = places[-(_MOST_COMPARED // len(back)) :]
            same = (self.text.take(places[:, None] - back, mode="clip") == tail[-back]) & (tail[-back] >= 0)
            further = same.cumprod(1).sum(1)
            places, length = places[further == further.max()], length + int(further.max())
            if length < back[-1]:
                break
        return length if len(places) else 0, places


def _joined(states: Sequence[fd.State]) -> _Numbers:
    """All the rows as one text, with -1 before each, and no other padding."""
    rows = (fd.last_tokens(each, each.ids.shape[1] + 1).numpy().ravel() for each in states)
    text = np.concatenate([*rows, [-1]])
    return text[np.append(text[1:] >= 0, True) | (text >= 0)]


def _pairs(first: _Numbers, second: _Numbers) -> _Numbers:
    """One number for each pair. The factor is odd, so that both tokens bear on its bucket."""
    return first * (2**31 + 40503) + second


def _most_common(followers: list[list[int]]) -> list[int]:
    guess, chance = list[int](), 1.0
    while followers := [each for each in followers if len(each) > len(guess) and each[len(guess)] >= 0]:
        ((token, votes),) = Counter(each[len(guess)] for each in reversed(followers)).most_common(1)
        if (chance := chance * votes / len(followers)) < _LEAST_CHANCE:
            break
        followers = [each for each in followers if each[len(guess)] == token]
        guess.append(token)
    return guess
