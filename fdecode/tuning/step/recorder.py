"""Record a module's step. Linear layers, experts and attention are taken whole, and all else operator by operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.cache.checkpoints import StateName, States
from fdecode.core.cache.pool import EntryForm
from fdecode.core.cache.slots import Rows
from fdecode.core.forward.packed.batch import Scoring, Tokens
from fdecode.core.state.record import of_layers
from fdecode.tuning.layers.blocked import BlockedLinear
from fdecode.tuning.layers.experts import BlockedStack
from fdecode.tuning.native.kernels import Operator
from fdecode.tuning.step.addresses import Code, Note, assemble
from fdecode.tuning.step.constants import Named, Parts, Recipe, Weight
from fdecode.tuning.step.latent import expansion_of
from fdecode.tuning.step.lowerings import LOWERINGS
from fdecode.tuning.step.recurrent import RecurrentRecorder, StateUse
from fdecode.tuning.step.tracer import Line, Seen, Tracer, Unsupported, Value

T = TypeVar("T")


class AttentionCall(NamedTuple):
    scoring: Scoring  # without its sinks, which are weights
    heads: int
    buffer: int  # that of its keys, among those of the recording or of the encoder
    is_cross: bool
    is_latent: bool
    sinks: Recipe | None
    bias: Recipe | None  # `[1, heads, 1, keys]`, whose last key is the token itself


class Variant(NamedTuple):
    """A recording with its addresses. All the variants of one have the same constants."""

    code: Code
    choices: list[Note]  # of each layer's experts
    head_input: Note | None
    hidden_states: list[Note]


@dataclass(frozen=True, eq=False)
class Recording:
    """It holds no weights, so it serves every snapshot of one model."""

    lines: list[Line]
    inputs: Value
    logits: Value
    matrices: list[Named | Weight]
    attention: list[AttentionCall]
    forms: dict[int, EntryForm]  # of what self-attention caches, by the index of the buffer
    states: dict[StateName, StateUse]
    choices: list[Value]
    head_inputs: list[Value]
    hidden_states: list[Value]  # empty unless each is a plain vector
    variants: dict[tuple[int, ...], Variant] = field(default_factory=dict)

    def keeping(self, layers: tuple[int, ...]) -> Variant:
        """The variant that does not overwrite the hidden states of these layers."""
        if layers not in self.variants:
            hidden, count = of_layers(self.hidden_states, layers) if layers else (), len(self.choices)
            code = assemble(self.lines, self.inputs, self.logits, [*self.choices, *hidden, *self.head_inputs])
            head_input = code.notes[-1] if len(self.head_inputs) == 1 else None
            variant = Variant(code, code.notes[:count], head_input, code.notes[count:][: len(hidden)])
            self.variants.setdefault(layers, variant)  # another thread may be running its own
        return self.variants[layers]


class Recorder:
    """Use `tracer` as a context around a call of the module on `ids` and `positions`, and then `finish`."""

    def __init__(self, parts: Parts, states: States | None = None) -> None:
        self.tracer, self.attention = Tracer(parts, LOWERINGS), list[AttentionCall]()
        self.forms, self.latents = dict[int, EntryForm](), dict[int, tuple[Rows, Rows]]()  # the latter by layer
        self.recurrent = RecurrentRecorder(self.tracer, states or {})
        self.tracer.detour = self.recurrent.detour
        self.choices, self.head_inputs = list[Value](), list[Value]()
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

    def note(self, among: list[Value], tensor: Seen) -> None:
        """Keep a copy of the tensor, to be read after a run."""
        among.append(self.unseen(lambda: self.tracer.place(self.tracer.copy_of(tensor), tensor.shape).value))

    def linear(self, layer: BlockedLinear, inputs: Seen) -> Seen:
        """What a `BlockedLinear` runs in place of its `forward`."""
        return self.unseen(self._linear, layer, inputs)

    def _linear(self, layer: BlockedLinear, inputs: Seen) -> Seen:
        result, matrix = BlockedLinear.forward(layer, inputs), Named(self.tracer.paths[id(layer)])
        self.tracer.multiply(Operator.MATMUL, matrix, result, inputs, layer.in_features)
        return result

    def experts(self, stack: BlockedStack, inputs: Seen, choices: Seen) -> Seen:
        """What a `BlockedStack` runs in place of its `forward`."""
        result = self.unseen(BlockedStack.forward, stack, inputs, choices)
        matrices = Named(self.tracer.paths[id(stack)])
        self.unseen(self.tracer.route, matrices, len(stack.layers), result, inputs, choices)
        return result

    def store(self, layer: int, keys: Rows, values: Rows) -> None:
        """Cache the token's own keys and values."""
        for index, new in enumerate((keys, values), 2 * layer):
            if index in self.forms or new.shape[0] * new.shape[2] != 1:
                raise Unsupported("a layer caches more than one key for a token")
            self.unseen(self.tracer.call, Operator.WRITE, len(self.forms), None, new)
            self.forms[index] = EntryForm(new.shape[1], new.shape[3], new.dtype)

    def update(self, latent: Rows, rotary: Rows, layer: int, *_: object, **__: object) -> tuple[Rows, Rows]:
        """As the cache of latent attention. The layer gets copies, so that what it makes of them can be found."""
        self.store(layer, latent, rotary)
        self.latents[layer] = self.unseen(self.tracer.copy_of, latent), self.unseen(self.tracer.copy_of, rotary)
        return self.latents[layer]

    def attend(
        self, layer: int, queries: Tokens, keys: Rows, values: Rows, scoring: Scoring, bias: Seen | None = None
    ) -> Tokens:
        """What self-attention runs, on the cache of this layer. Of the keys and values it takes only the shapes."""
        if 2 * layer not in self.forms:
            raise Unsupported("a layer attends to other keys than those that it has cached")
        call = self.unseen(self._call, list(self.forms).index(2 * layer), queries, keys, values, scoring, bias)
        if layer not in self.latents:
            return self.unseen(self._attend, call, queries, values.shape[3])
        expansion = self.unseen(expansion_of, self.tracer, self.latents[layer], keys, values)
        queries, call = self.unseen(expansion.queries, queries), call._replace(is_latent=True)
        return self.unseen(expansion.results, self.unseen(self._attend, call, queries, expansion.latent))

    def attend_across(self, layer: int, queries: Tokens, keys: Rows, values: Rows, scoring: Scoring) -> Tokens:
        """What cross-attention runs."""
        call = self.unseen(self._call, 2 * layer, queries, keys, values, scoring, None)
        return self.unseen(self._attend, call._replace(is_cross=True), queries, values.shape[3])

    def _call(
        self, buffer: int, queries: Tokens, keys: Rows, values: Rows, scoring: Scoring, bias: Seen | None
    ) -> AttentionCall:
        (*tokens, heads, dim), given = queries.shape, (scoring.sinks, bias)
        if tokens != [1, 1] or heads % keys.shape[1] or keys.shape[1] != values.shape[1] or dim != keys.shape[3]:
            raise Unsupported("its queries, keys and values do not fit together")
        if scoring.dropout or any(map(self.tracer.varies, given)):
            raise Unsupported("its attention has dropout, or a bias that depends on the token")
        sinks, offsets = (None if each is None else self.tracer.recipe_of(each) for each in given)
        return AttentionCall(scoring._replace(sinks=None), heads, buffer, False, False, sinks, offsets)

    def _attend(self, call: AttentionCall, queries: Tokens, value_dim: int) -> Tokens:
        result = queries.new_zeros(1, 1, call.heads, value_dim)
        self.tracer.call(Operator.ATTEND, len(self.attention), result, queries)
        self.attention.append(call)
        return result

    def finish(self, logits: Float[Tensor, "1 1 vocab"], hidden_states: Sequence[object] = ()) -> Recording:
        tracer, states = self.tracer, self.recurrent.finish()
        result = self._value_of(logits) or tracer.place(tracer.copy_of(logits), logits.shape).value
        hidden = [value for each in hidden_states if isinstance(each, Tensor) and (value := self._value_of(each))]
        noted = self.choices, self.head_inputs, hidden if len(hidden) == len(hidden_states) else []
        ends = tracer.place(self.inputs, self.inputs.shape).value, result
        return Recording(tracer.lines, *ends, tracer.matrices, self.attention, self.forms, states, *noted)

    def _value_of(self, tensor: Seen) -> Value | None:
        """If it is one vector that depends on the token, and no part of anything larger."""
        if not self.tracer.varies(tensor) or tensor.shape[:-1] != (1, 1) or not tensor.is_contiguous():
            return None
        value = self.tracer.place(tensor, tensor.shape).value
        return value if value.size == tensor.numel() else None
