"""Check the media that `insert` and `next_turn` are given, and find each row's."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.base.convert import as_integers, as_tensor
from fdecode.core.base.errors import DecodeError, check_names
from fdecode.core.base.pytrees import Tensors
from fdecode.core.base.tracing import require_values
from fdecode.core.base.transfers import CPU, fetch
from fdecode.core.ops.shares import shares_of_rows
from fdecode.core.state.state import State


class Given(NamedTuple):
    """What a processor has made of one row's text."""

    is_placeholder: Bool[Tensor, "tokens"]
    inputs: Tensors
    types: dict[str, Int[Tensor, "_"]]

    def after(self, count: int) -> "Given":
        return Given(self.is_placeholder[count:], self.inputs, {name: own[count:] for name, own in self.types.items()})


def given_by_row(
    state: State,
    tokens: Int[Tensor, "batch n"],
    mask: Bool[Tensor, "batch n"],
    media: Mapping[str, object],
    device: torch.device,
) -> list[Given]:
    """Each of the `media` is for the batch, as a processor gives it, or a list with each row's tensor or None."""
    require_values(tokens, "Media in a later turn", "Add them before the transform.")
    kinds, tokens, mask = state.limits.media, fetch(tokens), fetch(mask)
    check_names(media, kinds.names, "an option, or an input for media that this model takes")
    marked = torch.isin(tokens, tokens.new_tensor(kinds.placeholder_ids)) & mask
    rows, batched = [Given(own[real], {}, {}) for own, real in zip(marked, mask, strict=True)], {}
    for name, value in media.items():
        is_by_row = isinstance(value, list | tuple) and all(isinstance(each, Tensor | None) for each in value)
        if is_by_row and len(value) != len(rows):  # pyright: ignore[reportArgumentType]
            raise DecodeError(f"`{name}` must have an entry for each of the {len(rows)} rows.")
        if name.endswith("token_type_ids"):
            _add_types(rows, name, value, mask)
        elif is_by_row:
            for row, own in zip(rows, value, strict=True):  # pyright: ignore[reportArgumentType]
                row.inputs.update({} if own is None else {name: own.to(device, copy=True)})
        elif value is not None:
            batched[name] = torch.atleast_1d(as_tensor(value, name, device))
    if batched:
        shares = shares_of_rows(kinds, tokens.to(device), batched, marked.to(device), by_row=False)
        if shares is None:
            raise DecodeError(
                "The placeholders do not show whose media are whose. Give each input as a list with a tensor, or None, "
                "for each row."
            )
        for row, own in zip(rows, shares, strict=True):
            row.inputs.update(own)
    return rows


def _add_types(rows: list[Given], name: str, value: object, mask: Bool[Tensor, "batch n"]) -> None:
    if isinstance(value, Tensor) and value.shape == mask.shape:
        value = [own[real] for own, real in zip(value.cpu(), mask, strict=True)]
    if not isinstance(value, list | tuple) or len(value) != len(rows):
        raise DecodeError(f"`{name}` must be laid out as `tokens` are.")
    for row, own, real in zip(rows, value, mask, strict=True):
        if own is not None:
            types = as_integers(own, name, CPU).flatten()
            row.types[name] = types = types[real] if len(types) == len(real) else types
            if len(types) != len(row.is_placeholder):
                raise DecodeError(f"`{name}` must have an entry for each of the `tokens`.")
