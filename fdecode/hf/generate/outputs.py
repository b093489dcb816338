"""transformers' own classes for the output of `generate`, with the last `state` as one more field."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from transformers.generation import utils

from fdecode.core.base.torch_internals import PyTree
from fdecode.core.public import State


class _AnyField:
    """A field that only another search or kind of model has is None."""

    sequences_scores = beam_indices = attentions = hidden_states = cross_attentions = None
    encoder_attentions = encoder_hidden_states = decoder_attentions = decoder_hidden_states = None


def _with_state(kind: Any) -> type:
    namespace = {"__annotations__": {"state": State | None}, "state": None, "__module__": __name__}
    made = dataclass(type(kind.__name__, (kind, _AnyField), namespace))
    made.__init__.__annotations__ = {}  # transformers declares tuples of one step, which a check would hold us to
    return made


GenerateDecoderOnlyOutput = _with_state(utils.GenerateDecoderOnlyOutput)
GenerateEncoderDecoderOutput = _with_state(utils.GenerateEncoderDecoderOutput)
GenerateBeamDecoderOnlyOutput = _with_state(utils.GenerateBeamDecoderOnlyOutput)
GenerateBeamEncoderDecoderOutput = _with_state(utils.GenerateBeamEncoderDecoderOutput)


def model_output(given: Mapping[str, PyTree], *, has_encoder: bool) -> Mapping[str, PyTree]:
    """Without a `state`, it is of transformers' very class."""
    plain, beams = (
        (GenerateEncoderDecoderOutput, GenerateBeamEncoderDecoderOutput)
        if has_encoder
        else (GenerateDecoderOnlyOutput, GenerateBeamDecoderOnlyOutput)
    )
    kind = beams if "beam_indices" in given else plain
    kind = kind if "state" in given else kind.__bases__[0]
    return kind(**{field.name: given[field.name] for field in fields(kind) if field.name in given})
