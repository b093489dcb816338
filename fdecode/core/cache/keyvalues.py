"""Attention keys and values that are written in place, though no state ever sees them change.

A `KeyValues` holds views of buffers with spare room, and shares the buffers with its ancestors. A `_Lease` knows,
through weak references, which holders are still alive and how many positions each relies on. A write goes in place
unless it would touch a column of another living holder; otherwise it goes to fresh buffers. A rewind or a beam
reordering must overwrite the last positions of the holder that it starts from, which first saves a copy of them.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from fdecode.core.base.torch_internals import AttributeKey, PyTree, register_pytree_node
from fdecode.core.base.tracing import is_traced
from fdecode.core.cache.cache import crop_rows, shift_rows
from fdecode.core.cache.shared_prefix import Sharing, find_sharing

Slots: TypeAlias = dict[int, Shaped[Tensor, "_batch _heads _held _dim"]]
"""The keys or values of each layer. All end at the same column; one under a sliding window holds only the last few."""

_FIXED_COLUMNS = 256  # a fixed capacity is a multiple of this


def may_write_in_place() -> bool:
    return not is_traced() and not torch.is_grad_enabled()


def has_fixed_capacity(device: torch.device) -> bool:
    """Whether a compiled step reads whole buffers there, so that its shapes stay the same from call to call."""
    return device.type == "cuda"


class _Lease:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.holders: weakref.WeakSet[KeyValues] = weakref.WeakSet()
        self.pinned = 0  # positions that `export` has handed out, which are never overwritten
        self.inference = torch.is_inference_mode_enabled()  # torch forbids writing into such tensors elsewhere

    def is_free_from(self, column: int, but_for: KeyValues) -> bool:
        if self.pinned > column or self.inference != torch.is_inference_mode_enabled():
            return False
        return all(holder.shared <= column for holder in self.holders if holder is not but_for)

    def move(self, slot: int, old: Shaped[Tensor, "..."], new: Shaped[Tensor, "..."], used: int) -> None:
        """Move all holders of a buffer to a larger one, so that a growing cache is never held twice."""
        new[:, :, :used] = old[:, :, :used]
        with self.lock:
            for holder in [holder for holder in self.holders if holder.buffers.get(slot) is old]:
                holder.buffers[slot], holder.views[slot] = new, new[:, :, : holder.views[slot].shape[2]]


class KeyValues:
    """The self-attention cache of all layers. Without a lease it is plain tensors, and every change copies."""

    def __init__(self, views: Slots) -> None:
        self.views = views
        self.tails: Slots | None = None  # the true last positions, once a descendant has overwritten them
        self.lease: _Lease | None = None
        self.buffers: Slots = {}
        self.width = 0  # the column at which the views end
        self.shared = 0  # it relies on the buffers up to this column
        self.lineage: Int[Tensor, "batch positions"] | None = None  # the row that computed each entry, if not its own
        self.sharing: Sharing | None = None

    def _held_under(self, lease: _Lease, buffers: Slots, width: int) -> KeyValues:
        self.lease, self.buffers, self.width, self.shared = lease, buffers, width, width
        lease.holders.add(self)
        return self

    def locked(self) -> AbstractContextManager[object]:
        return nullcontext() if torch.compiler.is_compiling() or self.lease is None else self.lease.lock

    def read(self) -> Slots:
        """Its tensors, which are valid only while the lock is held."""
        if self.tails is None:
            return self.views
        heads = {slot: view[:, :, : view.shape[2] - self.tails[slot].shape[2]] for slot, view in self.views.items()}
        return {slot: torch.cat([head, self.tails[slot]], dim=2) for slot, head in heads.items()}

    def export(self) -> Slots:
        """Its tensors, which no later write will touch."""
        with self.locked():
            if not torch.compiler.is_compiling() and self.lease is not None:
                self.lease.pinned = max(self.lease.pinned, self.shared)
            return self.read()

    def _take_over(self, column: int) -> _Lease | None:
        """Return the lease if no other live cache reads positions from `column` on, else None. Hold the lock."""
        lease = self.lease if may_write_in_place() else None
        if lease is None or self.tails is not None or not lease.is_free_from(column, but_for=self):
            return None
        if count := self.width - column:
            self.tails = {slot: view[:, :, -count:].clone() for slot, view in self.views.items()}
            self.shared = column
        return lease

    def select(self, rows: Int[Tensor, "rows"]) -> KeyValues:
        """The given rows. Among rows with a common past, only the positions after it move."""
        if not may_write_in_place() or self.lease is None or not self.views:
            return KeyValues({slot: view[rows.to(view.device)] for slot, view in self.export().items()})
        before = self._full_lineage(rows.device)
        after = before[rows]
        common = int((after == before).all(0).cumprod(0).sum()) if after.shape == before.shape else 0
        with self.locked():
            if common and (lease := self._take_over(common)):
                for slot, tail in (self.tails or {}).items():
                    self.views[slot][:, :, -tail.shape[2] :] = tail.index_select(0, rows.to(tail.device))
                selected = KeyValues(self.views)._held_under(lease, self.buffers, self.width)
            else:
                tensors = self.read()
                selected = _with_room(tensors, len(rows), {slot: t.shape[2] for slot, t in tensors.items()}, self.width)
                for slot, tensor in tensors.items():
                    _copy_rows(tensor, rows, selected.views[slot])
        selected.lineage, selected.sharing = after, find_sharing(after)
        return selected

    def _full_lineage(self, device: torch.device) -> Int[Tensor, "batch positions"]:
        batch = len(next(iter(self.views.values())))
        own = torch.arange(batch, device=device)[:, None].expand(-1, self.width)
        return own if self.lineage is None else torch.cat([self.lineage, own[:, self.lineage.shape[1] :]], dim=1)

    def crop(self, back: list[int], width: int, new_width: int) -> KeyValues:
        """As `KVCache.crop`."""
        held = {
            slot: new_width if view.shape[2] == width else min(new_width, view.shape[2] - max(back))
            for slot, view in self.views.items()
        }
        if not may_write_in_place():
            return KeyValues({slot: crop_rows(view, back, held[slot], 2) for slot, view in self.export().items()})
        with self.locked():
            if set(back) == {width - new_width} and (lease := self._take_over(new_width)):
                views = {slot: view[:, :, : held[slot]] for slot, view in self.views.items()}
                cropped = KeyValues(views)._held_under(lease, self.buffers, new_width)
                cropped.lineage = None if self.lineage is None else self.lineage[:, :new_width]
                cropped.sharing = None if cropped.lineage is None else find_sharing(cropped.lineage)
                return cropped
            tensors = self.read()
            cropped = _with_room(tensors, len(back), held, new_width)
            for slot, tensor in tensors.items():
                shift_rows(tensor, back, cropped.views[slot], 2)
            return cropped

    def join(self, others: Sequence[KeyValues]) -> KeyValues:
        """As `KVCache.join`, for the results of `crop`."""
        parts = [part.export() for part in (self, *others)]
        held = {slot: min(part[slot].shape[2] for part in parts) for slot in self.views}
        pieces = {slot: [part[slot][:, :, part[slot].shape[2] - held[slot] :] for part in parts] for slot in held}
        if not may_write_in_place() or not held:
            return KeyValues({slot: torch.cat(pieces[slot]) for slot in held})
        rows = [len(piece) for piece in next(iter(pieces.values()))]
        joined = _with_room(parts[0], sum(rows), held, self.width)
        for slot, view in joined.views.items():
            for piece, into in zip(pieces[slot], view.split(rows), strict=True):
                into.copy_(piece)
        return joined

    def with_one_more_column(self) -> KeyValues:
        """For a caller that writes the last column into `buffers` itself. All layers must hold all positions."""
        batch, _, width, _ = self.views[0].shape
        multiple = _FIXED_COLUMNS if has_fixed_capacity(self.views[0].device) else 1
        with self.locked():
            capacity, *others = {buffer.shape[2] for buffer in self.buffers.values()} or {0}
            if not others and capacity <= 2 * (width + multiple) and (lease := self._take_over(width)):
                # A full buffer is contiguous, which a traced graph treats apart: leave a column spare.
                for slot in self.buffers if width + 1 >= capacity or capacity % multiple else ():
                    lease.move(
                        slot, self.buffers[slot], _allocate(self.buffers[slot], batch, width + 1, multiple), width
                    )
                views = {slot: buffer.narrow(2, 0, width + 1) for slot, buffer in self.buffers.items()}
                wider = KeyValues(views)._held_under(lease, self.buffers, width + 1)
            else:
                tensors = self.read()
                wider = _with_room(tensors, batch, dict.fromkeys(tensors, width + 1), width + 1, multiple)
                for slot, tensor in tensors.items():
                    wider.views[slot][:, :, :width] = tensor
        wider.lineage, wider.sharing = self.lineage, self.sharing
        return wider

    def __reduce__(self) -> tuple[object, ...]:
        return KeyValues, ({slot: view.clone() for slot, view in self.export().items()},)


def _copy_rows(
    tensor: Shaped[Tensor, "batch ..."], rows: Int[Tensor, "rows"], into: Shaped[Tensor, "rows ..."]
) -> None:
    if len(rows) > 64 or not tensor.is_cpu:
        into.copy_(tensor.index_select(0, rows.to(tensor.device)))
    else:  # saves the pass through a temporary
        for target, row in enumerate(rows.tolist()):
            into[target] = tensor[row]


def _spare_columns(held: int) -> int:
    """Room grows in proportion, so that copying costs a constant for each token, but slowly once it is large."""
    return min(held // 2, max(256, held // 8))


def _allocate(
    like: Shaped[Tensor, "_ heads _ dim"], batch: int, held: int, multiple: int = 1
) -> Shaped[Tensor, "_ heads _ dim"]:
    capacity = multiple * math.ceil((held + _spare_columns(held)) / multiple)
    # At a fixed capacity attention reads the spare positions too, and a NaN there would spread though it is masked.
    new = like.new_zeros if has_fixed_capacity(like.device) else like.new_empty
    return new(batch, like.shape[1], capacity, like.shape[3])


def _with_room(like: Slots, batch: int, held: Mapping[int, int], width: int, multiple: int = 1) -> KeyValues:
    buffers = {slot: _allocate(tensor, batch, held[slot], multiple) for slot, tensor in like.items()}
    views = {slot: buffer[:, :, : held[slot]] for slot, buffer in buffers.items()}
    return KeyValues(views)._held_under(_Lease(), buffers, width)


class Extension:
    """One model call's additions to `past`. `finish` gives the result.

    `undo` is how many of the new positions a sliding window must still be able to take back.
    """

    def __init__(self, past: KeyValues | None, width: int, new_width: int, undo: int) -> None:
        self.past, self.undo = past or KeyValues({}), undo
        self.result = KeyValues({})
        self.buffered = may_write_in_place()
        self.room: Slots = {}
        if not self.buffered:
            self.old = self.past.export()
            return
        with self.past.locked():
            lease = self.past._take_over(width)
            # Holding the new positions from now on keeps other threads out of them.
            self.result._held_under(lease or _Lease(), {}, new_width)
            self.room = self.past.buffers if lease else {}
            self.old = self.past.read()
            if self.past.lease and not lease:
                self.reader = KeyValues({})._held_under(self.past.lease, {}, self.past.shared)
        self.result.lineage, self.result.sharing = self.past.lineage, self.past.sharing

    def add(
        self, slot: int, new: Shaped[Tensor, "batch heads n dim"], window: int | None
    ) -> Shaped[Tensor, "batch heads visible dim"]:
        """Append one layer's keys or values, and return the positions that its attention reads."""
        old, buffer = self.old.get(slot), self.room.get(slot)
        held = new.shape[2] + (0 if old is None else old.shape[2])
        # A quarter of a window more than attention needs lets short rewinds crop, not recompute.
        needed = held if window is None else min(held, window + max(self.undo, window // 4))
        if buffer is not None and window is None and held > buffer.shape[2] and self.result.lease:
            full, buffer = buffer, _allocate(new, len(new), held)
            self.result.lease.move(slot, full, buffer, held - new.shape[2])
        if buffer is not None and held <= buffer.shape[2] <= 2 * needed:
            buffer[:, :, held - new.shape[2] : held] = new
            whole = self.result.views[slot] = buffer[:, :, :held]
            self.result.buffers[slot] = buffer
        else:
            whole = new if old is None else torch.cat([old, new], dim=2)
            self._store(slot, whole[:, :, held - needed :] if window is not None else whole)
            whole = self.result.views[slot] if window is None else whole  # so that the model's own copy can be freed
        return whole if window is None else whole[:, :, -(window - 1 + new.shape[2]) :]

    def finish(self) -> KeyValues:
        """Let go of everything, so that a hook that keeps the call's arguments does not keep the buffers claimed."""
        result = self.result
        self.__dict__.clear()
        return result

    def _store(self, slot: int, kept: Shaped[Tensor, "batch heads held dim"]) -> None:
        if self.buffered:
            self.result.buffers[slot] = buffer = _allocate(kept, len(kept), kept.shape[2])
            kept = buffer[:, :, : kept.shape[2]].copy_(kept)
        self.result.views[slot] = kept.contiguous() if not self.buffered else kept


def _unflatten(children: Iterable[PyTree], context: None) -> KeyValues:
    node = object.__new__(KeyValues)
    node.__dict__.update(vars(KeyValues({})), views=next(iter(children)))
    return node


def _children(node: KeyValues) -> list[PyTree]:
    return [node.views if node.lease is None else node.export()]


register_pytree_node(
    KeyValues,
    lambda node: (_children(node), None),
    _unflatten,
    flatten_with_keys_fn=lambda node: ([(AttributeKey("views"), *_children(node))], None),  # pyright: ignore
)
