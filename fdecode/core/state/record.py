"""What a state remembers beside its tokens."""

from collections.abc import Iterable
from dataclasses import field

from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import TensorMap, evolve, state_dataclass, static
from fdecode.core.model.model import Model
from fdecode.core.state.per_token import EMBEDDED, EMBEDS, PROCESSED, RAW, PerToken
from fdecode.core.state.tracks import Tracker

# For each kind, what it keeps of a model call.
RECORD_FIELDS = {
    "logprobs": (),
    "hidden_states": ("hidden_states", "encoder_hidden_states", "positions"),
    "attentions": ("attentions", "cross_attentions", "encoder_attentions", "positions"),
}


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
    hidden_states: tuple[Float[Tensor, "..."], ...] | None = None
    attentions: tuple[Float[Tensor, "..."], ...] | None = None
    cross_attentions: tuple[Float[Tensor, "..."], ...] | None = None
    positions: Int[Tensor, "batch query"] | None = None
    encoder_hidden_states: tuple[Float[Tensor, "..."], ...] | None = None
    encoder_attentions: tuple[Float[Tensor, "..."], ...] | None = None

    @property
    def keeps_activations(self) -> bool:
        """Whether it keeps hidden states or attentions, which are those of one whole model call."""
        return not self.kinds <= {"logprobs"}

    @property
    def raw_logprobs(self) -> Float[Tensor, "batch new"] | None:
        """The model's log-probability of each new token, laid out as `new_ids`.

        It is 0 on padding and on inserted tokens, and NaN for a token that was appended to a state without logits.
        """
        return self.per_token.get(RAW)

    @property
    def processed_logprobs(self) -> Float[Tensor, "batch new"] | None:
        """The same, in the distribution that the token was chosen from."""
        return self.per_token.get(PROCESSED)


def only_inputs(record: Record, kinds: frozenset[str] = frozenset()) -> Record:
    """A record of nothing but what the model is given, for a call that returns these `kinds`."""
    return Record(kinds, (), {name: record.per_token[name] for name in (EMBEDS, EMBEDDED) if name in record.per_token})


def record_kinds(model: Model, record: str | Iterable[str]) -> frozenset[str]:
    """Check what the user asks to record against what the model can give."""
    if not isinstance(record, Iterable):
        raise DecodeError(f"`record` must be a name or a list of names, got {record!r}. For none, give `()`.")
    kinds = frozenset([record] if isinstance(record, str) else record)
    if unknown := kinds.difference(RECORD_FIELDS):
        raise DecodeError(f"`record` has no {sorted(unknown)}. Choose from {list(RECORD_FIELDS)}.")
    refusal = model.parts.attentions_refusal
    if "attentions" in kinds and refusal and (reason := refusal()):
        raise DecodeError(f"Cannot record attentions: {reason}")
    for flag in output_flags(kinds):
        if flag not in model.signature:
            raise DecodeError(f"Cannot record {flag.removeprefix('output_')}: this model takes no `{flag}`.")
    return kinds


def output_flags(kinds: frozenset[str]) -> dict[str, bool]:
    """The arguments that make a model return what is to be recorded."""
    return {f"output_{kind}": True for kind in ("hidden_states", "attentions") if kind in kinds}


def map_per_token(record: Record, change: TensorMap) -> Record:
    if not record.per_token:
        return record
    return evolve(record, per_token={name: change(values) for name, values in record.per_token.items()})
