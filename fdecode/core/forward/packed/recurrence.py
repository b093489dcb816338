"""Recurrent layers in a packed call: run a layer's own code on the pieces of the rows, and keep its states."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.cache.cache import UNLIMITED
from fdecode.core.cache.checkpoints import Checkpoint, Stack, States
from fdecode.core.cache.slots import Index
from fdecode.core.forward.packed.batch import Batch
from fdecode.core.forward.packed.pieces import Piece, pieces_of
from fdecode.core.model.packing import Recurrence

Mixed: TypeAlias = list[Shaped[Tensor, "_rows _n ..."]]


@runtime_checkable
class Mixer(Protocol):
    """A recurrent layer. It takes its last `recorded` tokens one by one."""

    def __call__(
        self, rows: Shaped[Tensor, "rows n ..."], before: Stack | None, backs: Sequence[int], recorded: int
    ) -> tuple[Mixed, list[States]]:
        """Its outputs, and its states so many tokens before the end."""
        ...


class _Block(NamedTuple):
    """The states of some of a call's rows, which each layer adds its own to."""

    rows: Index
    states: States
    is_kept: bool


class LayerCall(NamedTuple):
    tokens: Index  # in the batch, row after row
    length: int
    before: Stack | None
    after: dict[int, _Block]  # by how many tokens follow
    recorded: int


class PackedRecurrence:
    """It is made for one batch, and serves all its layers. Once they have run, `made` has the new checkpoints."""

    def __init__(self, batch: Batch, recurrence: Recurrence, most_rows: int = UNLIMITED) -> None:
        # A layer writes the states that it records in place, which autograd cannot follow.
        self.recurrence = recurrence._replace(records=False) if torch.is_grad_enabled() else recurrence
        self.known, self.made, self.keeps = dict(batch.checkpoints), dict[int, Checkpoint](), batch.keeps_cache
        self.calls, order, done = list[LayerCall](), dict[int, int](), 0
        batch.store.checkpoints.await_writes(self.known.values())
        for pieces in pieces_of(batch, self.recurrence):
            self.calls += [self._call_for(pieces[at : at + most_rows]) for at in range(0, len(pieces), most_rows)]
            for piece in pieces:
                order.update({token: done + at for at, token in enumerate(piece.tokens) if piece.slots[at]})
                done += len(piece.tokens)
        self.order = Index([order[token] for token in range(len(batch.ids))])

    def _call_for(self, pieces: Sequence[Piece]) -> LayerCall:
        length, after, (scans, resumes, records, _) = len(pieces[0].tokens), {}, self.recurrence
        before = Stack(self.known[piece.parent] for piece in pieces) if pieces[0].parent else None
        for back in sorted({0}.union(*(piece.stops for piece in pieces))):
            rows, states = [row for row, piece in enumerate(pieces) if not back or back in piece.stops], States()
            after[back] = _Block(Index(rows), states, self.keeps and any(back in piece.stops for piece in pieces))
            for place, piece in enumerate(pieces[row] for row in rows):
                checkpoint = Checkpoint((states, place), piece.start + length - back)
                self.known.setdefault(slot := piece.slots[-1 - back], checkpoint)
                if self.keeps and back in piece.stops:
                    checkpoint.lasts, checkpoint.trail = piece.stops[back]
                    self.made[slot] = checkpoint
        recorded = max(after) if scans and records else 0
        if before and scans and records and (not resumes or recorded == length - 1):
            recorded = length
        return LayerCall(Index([token for piece in pieces for token in piece.tokens]), length, before, after, recorded)

    def mix(self, inputs: Shaped[Tensor, "1 tokens ..."], mixer: Mixer) -> Mixed:
        results = []
        for call in self.calls:
            rows = call.tokens.select(inputs[0]).unflatten(0, (-1, call.length))
            outputs, found = mixer(rows, call.before, list(call.after), call.recorded)
            results.append([each.flatten(0, 1) for each in outputs])
            for block, states in zip(call.after.values(), found, strict=True):
                block.states.update({name: block.rows.select(each) for name, each in states.items()})
        for block in (block for call in self.calls for block in call.after.values() if not block.is_kept):
            block.states.clear()
        joined = (parts[0] if len(parts) == 1 else torch.cat(parts) for parts in zip(*results, strict=True))
        return [self.order.select(each)[None] for each in joined]
