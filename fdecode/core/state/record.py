"""What a state remembers beside its tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import field
from typing import TypeVar

import torch
from jaxtyping import Bool, Float, Int, Int16, Int32
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import TensorMap, evolve, state_dataclass, static
from fdecode.core.base.shapes import align_left, take_columns
from fdecode.core.base.tracing import on_host
from fdecode.core.model.model import Mixture, Model, leaves_of
from fdecode.core.state.per_token import BANNED, EMBEDDED, EMBEDS, PROCESSED, RAW, PerToken, masked, write
from fdecode.core.state.tracks import Tracker

T = TypeVar("T")

ACTIVATIONS = ("hidden_states", "attentions")
# For each kind, what it keeps of a model call.
_FIELDS = {
    "logprobs": (),
    "support": (),
    "experts": ("routing",),
    "hidden_states": ("hidden_states", "encoder_hidden_states", "positions"),
    "attentions": ("attentions", "cross_attentions", "encoder_attentions", "positions"),
}


@state_dataclass
class Support:
    """Each row's words are its first `settled` of the `older`, and then the `newer`. See `support.py`."""

    older: Int32[Tensor, "batch _older"]
    settled: Int[Tensor, "batch"]
    newer: Int32[Tensor, "batch _newer"]

    @staticmethod
    def of(words: Int32[Tensor, "batch _"]) -> "Support":
        return Support(words, words.new_full(words.shape[:1], words.shape[1], dtype=torch.int64), words[:, :0])


@state_dataclass
class Record:
    """What `init(record=...)` asked for. Every other field is None.

    Attributes:
        hidden_states: Each layer's, for the tokens that the last `forward` ran.
        attentions: Likewise.
        cross_attentions: Likewise, on an encoder-decoder.
        positions: The index of each of those tokens within its row, or -1 for padding.
        encoder_hidden_states: From `init`, which runs the encoder.
        encoder_attentions: Likewise.
    """

    kinds: frozenset[str] = static(frozenset())
    trackers: tuple[Tracker, ...] = static(())
    per_token: PerToken = field(default_factory=dict)
    embeds: Float[Tensor, "batch embedded hidden"] | None = None  # of each row's new tokens that have one, in order
    support: Support | None = None
    routing: Int16[Tensor, "batch _tokens _layers _chosen"] | None = None  # see `routing.py`
    mixture: Mixture = static(())  # of the model whose experts those are
    sampler: str | None = static(None)  # and the origin of its weights
    replays: bool = static(False)  # whether a model is to be given the routing, and not asked for it
    layers: tuple[int, ...] = static(())  # the only hidden states that a call is to keep, as for a drafter
    hidden_states: tuple[Float[Tensor, "..."], ...] | None = None
    attentions: tuple[Float[Tensor, "..."], ...] | None = None
    cross_attentions: tuple[Float[Tensor, "..."], ...] | None = None
    positions: Int[Tensor, "batch query"] | None = None
    encoder_hidden_states: tuple[Float[Tensor, "..."], ...] | None = None
    encoder_attentions: tuple[Float[Tensor, "..."], ...] | None = None

    @property
    def keeps_activations(self) -> bool:
        """Whether it keeps hidden states or attentions, which are those of one whole model call."""
        return not self.kinds.isdisjoint(ACTIVATIONS)

    @property
    def experts(self) -> Int[Tensor, "batch tokens layers chosen"] | None:
        """The experts that each token used in each layer of experts, by its index in its row, prompt included.

        It is -1 where a token has not run, as a row's last has not.
        """
        return None if self.routing is None else self.routing.long() - 1

    @property
    def raw_logprobs(self) -> Float[Tensor, "batch new"] | None:
        """The model's log-probability of each new token, laid out as `new_ids`.

        It is 0 wherever `generated_mask` is False: on padding, insertions, and tokens appended without logits.
        """
        return _known(self.per_token.get(RAW))

    @property
    def processed_logprobs(self) -> Float[Tensor, "batch new"] | None:
        """The same, in the distribution that the token was chosen from."""
        return _known(self.per_token.get(PROCESSED))


def _known(logprobs: Float[Tensor, "batch new"] | None) -> Float[Tensor, "batch new"] | None:
    """Inside a state and in its files, NaN marks a token whose logits were never there."""
    return None if logprobs is None else logprobs.masked_fill(logprobs.isnan(), 0)


def only_inputs(record: Record, kinds: frozenset[str] = frozenset()) -> Record:
    """A record of nothing but what the model is given, for a call that returns these `kinds`."""
    marks = {} if record.embeds is None else {EMBEDDED: record.per_token[EMBEDDED]}
    routing = record.routing if record.replays or "experts" in kinds else None
    return Record(kinds, (), marks, record.embeds, None, routing, record.mixture, record.sampler, record.replays)


def replaying(record: Record) -> Record:
    """`only_inputs`, with the support and the experts that a training pass uses again."""
    own = only_inputs(evolve(record, replays=record.routing is not None and record.routing.numel() > 0))
    if record.support is None:
        return own
    return evolve(own, per_token=own.per_token | {BANNED: record.per_token[BANNED]}, support=record.support)


def without_replay(record: Record) -> Record:
    """A record for a model whose experts these are not."""
    return evolve(record, routing=None, replays=False) if record.replays else record


def with_recorded(record: Record, ran: Record) -> Record:
    """The record, with what it keeps of the model call that filled the other."""
    values = {name: getattr(ran, name) for kind in record.kinds for name in _FIELDS[kind]}
    return evolve(record, **{name: value for name, value in values.items() if value is not None})


def without_activations(record: Record, kept: Iterable[str] = ()) -> Record:
    own = {name for kind in kept for name in _FIELDS[kind]}
    return evolve(record, **{name: None for kind in ACTIVATIONS for name in _FIELDS[kind] if name not in own})


def spread_out(record: Record) -> PerToken:
    """All that it keeps beside each token, with a column of `EMBEDS` for each too."""
    if record.embeds is None:
        return record.per_token
    marks = record.per_token[EMBEDDED]
    return record.per_token | {EMBEDS: masked(take_columns(record.embeds, marks.cumsum(1) - 1), marks)}


def gathered(record: Record, per_token: PerToken) -> Record:
    """The record with these values: the inverse of `spread_out`."""
    others = {name: values for name, values in per_token.items() if name != EMBEDS}
    if EMBEDS not in per_token:
        return evolve(record, per_token=others, embeds=None)
    embeds = align_left(per_token[EMBEDS], per_token[EMBEDDED]) if len(per_token[EMBEDS]) else per_token[EMBEDS]
    # One more place, so that there is always one to read.
    return evolve(record, per_token=others, embeds=torch.constant_pad_nd(embeds, (0, 0, 0, 1)))


def with_more_embeds(record: Record, embeds: Float[Tensor, "batch n hidden"], takes: Bool[Tensor, "batch n"]) -> Record:
    """The record with the vectors that each row takes, after those of its tokens so far. Their marks are not set."""
    marks = record.per_token.get(EMBEDDED, takes[:, :0])
    count, old = marks.sum(1), embeds[:, :0] if record.embeds is None else record.embeds
    old = old[:, : max(count.tolist(), default=0)] if on_host(count) else old  # the rest have been rewound
    dtype = torch.promote_types(old.dtype, embeds.dtype)
    return evolve(record, embeds=write(old.to(dtype), count, embeds.to(dtype), takes, old.new_zeros((), dtype=dtype)))


def record_kinds(model: Model, record: str | Iterable[str]) -> frozenset[str]:
    """Check what the user asks to record against what the model can give."""
    if not isinstance(record, Iterable):
        raise DecodeError(f"`record` must be a name or a list of names, got {record!r}. For none, give `()`.")
    kinds = frozenset([record] if isinstance(record, str) else record)
    if unknown := kinds.difference(_FIELDS):
        raise DecodeError(f"`record` has no {sorted(unknown)}. Choose from {list(_FIELDS)}.")
    if "experts" in kinds and not mixture_of(model):
        raise DecodeError(
            "Cannot record experts: this model has none, or none that run through transformers' interface for experts."
        )
    refusal = model.parts.attentions_refusal
    if "attentions" in kinds and refusal and (reason := refusal()):
        raise DecodeError(f"Cannot record attentions: {reason}")
    for flag in output_flags(kinds):
        if flag not in model.signature:
            raise DecodeError(f"Cannot record {flag.removeprefix('output_')}: this model takes no `{flag}`.")
    return kinds | {"logprobs"} if "support" in kinds else kinds


def mixture_of(model: Model) -> Mixture:
    """A combined model records its first member's experts."""
    return leaves_of(model)[0].parts.mixture


def origin_of(model: Model) -> str:
    return leaves_of(model)[0].weights.version().origin


def for_experts_of(model: Model, record: Record) -> Record:
    """The record, with its routing known as this model's."""
    if record.routing is None:
        return evolve(record, mixture=(), sampler=None)
    return evolve(record, mixture=mixture_of(model), sampler=origin_of(model))


def of_layers(hidden_states: Sequence[T], layers: tuple[int, ...]) -> tuple[T, ...]:
    """Those of the named layers, or all if none is named."""
    count = len(hidden_states)
    if outside := [layer for layer in layers if not -count <= layer < count]:
        raise DecodeError(
            f"The drafter's `layers` name hidden state {outside[0]}, but this model has {count}: its embeddings, and "
            "then each layer's output. Is the head one for another model?"
        )
    return tuple(hidden_states[layer] for layer in layers) if layers else tuple(hidden_states)


def output_flags(kinds: frozenset[str]) -> dict[str, bool]:
    """The arguments that make a model return what is to be recorded."""
    return {f"output_{kind}": True for kind in ACTIVATIONS if kind in kinds}


def map_per_token(record: Record, change: TensorMap) -> Record:
    if not record.per_token:
        return record
    return evolve(record, per_token={name: change(values) for name, values in record.per_token.items()})
