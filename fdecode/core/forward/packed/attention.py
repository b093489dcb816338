"""Attention in a packed call, which reads each row's keys and values through its slots."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, cast, runtime_checkable

from fdecode.core.base.cuda import cuda_of
from fdecode.core.cache.slots import Buffer
from fdecode.core.forward.packed.batch import Scoring, Segment, Tokens
from fdecode.core.forward.packed.torch_attention import TorchAttention
from fdecode.core.forward.packed.triton_attention import TritonAttention
from fdecode.core.model.model import Model


@runtime_checkable
class Attention(Protocol):
    """It is made for the segments of one batch, and serves all its layers. Where a token lies must change no bit."""

    @property
    def name(self) -> str: ...

    def refusal(self, queries: Tokens, keys: Buffer, values: Buffer, scoring: Scoring) -> str | None:
        """Why it cannot serve such a layer, or None if it can."""

    def attend(self, queries: Tokens, keys: Buffer, values: Buffer, scoring: Scoring) -> Tokens:
        """Each query attends to its row's slots, up to its own."""
        ...


AttentionKind: TypeAlias = Callable[[Sequence[Segment]], Attention]


def attentions_of(model: Model) -> list[AttentionKind]:
    """The fastest first. The last refuses nothing."""
    on_device = [] if cuda_of(model.device) is None else [TritonAttention]
    return [*cast(tuple[AttentionKind, ...], model.parts.attentions), *on_device, TorchAttention]
