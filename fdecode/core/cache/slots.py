"""Slot numbers, and how keys and values are read and written by them.

A slot is a place in every buffer of a store. Slot 0 holds zeros, and stands for padding.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from fdecode.core.base.transfers import send

Numbers: TypeAlias = Int[np.ndarray, "_tokens"]
Table: TypeAlias = Int[np.ndarray, "_rows _width"]

Buffer: TypeAlias = Shaped[Tensor, "_heads _slots _dim"]
"""One layer's keys, or its values. Layer `i` has its keys under the index `2 * i`, and its values under the next."""

Rows: TypeAlias = Shaped[Tensor, "_rows _heads _width _dim"]


def right_aligned(rows: Sequence[Numbers], width: int) -> Table:
    table = np.zeros((len(rows), width), np.int64)
    for into, row in zip(table, rows, strict=True):
        into[width - len(row) :] = row
    return table


def token_bytes(buffers: Mapping[int, Buffer]) -> int:
    return sum(buffer.nbytes // buffer.shape[1] for buffer in buffers.values())


class Index:
    """Indices that every layer of a call uses. They are sent to each device once."""

    def __init__(self, values: list[int]) -> None:
        self.values, self.counts_up = values, values == [*range(len(values))]
        self.sent: dict[torch.device, Tensor] = {}

    def on(self, device: torch.device) -> Int[Tensor, "_"]:
        if device not in self.sent:
            self.sent[device] = send(np.array(self.values, np.int64), device)
        return self.sent[device]

    def select(self, tensor: Shaped[Tensor, "..."], axis: int = 0) -> Shaped[Tensor, "..."]:
        """`index_select`, which copies nothing if it would take everything in order."""
        is_all = self.counts_up and len(self.values) == tensor.shape[axis]
        return tensor if is_all else tensor.index_select(axis, self.on(tensor.device))


class Writes:
    """Where the tokens of a call are stored. Those with slot 0 are not: they are padding, or are stored already."""

    def __init__(self, slots: list[int]) -> None:
        self.tokens = Index([token for token, slot in enumerate(slots) if slot])
        self.slots = Index([slot for slot in slots if slot])


class Block:
    """A table of slots that every layer of a call reads."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.sent: dict[Hashable, Tensor] = {}
        self.is_one_run = len(table) == 1 and table.size > 0 and bool((table[0, 1:] - table[0, :-1] == 1).all())

    def offsets(self, buffer: Buffer, copies: int = 1) -> Int[Tensor, "_"]:
        """Where `[rows, heads, width]` lie in a buffer whose heads and slots are one axis, each head `copies` times."""
        if (key := (buffer.shape[:2], buffer.device, copies)) not in self.sent:
            heads = torch.arange(len(buffer) * copies, device=buffer.device) // copies
            self.sent[key] = (send(self.table, buffer.device)[:, None] + heads[:, None] * buffer.shape[1]).flatten()
        return self.sent[key]

    def gather(self, buffer: Buffer) -> Rows:
        """A copy of its rows. Selecting along the first axis is the way that uses several threads."""
        (rows, width), (heads, _, dim) = self.table.shape, buffer.shape
        return buffer.flatten(0, 1).index_select(0, self.offsets(buffer)).view(rows, heads, width, dim)

    def read(self, buffer: Buffer) -> Rows:
        """The same, as a view if it is one row in consecutive slots."""
        return buffer.narrow(1, self.table.item(0), self.table.size)[None] if self.is_one_run else self.gather(buffer)
