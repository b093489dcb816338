"""The part of a state that stays the same from step to step."""

from __future__ import annotations

from dataclasses import field

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fdecode.core.base.pytrees import evolve, state_dataclass, static, take_rows
from fdecode.core.base.shapes import last_columns, only_swaps_copies, take_columns
from fdecode.core.base.torch_internals import PyTree
from fdecode.core.base.tracing import is_traced
from fdecode.core.base.transfers import fetch
from fdecode.core.model.model import ModelInputs
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.state.media import Media, has_later


@state_dataclass
class EncoderState:
    """The encoder's outputs, and its inputs, which are kept so that other weights can encode them again."""

    inputs: ModelInputs
    outputs: PyTree
    version: WeightsVersion | None = static()  # None if the user gave the outputs
    must_rerun: bool = static(False)  # before the next prefill, in case the weights have changed unnoticed


@state_dataclass
class Prompt:
    """`ids` and `types` are right-aligned with no holes, so that new tokens follow them directly.

    `embeds_index` and `positions` count from a row's first token, so that later turns do not move them.
    """

    ids: Int[Tensor, "batch width"]
    length: Int[Tensor, "batch"]
    origin: Int[Tensor, "batch"]  # equal among the copies of one row
    types: dict[str, Int[Tensor, "batch width+1"]] = field(default_factory=dict)  # the last is that of new tokens
    embeds: Float[Tensor, "batch embedded hidden"] | None = None
    embeds_index: Int[Tensor, "batch embedded"] | None = None  # the token that each of `embeds` stands for, or -1
    embeds_length: Int[Tensor, "batch"] | None = None  # how many of a row's first tokens are embeddings with no ids
    positions: Int[Tensor, "batch located axes"] | None = None  # `position_ids`; later ones count on by one
    block_length: Int[Tensor, "batch"] | None = None  # first tokens that must run together, such as an image's
    media: tuple[Media, ...] = ()  # for each row, if any has some
    inputs: ModelInputs = field(default_factory=dict)  # batch-first, for every call
    encoder: EncoderState | None = None
    options: tuple[tuple[str, object], ...] = static(())  # the inputs that are not tensors
    stripped: bool = static(False)  # `tokens_only` has dropped inputs that a model would need

    @property
    def mask(self) -> Bool[Tensor, "batch width"]:
        return last_columns(self.length, self.ids.shape[1])

    def columns_of(self, index: Int[Tensor, "batch n"]) -> Int[Tensor, "batch n"]:
        """The column of the state's `ids` that holds each row's token at `index`."""
        return index + (self.ids.shape[1] - self.length)[:, None]

    def positions_of(self, index: Int[Tensor, "batch n"]) -> Int[Tensor, "batch n axes"]:
        assert self.positions is not None
        beyond = (index - (self.positions.shape[1] - 1)).clamp(min=0)
        return take_columns(self.positions, index) + beyond[..., None]

    def media_ends(self) -> Int[Tensor, "batch"] | None:
        """How many of each row's first tokens a packed call cannot take: its block, and all up to its last media."""
        if self.block_length is None or not has_later(self.media):
            return self.block_length
        ends = [each.later[-1].end if each.later else 0 for each in self.media]
        return self.block_length.maximum(self.block_length.new_tensor(ends))

    def select(self, rows: Int[Tensor, "rows"]) -> Prompt:
        if only_swaps_copies(self.origin, rows):
            return self
        taken = take_rows(evolve(self, media=()), rows)
        media = tuple(self.media[row] for row in fetch(rows).tolist()) if self.media else ()
        unused = 0 if is_traced() or not len(rows) else taken.ids.shape[1] - int(fetch(self.length)[fetch(rows)].max())
        return evolve(
            taken,
            ids=taken.ids[:, unused:],
            types={name: types[:, unused:] for name, types in taken.types.items()},
            media=media if any(each.inputs or each.masks or each.later for each in media) else (),
        )


def leading_index(embeds: Float[Tensor, "batch n hidden"], length: Int[Tensor, "batch"]) -> Int[Tensor, "batch n"]:
    """The `embeds_index` of embeddings that stand for each row's first `length` tokens."""
    index = torch.arange(embeds.shape[1], device=length.device)
    return index.where(index < length[:, None], -1)
