"""A row's images, videos and audio. Each row holds its own, so they follow it without being copied."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import repeat

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from fdecode.core.base.pytrees import Tensors, state_dataclass, static
from fdecode.core.base.shapes import stack_padded
from fdecode.core.base.torch_internals import PyTree
from fdecode.core.model.model import Model
from fdecode.core.model.signature import Signature

BY_TOKEN = re.compile(r"(cross|image)_attention_mask|\w+_position_mask")  # masks with an entry for each token


@state_dataclass
class Together:
    """A row's place among rows whose media cannot be told apart. The model is always given all of those rows."""

    prompts: PyTree  # their `Prompt`
    place: int = static()
    name: str = static()  # the same for all of them


@state_dataclass
class Later:
    """Media that came after the first prompt, for the row's tokens from `start` up to `end`, which run together."""

    inputs: Tensors
    types: dict[str, Int[Tensor, "_tokens"]]  # of those tokens
    start: int = static()
    end: int = static()
    is_located: bool = static(False)  # whether the prompt's `positions` allow for it, which takes a model to find


@state_dataclass
class Media:
    """`inputs` are as the model takes them for this row alone, or for all the rows that it is `together` with."""

    inputs: Tensors = field(default_factory=dict)
    masks: dict[str, Shaped[Tensor, "_tokens ..."]] = field(default_factory=dict)  # later tokens have the last entry
    together: Together | None = None
    later: tuple[Later, ...] = ()

    def tensors(self) -> Tensors:
        later = {f"{at}/{name}": each for at, own in enumerate(self.later) for name, each in own.inputs.items()}
        return self.inputs | self.masks | later

    def shapes(self) -> Hashable:
        """Rows that agree in this can be given to the model in one call."""
        return tuple(sorted((name, each.shape[1:], each.dtype) for name, each in (self.inputs | self.masks).items()))


@dataclass(frozen=True)
class MediaKinds:
    """What a model takes beside text. A state carries this, since `insert` and `next_turn` are given no model."""

    names: frozenset[str]  # of its inputs for media, and of the token types that mark them
    placeholder_ids: tuple[int, ...]
    modalities: tuple[tuple[str, int], ...]  # the placeholder of each
    fill_placeholders: bool  # and are causal, so that they can come at any place in a row


def media_kinds(model: Model) -> MediaKinds:
    signature = model.signature
    types = {name for name in signature.inputs if name.endswith("token_type_ids") and signature.media}
    is_plain = not (
        signature.new_token_type or model.is_encoder_decoder or any(map(BY_TOKEN.fullmatch, signature.media))
    )
    modalities = tuple(model.parts.placeholders.items())
    return MediaKinds(
        signature.media | types, signature.placeholder_ids, modalities, is_plain and bool(signature.placeholder_ids)
    )


def has_later(media: Sequence[Media]) -> bool:
    return any(each.later for each in media)


def same_media(media: Sequence[Media]) -> list[int]:
    """For each row, the first that has the same media. A row that has none is its own first."""
    firsts: dict[Media, int] = {}  # the forks of a row have one object
    alike: dict[Hashable, list[Media]] = {}
    for row, each in enumerate(media):
        if each not in firsts and (each.inputs or each.later):
            tensors = each.tensors()
            key = (
                *((name, own.shape, own.dtype, own.sum().item()) for name, own in sorted(tensors.items())),
                each.together,
            )
            candidates = alike.setdefault(key, [])
            found = (other for other in candidates if all(map(_equals, tensors.items(), repeat(other))))
            firsts[each] = firsts.get(next(found, each), row)
            candidates.append(each)
    return [firsts.get(each, row) for row, each in enumerate(media)]


def _equals(named: tuple[str, Shaped[Tensor, "..."]], other: Media) -> bool:
    return torch.equal(named[1], other.tensors()[named[0]])


def fit_one_call(media: Sequence[Media], signature: Signature) -> bool:
    """Whether `joined_inputs` is right for these rows."""
    in_order = bool(signature.placeholder_ids)  # the media then fill the placeholders, and a row may lack some
    held = [each for each in media if each.inputs or each.masks or not in_order]
    if first := next((each.together for each in held if each.together), None):
        places = [each.together and (each.together.name, each.together.place) for each in held]
        return places == [(first.name, place) for place in range(len(first.prompts.length))]
    if not in_order or any(each.masks for each in held):
        return len({each.shapes() for each in media}) <= 1
    shapes = {(name, tensor.shape[1:], tensor.dtype) for each in held for name, tensor in each.inputs.items()}
    return len(shapes) == len({name for name, *_ in shapes})


def joined_inputs(media: Sequence[Media]) -> Tensors:
    """The media of rows that fit one call, as a processor would have given them."""
    if whole := next((each.inputs for each in media if each.together), None):
        return whole
    names = dict.fromkeys(name for each in media for name in each.inputs)
    return {name: torch.cat([each.inputs[name] for each in media if name in each.inputs]) for name in names}


def masks_at(media: Sequence[Media], index: Int[Tensor, "batch n"]) -> dict[str, Shaped[Tensor, "batch n ..."]]:
    """The masks' entries for each row's tokens at `index`. Padding on the left, and a row with no mask, have zeros."""
    masks = {}
    for name, some in {name: mask for each in media for name, mask in each.masks.items()}.items():
        rows = [each.masks.get(name, torch.zeros_like(some[:1])) for each in media]
        taken = stack_padded([row[own.clamp(0, len(row) - 1)][None] for row, own in zip(rows, index, strict=True)])
        masks[name] = taken * (index >= 0).view(*index.shape, *[1] * (taken.ndim - 2))
    return masks
