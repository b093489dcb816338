"""Images and audio, which follow their rows although a row may have any number of them."""

from __future__ import annotations

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import state_dataclass


@state_dataclass
class Media:
    """The entries of all rows, one after another, and how many each row has (None if that cannot be told)."""

    values: Shaped[Tensor, "entries ..."]
    counts: Int[Tensor, "batch"] | None

    def select(self, rows: Int[Tensor, "rows"], name: str) -> Media:
        if self.counts is None:
            raise DecodeError(f"Cannot tell which entries of `{name}` belong to which row. Give each row a state.")
        pieces = self.values.split(self.counts.tolist())
        return Media(torch.cat([pieces[row] for row in rows.tolist()]), self.counts[rows])


def assign_to_rows(values: Shaped[Tensor, "entries ..."], placeholders: Bool[Tensor, "batch length"]) -> Media:
    """Find each row's share from its placeholders: one entry for each run of them, or entries in proportion."""
    entries, tokens = len(values), placeholders.sum(1)
    runs = placeholders[:, 0] + (placeholders[:, 1:] & ~placeholders[:, :-1]).sum(1)
    if len(tokens) == 1:
        return Media(values, torch.full_like(tokens, entries))
    if runs.sum() == entries:
        return Media(values, runs)
    if tokens.any() and not (tokens * entries % tokens.sum()).any():
        return Media(values, tokens * entries // tokens.sum())
    return Media(values, torch.ones_like(tokens) if entries == len(tokens) else None)
