"""The part of a state that stays the same from step to step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from jaxtyping import Bool, Float, Int
from torch import Tensor

from fdecode.core.media import Media
from fdecode.core.shapes import last_columns, leaves_in_place
from fdecode.core.tracing import is_traced
from fdecode.core.tree import evolve, pytree, static, take_rows
from fdecode.core.weights import Stamp


@pytree
@dataclass(frozen=True, eq=False)
class Source:
    """What an encoder read (kept, so that other weights can encode it again), and what it made of it."""

    inputs: dict[str, Any]
    outputs: Any
    stamp: Stamp | None = static()  # None if the user gave the outputs


@pytree
@dataclass(frozen=True, eq=False)
class Prompt:
    """`ids` and `types` are right-aligned with no holes, so that new tokens follow them directly.

    `embeds` and `positions` are left-aligned, so that later turns do not move them.
    """

    ids: Int[Tensor, "batch width"]
    length: Int[Tensor, "batch"]
    origin: Int[Tensor, "batch"]  # equal among the copies of one row
    types: dict[str, Int[Tensor, "batch width"]] = field(default_factory=dict)
    new_types: dict[str, Int[Tensor, "batch"]] = field(default_factory=dict)
    embeds: Float[Tensor, "batch opening hidden"] | None = None
    embedded: Int[Tensor, "batch"] | None = None  # how many of a row's first tokens `embeds` stands for
    positions: Int[Tensor, "batch located axes"] | None = None  # past its last column they count on by one
    block: Int[Tensor, "batch"] | None = None  # how many first tokens must run together: media, a two-way prefix
    media: dict[str, Media] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)  # batch-first, for every call
    source: Source | None = None
    options: tuple[tuple[str, Any], ...] = static(())  # the inputs that are not tensors

    @property
    def mask(self) -> Bool[Tensor, "batch width"]:
        return last_columns(self.length, self.ids.shape[1])

    def select(self, rows: Int[Tensor, "rows"]) -> Prompt:
        if leaves_in_place(self.origin, rows):
            return self
        taken = take_rows(evolve(self, media={}), rows)
        unused = 0 if is_traced() or not len(rows) else taken.ids.shape[1] - int(taken.length.max())
        return evolve(
            taken,
            ids=taken.ids[:, unused:],
            types={name: types[:, unused:] for name, types in taken.types.items()},
            media={name: media.select(rows, name) for name, media in self.media.items()},
        )
