"""Attention in a packed call: store a layer's new keys and values, then read each row's through its slots."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, cast, runtime_checkable

from fdecode.core.base.cuda import cuda_of
from fdecode.core.cache.slots import Buffer, Rows, Writes
from fdecode.core.forward.packed.batch import Batch, Scoring, Segment, Tokens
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


class PackedCache:
    """What a model's `fn` is given as its cache. Each layer gets the first of the `kinds` that can serve it."""

    def __init__(self, batch: Batch, kinds: Sequence[AttentionKind] = (TorchAttention,)) -> None:
        self.store, self.writes = batch.store, Writes(batch.slots)
        self.attentions = [kind(batch.segments) for kind in kinds]
        self.served: dict[int, Attention] = {}  # by layer
        self.refusals: dict[str, str] = {}  # by the name of the attention

    def attend(self, layer: int, queries: Tokens, keys: Rows, values: Rows, scoring: Scoring) -> Tokens:
        stored = (
            self.store.write(2 * layer, self.writes, keys[0]),
            self.store.write(2 * layer + 1, self.writes, values[0]),
        )
        arguments = queries, *stored, scoring
        for attention in self.attentions:
            if (refusal := attention.refusal(*arguments)) is None:
                self.served[layer] = attention
                break
            self.refusals[attention.name] = refusal
        return self.served[layer].attend(*arguments)
