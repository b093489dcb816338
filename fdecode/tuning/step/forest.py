"""Plan a call's way from checkpoint to checkpoint, as the `Forest` of `native/checkpoints.h`."""

from itertools import accumulate, chain

import numpy as np

from fdecode.core.cache.checkpoints import Checkpoint
from fdecode.core.forward.packed.batch import Batch
from fdecode.core.forward.packed.pieces import Stop, runs_of
from fdecode.core.model.packing import Recurrence
from fdecode.tuning.native.attention import as_bytes
from fdecode.tuning.step.blocks import Blocks

_Place = tuple[int, bool]  # a checkpoint's address, and whether it is whole
_NOWHERE = 0, False


class Forest:
    """It keeps alive all that its `numbers` point to. Once the call has run, `made` has the new checkpoints."""

    def __init__(self, batch: Batch, recurrence: Recurrence, blocks: Blocks) -> None:
        self.batch, self.blocks, self.made, self.held = batch, blocks, dict[int, Checkpoint](), list[object]()
        trees, made_in = list[list[tuple[int, ...]]](), dict[int, int]()  # the latter has each slot's tree
        self.places: dict[int, _Place] = {0: _NOWHERE}  # by slot
        for run in runs_of(batch, recurrence):
            if (tree := made_in.get(run.parent, len(trees))) == len(trees):
                trees.append([])
            source, first, done = self._source(run.parent), run.tokens[0], 0
            for end in sorted({*run.stops, len(run.tokens)}):
                slot, target = run.slots[end - 1], _NOWHERE
                if end in run.stops:
                    target = self._target(slot, run.start + end, run.stops[end])
                    made_in[slot], self.places[slot] = tree, target
                trees[tree].append((*source, *target, first + done, first + end))
                source, done = target, end
        blocks.most_spare = len(self.made)
        bounds = accumulate(map(len, trees), initial=0)
        self.numbers = as_bytes([len(trees), *bounds, *chain.from_iterable(chain.from_iterable(trees))])

    def _source(self, slot: int) -> _Place:
        if slot not in self.places:
            self.held.append(block := self.blocks.of(self.batch.checkpoints[slot]))
            self.places[slot] = block.address, True
        return self.places[slot]

    def _target(self, slot: int, length: int, stop: Stop) -> _Place:
        if not self.batch.keeps_cache:
            self.held.append(memory := np.empty(self.blocks.largest, np.uint8))
            return memory.ctypes.data, False
        self.held.append(block := self.blocks.new())
        self.made[slot] = Checkpoint((block, 0), length, stop.trail, stop.lasts, is_copied_out=True)
        return block.address, True
