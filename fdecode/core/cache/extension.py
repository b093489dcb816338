"""The self-attention cache during a `[batch, n]` call, in which the model does its own attention."""

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from fdecode.core.base.transfers import fetch
from fdecode.core.cache.cache import UNLIMITED
from fdecode.core.cache.keyvalues import KeyValues, in_one_store, may_write_in_place
from fdecode.core.cache.pool import Block, Rows
from fdecode.core.cache.split import SplitRows, find_sharing


class PooledExtension:
    """Adds the last `query` positions of `mask` to `past`. It `splits` off shared prefixes if the model uses SDPA."""

    def __init__(self, past: KeyValues | None, mask: Bool[Tensor, "batch width"], query: int, *, splits: bool) -> None:
        self.store, parts = in_one_store([] if past is None else [past])
        self.past, self.query, self.splits = parts[0] if parts else None, query, splits
        real = fetch(mask)[:, -query:].numpy()
        new = np.zeros(real.shape, np.int64)
        with self.store.lock:
            new[real] = self.store.new_numbers(int(real.sum()))
            table = np.concatenate([*(part.table for part in parts), new], axis=1)
            self.result, blocks = KeyValues(self.store, table), [table]
            if splits and (sharing := find_sharing(table)):
                blocks = [table[:: sharing.copies, : sharing.length], table[:, sharing.length :]]
            self.store.place(new[real], blocks, UNLIMITED, paged=True)
        self.written = Block(new.reshape(1, -1))
        self.blocks: dict[int | None, list[Block]] = {None: list(map(Block, blocks))}
        self.added: set[int] = set()
        self.last_layer: list[Rows] = []

    def add(self, index: int, new: Rows, window: int | None) -> Rows:
        """Append one layer's keys or values, and return the positions that its attention reads."""
        self.store.write(index, self.written, row := new if len(new) == 1 else new.transpose(0, 1).flatten(1, 2)[None])
        self.last_layer = [*self.last_layer[-1:], row]
        self.added.add(index)
        if window not in self.blocks:
            self.blocks[window] = [Block(self.result.table[:, -((window or 0) - 1 + self.query) :])]
        parts = [self.store.read(index, block, whole=True)[0] for block in self.blocks[window]]
        if parts[0].dtype is not new.dtype:  # as under autocast
            parts = [part.to(new.dtype) for part in parts]
        if len(parts) > 1:
            return SplitRows(*parts)
        # Code that does without SDPA may take a `view` with the batch and the heads as one axis.
        return parts[0] if self.splits else parts[0].flatten(0, 1).view_as(parts[0])

    def held(self, index: int) -> Rows | None:
        """All that a layer has at this point of the call."""
        held = self.result if index in self.added else self.past
        if held is None or index not in self.store.indices():
            return None
        return self.store.read(index, Block(held.table), whole=True)[0]

    def finish(self) -> KeyValues:
        self.store.vouch_for(self.written, self.last_layer)
        return self.result


class PlainExtension:
    """The same by concatenation, which transforms and autograd can follow."""

    def __init__(self, past: KeyValues | None, mask: Bool[Tensor, "batch width"], query: int) -> None:
        self.tensors, self.query = {} if past is None else dict(past.tensors()), query
        self.real = mask[:, None, :, None] if past is None else None

    def add(self, index: int, new: Rows, window: int | None) -> Rows:
        if self.real is not None and new.dtype is torch.float64:
            # Eager attention's float64 mask overflows its float32 softmax, which leaves NaN in the padding.
            new = new.where(self.real, 0)
        whole = torch.cat([self.tensors[index], new], dim=2) if index in self.tensors else new.contiguous()
        self.tensors[index] = whole
        return whole if window is None else whole[:, :, -(window - 1 + new.shape[2]) :]

    def held(self, index: int) -> Rows | None:
        return self.tensors.get(index)

    def finish(self) -> KeyValues:
        return KeyValues.plain(self.tensors)


Extension = PooledExtension | PlainExtension


def extend(past: KeyValues | None, mask: Bool[Tensor, "batch width"], query: int, *, splits: bool) -> Extension:
    if may_write_in_place():
        return PooledExtension(past, mask, query, splits=splits)
    return PlainExtension(past, mask, query)
