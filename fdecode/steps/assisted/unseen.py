"""The target's hidden states that a drafter has yet to be given."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from fdecode import extend
from fdecode.core import public as fd


class _Piece(NamedTuple):
    """What one call has recorded, of which only the tokens from `start` up to `end` count."""

    hidden_states: tuple[Float[Tensor, "_batch _n _"], ...]
    positions: Int[Tensor, "_batch _n"]
    start: Int[Tensor, "_batch"]
    end: Int[Tensor, "_batch"]

    def counted(self) -> Int[Tensor, "batch n"]:
        start, end = extend.to_device(torch.stack([self.start, self.end])[..., None], self.positions.device)
        return self.positions.where((self.positions >= start) & (self.positions < end), -1)


@dataclass(frozen=True, eq=False)
class Unseen:
    """Those of each row's tokens from `start` up to `end`, which are on the host."""

    start: Int[Tensor, "batch"]
    end: Int[Tensor, "batch"]
    pieces: tuple[_Piece, ...] = ()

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
        end, width = end.maximum(self.end), positions.shape[1]
        layers = tuple(each.detach()[:, -width:] for each in checked.hidden_states)  # an adapter may put tokens first
        if rows is not None:
            positions, layers = _taken(positions, rows), tuple(_taken(each, rows) for each in layers)
        unseen = Unseen(self.start, end, (*self.pieces, _Piece(layers, positions, self.end, end)))
        # A plain step, as in a pause, is only noted. A longer call may have run whole rows again.
        return unseen if width == 1 else Unseen(self.start, end, (_Piece(*unseen.joined(), self.start, end),))

    def joined(self) -> tuple[tuple[Float[Tensor, "batch n _"], ...], Int[Tensor, "batch n"]]:
        """The hidden states and their positions, as in a `DraftRequest`."""
        positions, width = torch.cat([each.counted() for each in self.pieces], 1), int((self.end - self.start).max())
        positions, columns = (each[:, max(0, each.shape[1] - width) :] for each in positions.sort(1))
        taken = torch.arange(len(columns), device=columns.device)[:, None], columns
        layers = zip(*(each.hidden_states for each in self.pieces), strict=True)
        hidden = (torch.cat(layer, dim=1).to(columns.device)[taken] for layer in layers)
        return tuple(each.where(positions[..., None] >= 0, 0) for each in hidden), positions


def _taken(values: Shaped[Tensor, "_ *rest"], rows: Int[Tensor, "rows"]) -> Shaped[Tensor, "rows *rest"]:
    return values[extend.to_device(rows, values.device)]
