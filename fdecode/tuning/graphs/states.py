"""Recurrent layers in a CUDA graph. Each token is a row, whose state is copied into fixed buffers and out again."""

from __future__ import annotations

import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.cache.checkpoints import Checkpoint, Stack, States
from fdecode.core.forward.packed.batch import Batch
from fdecode.core.forward.packed.recurrence import Mixed, Mixer, PackedRecurrence


def is_decode_step(batch: Batch) -> bool:
    return all(len(each.slots) > each.queries == 1 for each in batch.segments)


class FixedStates:
    def __init__(self, buffers: States) -> None:
        self.buffers, self.rows = buffers, min(map(len, buffers.values()), default=0)

    def resized(self, rows: int) -> FixedStates:
        """New buffers."""
        return FixedStates({name: each.new_zeros(rows, *each.shape[1:]) for name, each in self.buffers.items()})

    def mix(self, inputs: Shaped[Tensor, "1 tokens ..."], mixer: Mixer) -> Mixed:
        rows = inputs.shape[1]
        before = Stack(Checkpoint((self.buffers, row), 0) for row in range(rows))
        outputs, (after,) = mixer(inputs.transpose(0, 1), before, [0], 0)
        for name, state in after.items():
            self.buffers[name][:rows].copy_(state)
        return [each.transpose(0, 1) for each in outputs]

    def load(self, step: PackedRecurrence) -> None:
        (call,) = step.calls
        assert call.before is not None
        for name, buffer in self.buffers.items():
            torch.cat(call.before.parts(name), out=buffer[: len(call.tokens.values)])

    def unload(self, step: PackedRecurrence) -> None:
        (call,) = step.calls
        rows = len(call.tokens.values)
        call.after[0].states.update({name: buffer[:rows].clone() for name, buffer in self.buffers.items()})
