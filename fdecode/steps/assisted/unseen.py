"""The target's hidden states that a drafter has yet to be given."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode import extend
from fdecode.core import public as fd


@dataclass(frozen=True, eq=False)
class Unseen:
    """Those of each row's tokens from `start` up to `end`, as in a `DraftRequest`. The bounds are on the host."""

    start: Int[Tensor, "batch"]
    end: Int[Tensor, "batch"]
    hidden_states: tuple[Float[Tensor, "batch n _"], ...] = ()
    positions: Int[Tensor, "batch n"] | None = None

    @staticmethod
    def none(rows: int) -> Unseen:
        return Unseen(zeros := torch.zeros(rows, dtype=torch.long, device="cpu"), zeros)

    def given(self) -> Unseen:
        return Unseen(self.end, self.end)

    def up_to(
        self, end: Int[Tensor, "batch"], checked: extend.Checked, rows: Int[Tensor, "batch"] | None = None
    ) -> Unseen:
        """With those that a call has recorded, in these of its `rows`, for tokens before `end`."""
        if (positions := checked.positions) is None:
            return self
        if any(each.ndim != 3 for each in checked.hidden_states):
            raise fd.DecodeError("A drafter cannot read this model's hidden states: it has several for each token.")
        layers = [each[:, -positions.shape[1] :].detach().to(positions.device) for each in checked.hidden_states]
        if rows is not None:
            rows = extend.to_device(rows, positions.device)
            positions, layers = positions[rows], [each[rows] for each in layers]
        low, high = extend.to_device(torch.stack([self.end, end := end.maximum(self.end)])[..., None], positions.device)
        positions = positions.where((positions >= low) & (positions < high), -1)
        if self.positions is not None:
            positions = torch.cat([self.positions, positions], dim=1)
            layers = [torch.cat(pair, dim=1) for pair in zip(self.hidden_states, layers, strict=True)]
        width = min(positions.shape[1], int((end - self.start).max()))
        positions, columns = (each[:, each.shape[1] - width :] for each in positions.sort(1))
        taken = torch.arange(len(columns), device=columns.device)[:, None], columns
        return Unseen(
            self.start, end, tuple(each[taken].where(positions[..., None] >= 0, 0) for each in layers), positions
        )
