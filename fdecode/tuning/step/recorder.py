"""Record a module's step. Our linear layers and attention are taken whole, and all else operator by operator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.cache.pool import EntryForm
from fdecode.core.cache.slots import Rows
from fdecode.core.forward.packed.batch import Scoring, Tokens
from fdecode.tuning.layers.blocked import BlockedLinear
from fdecode.tuning.native.kernels import Operator
from fdecode.tuning.step.addresses import Code, assemble
from fdecode.tuning.step.constants import Named, Parts, Recipe, Weight
from fdecode.tuning.step.lowerings import LOWERINGS
from fdecode.tuning.step.tracer import Seen, Tracer, Unsupported

T = TypeVar("T")


class AttentionCall(NamedTuple):
    scoring: Scoring  # without its sinks, which are weights
    heads: int
    layer: int
    is_cross: bool
    sinks: Recipe | None
    bias: Recipe | None  # `[1, heads, 1, keys]`, whose last key is the token itself


@dataclass(frozen=True, eq=False)
class Recording:
    """It holds no weights, so it serves every snapshot of one model."""

    code: Code
    matrices: list[Named | Weight]
    attention: list[AttentionCall]
    forms: dict[int, EntryForm]  # of what self-attention caches, by the index of the buffer


class Recorder:
    """Use `tracer` as a context around a call of the module on `ids` and `positions`, and then `finish`."""

    def __init__(self, parts: Parts) -> None:
        self.tracer, self.attention, self.forms = (
            Tracer(parts, LOWERINGS),
            list[AttentionCall](),
            dict[int, EntryForm](),
        )
        self.inputs = self.tracer.define(torch.tensor([[1, 2]], device="cpu"))
        self.ids: Int[Tensor, "1 1"] = self.inputs[:, :1]
        self.positions: Int[Tensor, "1 1"] = self.inputs[:, 1:]

    def unseen(self, action: Callable[..., T], *arguments: object) -> T:
        """Call `action`, whose operators are ours and not the model's."""
        self.tracer.__exit__()
        try:
            return action(*arguments)
        finally:
            self.tracer.__enter__()

    def linear(self, layer: BlockedLinear, inputs: Seen) -> Seen:
        """What a `BlockedLinear` runs in place of its `forward`."""
        return self.unseen(self._linear, layer, inputs)

    def _linear(self, layer: BlockedLinear, inputs: Seen) -> Seen:
        result, matrix = BlockedLinear.forward(layer, inputs), Named(self.tracer.paths[id(layer)])
        self.tracer.multiply(Operator.MATMUL, matrix, result, inputs, layer.in_features)
        return result

    def attend(
        self, layer: int, queries: Tokens, keys: Rows, values: Rows, scoring: Scoring, bias: Seen | None = None
    ) -> Tokens:
        """What self-attention runs, given the token's own keys and values."""
        for index, new in enumerate((keys, values), 2 * layer):
            if index in self.forms or new.shape[0] * new.shape[2] != 1:
                raise Unsupported("a layer caches more than one key for a token")
            self.forms[index] = EntryForm(new.shape[1], new.shape[3], new.dtype)
            self.unseen(self.tracer.call, Operator.WRITE, index, None, new)
        return self.unseen(self._attend, layer, queries, keys, values, scoring, bias, False)

    def attend_across(self, layer: int, queries: Tokens, keys: Rows, values: Rows, scoring: Scoring) -> Tokens:
        """What cross-attention runs. Of the encoder's keys and values it takes only the shapes."""
        return self.unseen(self._attend, layer, queries, keys, values, scoring, None, True)

    def _attend(
        self, layer: int, queries: Tokens, keys: Rows, values: Rows, scoring: Scoring, bias: Seen | None, is_cross: bool
    ) -> Tokens:
        (*tokens, heads, dim), given = queries.shape, (scoring.sinks, bias)
        if tokens != [1, 1] or heads % keys.shape[1] or keys.shape[1] != values.shape[1] or dim != keys.shape[3]:
            raise Unsupported("its queries, keys and values do not fit together")
        if scoring.dropout or any(map(self.tracer.varies, given)):
            raise Unsupported("its attention has dropout, or a bias that depends on the token")
        sinks, offsets = (None if each is None else self.tracer.recipe_of(each) for each in given)
        self.attention.append(AttentionCall(scoring._replace(sinks=None), heads, layer, is_cross, sinks, offsets))
        result = queries.new_zeros(1, 1, heads, values.shape[3])
        self.tracer.call(Operator.ATTEND, len(self.attention) - 1, result, queries)
        return result

    def finish(self, logits: Float[Tensor, "1 1 vocab"]) -> Recording:
        tracer = self.tracer
        if tracer.place(logits, logits.shape).value.size != logits.numel() or not logits.is_contiguous():
            logits = tracer.map(Operator.COPY, torch.empty(logits.shape, dtype=torch.float32), logits)
        if sorted(self.forms) != list(range(len(self.forms))):
            raise Unsupported("some of its layers do not attend")
        inputs, result = (tracer.place(each, each.shape).value for each in (self.inputs, logits))
        return Recording(assemble(tracer.lines, inputs, result), tracer.matrices, self.attention, self.forms)
