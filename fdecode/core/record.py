"""What a state remembers on request."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.errors import DecodeError
from fdecode.core.model import Model
from fdecode.core.tree import pytree, static

_KINDS = ("logprobs", "hidden_states", "attentions")


@pytree
@dataclass(frozen=True, eq=False)
class Record:
    """What `init(record=...)` asked for. Every other field is None.

    Attributes:
        raw_logprobs: The model's log-probability of each new token, laid out as `new_ids`. It is 0 on padding, and
            NaN for a token that was appended to a state without logits.
        processed_logprobs: The same, in the distribution that the token was chosen from.
        hidden_states: Each layer's, for the columns that the last `forward` ran.
        attentions: Likewise.
        cross_attentions: Likewise, on an encoder-decoder.
        positions: For each of those columns, the index of its token within its row, or -1 for padding.
        encoder_hidden_states: From `init`, which runs the encoder.
        encoder_attentions: Likewise.
    """

    kinds: frozenset[str] = static(frozenset())
    raw_logprobs: Float[Tensor, "batch new"] | None = None
    processed_logprobs: Float[Tensor, "batch new"] | None = None
    hidden_states: tuple[Float[Tensor, "..."], ...] | None = None
    attentions: tuple[Float[Tensor, "..."], ...] | None = None
    cross_attentions: tuple[Float[Tensor, "..."], ...] | None = None
    positions: Int[Tensor, "batch fed"] | None = None
    encoder_hidden_states: tuple[Float[Tensor, "..."], ...] | None = None
    encoder_attentions: tuple[Float[Tensor, "..."], ...] | None = None


def record_kinds(model: Model, record: str | Iterable[str]) -> frozenset[str]:
    """Check what the user asks to record against what the model can give."""
    kinds = frozenset([record] if isinstance(record, str) else record)
    if unknown := kinds.difference(_KINDS):
        raise DecodeError(f"`record` has no {sorted(unknown)}. Choose from {list(_KINDS)}.")
    refusal = model.anatomy.attentions_refusal
    if "attentions" in kinds and refusal and (reason := refusal()):
        raise DecodeError(f"Cannot record attentions: {reason}")
    for flag in output_flags(kinds):
        if flag not in model.signature:
            raise DecodeError(f"Cannot record {flag.removeprefix('output_')}: this model takes no `{flag}`.")
    return kinds


def output_flags(kinds: frozenset[str]) -> dict[str, bool]:
    """The arguments that make a model return what is to be recorded."""
    return {f"output_{kind}": True for kind in _KINDS[1:] if kind in kinds}
