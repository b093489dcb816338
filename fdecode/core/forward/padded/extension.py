"""The KV cache during a padded call, in which the model does its own attention."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from fdecode.core.base.transfers import fetch
from fdecode.core.cache.checkpoints import TRAIL, CacheUnusable, Checkpoint, Stack, States, bytes_of, interval_for
from fdecode.core.cache.keyvalues import KeyValues, in_one_store, may_write_in_place
from fdecode.core.cache.plain import Plain
from fdecode.core.cache.pool import Pool
from fdecode.core.cache.slots import Block, Rows, Writes
from fdecode.core.forward.padded.split import SplitRows, find_sharing
from fdecode.core.model.packing import Recurrence

_LIKELY_TOKENS = 16  # for each row, that a pool which must grow gets room for. A padded call knows no budgets


class PooledExtension:
    """Adds the last `query` positions of `mask` to `past`. It `splits` off shared prefixes if the model uses SDPA."""

    def __init__(self, past: KeyValues | None, mask: Bool[Tensor, "batch width"], query: int, *, splits: bool) -> None:
        store, parts = in_one_store([] if past is None else [past])
        assert isinstance(store, Pool)
        self.store, self.lease, self.query, self.splits = store, store.lease(), query, splits
        self.past = parts[0] if parts else KeyValues(self.store, np.zeros((len(mask), 0), np.int64))
        self.mask = fetch(mask)
        real = self.mask[:, -query:].numpy()
        self.slots = slots = np.zeros(real.shape, np.int64)
        slots[real] = self.lease.claim(int(real.sum()), lambda: len(real) * _LIKELY_TOKENS)
        self.result, self.writes = self.past.extended(slots), Writes(slots.ravel().tolist())
        self.blocks: dict[int | None, list[Block]] = {}  # by window
        self.added: set[int] = set()

    def add(self, index: int, new: Rows, window: int | None) -> Rows:
        """Append one layer's keys or values, and return the positions that its attention reads."""
        buffer = self.store.write(index, self.writes, new.transpose(0, 1).flatten(1, 2))
        self.added.add(index)
        if window not in self.blocks:
            self.blocks[window] = self._blocks(window)
        parts = [block.read(buffer) for block in self.blocks[window]]
        if parts[0].dtype is not new.dtype:  # as under autocast
            parts = [part.to(new.dtype) for part in parts]
        return parts[0] if len(parts) == 1 else SplitRows(*parts)

    def _blocks(self, window: int | None) -> list[Block]:
        table = self.result.table
        if window is not None:
            return [Block(table[:, -(window - 1 + self.query) :])]
        if self.splits and (sharing := find_sharing(table)):
            return [Block(table[:: sharing.copies, : sharing.length]), Block(table[:, sharing.length :])]
        return [Block(table)]

    def held(self, index: int) -> Rows | None:
        """All that a layer has at this point of the call."""
        table = (self.result if index in self.added else self.past).table
        with self.store.lock:
            buffer = self.store.current().get(index) if table.size else None
        return None if buffer is None else Block(table).read(buffer)

    def states(self) -> States:
        """Copies of the recurrent states that the call goes on from, or none in a prefill."""
        if not self.past.table.size:
            return {}
        if not (last := self.past.last_checkpoints()):
            raise CacheUnusable
        for checkpoint, is_real in zip(last, self.past.table[:, -1], strict=True):
            if is_real:
                checkpoint.go_on(self.store.checkpoints.clock)
        self.store.tidy()
        return Stack(last).copies()

    def finish(self, history: Sequence[States], recurrence: Recurrence | None) -> KeyValues:
        """`history` has the recurrent states after the last position, and after some before it."""
        if recurrence is not None:
            interval, trail, made = interval_for(bytes_of(history[0])), max(TRAIL, len(history) - 1), {}
            lengths, ends_prompt = self.mask.sum(1), self.query > 1 and len(history) == 1
            for back, states in enumerate(history):
                rows = zip(self.slots[:, -1 - back].tolist(), (lengths - back).tolist(), strict=True)
                for row, (slot, length) in enumerate(rows):
                    made[slot] = Checkpoint((states, row), length, trail, ends_prompt or length % interval == 0)
            made.pop(0, None)
            self.store.checkpoints.keep(made, recurrence)
        return self.result


class PlainExtension:
    """The same by concatenation, which transforms and autograd can follow."""

    def __init__(self, past: KeyValues | None, mask: Bool[Tensor, "batch width"], query: int) -> None:
        self.past = Plain({}, {}, None) if past is None else past.plain()
        self.tensors, self.query, self.shape, self.is_prefill = self.past.layers(), query, mask.shape, past is None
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

    def states(self) -> States:
        if not self.past.states and not self.is_prefill:
            raise CacheUnusable
        return {name: each.clone() for name, each in self.past.states.items()}

    def finish(self, history: Sequence[States], recurrence: Recurrence | None) -> KeyValues:
        return KeyValues.of(Plain.of(self.tensors, history[0] if history else {}, recurrence, self.shape))


Extension = PooledExtension | PlainExtension


def extend(past: KeyValues | None, mask: Bool[Tensor, "batch width"], query: int, *, splits: bool) -> Extension:
    if may_write_in_place():
        return PooledExtension(past, mask, query, splits=splits)
    return PlainExtension(past, mask, query)
