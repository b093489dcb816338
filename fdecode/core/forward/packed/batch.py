"""The tokens of one packed call, as the planner hands them to a runner, and a layer to its attention."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from jaxtyping import Float, Shaped
from torch import Tensor

from fdecode.core.cache.checkpoints import Checkpoint
from fdecode.core.cache.keyvalues import Store
from fdecode.core.cache.slots import Numbers

Tokens: TypeAlias = Float[Tensor, "1 _tokens _heads _dim"]
"""Queries, or what attention gives for them. The log of a softmax's denominator has the same axes, the last of 1."""


class Segment(NamedTuple):
    """A row's part in a batch: the last `queries` of its `slots` are tokens of the batch, from `offset` on."""

    slots: Numbers
    queries: int
    offset: int


class Batch(NamedTuple):
    """Its first three lists have an entry for each token. Here `a b` are cached, and two rows share `c`:

    ids        c  d  e
    positions  2  3  3
    slots      7  8  9
    segments   [1 2 7 8] with 2 queries from 0, and [1 2 7 9] with 1 from 2
    kept          1  2
    """

    ids: list[int]
    positions: list[int]
    slots: list[int]  # where each token is to be stored, or 0 if it is stored already
    segments: list[Segment]
    kept: list[int]  # the tokens whose logits count, in order
    store: Store
    inputs: Mapping[str, Shaped[Tensor, "_tokens ..."]] = MappingProxyType({})  # beside or in place of the above
    records: bool = False  # whether hidden states are wanted
    # For recurrent layers:
    checkpoints: Mapping[int, Checkpoint] = MappingProxyType({})  # that its rows go on from, by slot
    parents: Mapping[int, int] = MappingProxyType({})  # by slot, how many rows go on from it, here or in a later batch
    keeps_cache: bool = True
    routes: bool = False  # whether the experts that its tokens use are wanted
    layers: tuple[int, ...] = ()  # if it records only some hidden states, which


def trial_batch(store: Store, lengths: Sequence[int], ids: list[int], first_position: int) -> Batch:
    """Whole rows of these lengths, in a store that nothing else uses."""
    with store.lease() as lease:
        slots, offsets = lease.claim(sum(lengths), lambda: 0), accumulate(lengths, initial=0)
    segments = [Segment(slots[at : at + length], length, at) for at, length in zip(offsets, lengths, strict=False)]
    positions = [first_position + position for length in lengths for position in range(length)]
    return Batch(ids, positions, slots.tolist(), segments, [*range(len(slots))], store)


class Scoring(NamedTuple):
    """How one layer turns the products of queries and keys into weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Float[Tensor, "_heads"] | None = None  # a further score for each head, with no value
    dropout: float = 0.0
    fused: bool = True  # whether a fused kernel may be used, which has no second derivative
