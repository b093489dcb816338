"""A KV cache as plain batch-first tensors, which transforms need. Every change copies."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.core.base.pytrees import evolve, state_dataclass, static, take_rows
from fdecode.core.cache.cache import crop_rows
from fdecode.core.cache.checkpoints import States
from fdecode.core.cache.slots import Rows
from fdecode.core.model.packing import Recurrence

NO_LAYER = -1  # if no layer attends, an empty tensor under this index says how many rows and positions there are


@state_dataclass
class Plain:
    tensors: dict[int, Rows]  # by the index of their buffer
    states: States  # of the recurrent layers after the last position. Without them, whole rows run again
    recurrence: Recurrence | None = static()

    @staticmethod
    def of(tensors: dict[int, Rows], states: States, recurrence: Recurrence | None, shape: Sequence[int]) -> Plain:
        some = next(iter(states.values()), torch.empty(0))
        return Plain(tensors or {NO_LAYER: some.new_zeros(shape[0], 1, shape[1], 0)}, states, recurrence)

    def layers(self) -> dict[int, Rows]:
        return {index: each for index, each in self.tensors.items() if index != NO_LAYER}

    def shape(self) -> tuple[int, int]:
        rows, _, width, _ = next(iter(self.tensors.values())).shape
        return rows, width

    def select(self, rows: Int[Tensor, "rows"]) -> Plain:
        return take_rows(self, rows)

    def crop(self, back: list[int], new_width: int) -> Plain:
        tensors = {index: crop_rows(each, back, new_width, 2) for index, each in self.tensors.items()}
        return evolve(self, tensors=tensors, states={} if any(back) else self.states)

    def blank(self, rows: int, width: int) -> Plain:
        tensors = {at: each.new_zeros(rows, each.shape[1], width, each.shape[3]) for at, each in self.tensors.items()}
        states = {name: each.new_zeros(rows, *each.shape[1:]) for name, each in self.states.items()}
        return evolve(self, tensors=tensors, states=states)

    def join(self, others: Sequence[Plain]) -> Plain:
        parts = [self, *others]
        tensors = {index: torch.cat([part.tensors[index] for part in parts]) for index in self.tensors}
        names = self.states if all(part.states for part in parts) else {}
        states = {name: torch.cat([part.states[name] for part in parts]) for name in names}
        return evolve(self, tensors=tensors, states=states)
