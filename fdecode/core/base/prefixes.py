"""Find the longest prefix that a sequence shares with any of many others."""

from bisect import bisect_left
from typing import Generic, TypeVar

import numpy as np
from jaxtyping import Int

T = TypeVar("T")


class Prefixes(Generic[T]):
    """Sequences of equally sized items, each with an owner. Kept in order, the best match is a neighbour."""

    def __init__(self) -> None:
        self.keys: list[bytes] = []
        self.entries: list[tuple[Int[np.ndarray, "_ _"], T]] = []

    def add(self, sequence: Int[np.ndarray, "length features"], owner: T) -> None:
        place = bisect_left(self.keys, key := sequence.tobytes())
        self.keys.insert(place, key)
        self.entries.insert(place, (sequence, owner))

    def matches(self, sequence: Int[np.ndarray, "length features"], *, every: bool = False) -> list[tuple[int, T]]:
        """The shared length and the owner of the two best candidates, or of `every` sequence."""
        place = bisect_left(self.keys, sequence.tobytes())
        entries = self.entries if every else self.entries[max(0, place - 1) : place + 1]
        return [(_shared_length(sequence, other), owner) for other, owner in entries]


def _shared_length(first: Int[np.ndarray, "_ features"], second: Int[np.ndarray, "_ features"]) -> int:
    length = min(len(first), len(second))
    differs = (first[:length] != second[:length]).any(1)
    return int(differs.argmax()) if differs.any() else length
