"""The encoder's side of an encoder-decoder."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fdecode.core.convert import as_mask, as_tensor, check_vocabulary
from fdecode.core.errors import DecodeError
from fdecode.core.given import Reader
from fdecode.core.model import Encoder, Model
from fdecode.core.prompt import Source
from fdecode.core.record import output_flags
from fdecode.core.shapes import align_left
from fdecode.core.state import State
from fdecode.core.tree import evolve, tensors_in
from fdecode.core.weights import Stamp

_TEXT = ("input_ids", "attention_mask", "inputs_embeds")


def read_source(encoder: Encoder, reader: Reader, inputs: dict[str, Any]) -> Source:
    """Check the encoder's inputs. It has not run yet, unless the user gave its outputs."""
    inputs = dict(inputs)
    outputs = inputs.pop("encoder_outputs", None)
    if outputs is not None:
        return _given_outputs(outputs, inputs, reader)
    inputs = {name: value if name in _TEXT else _tensor_if_array(value, name, reader) for name, value in inputs.items()}
    if "input_ids" in encoder.inputs and encoder.main_input == "input_ids":
        inputs |= _text(encoder, reader, inputs.pop("input_ids", None), inputs)
    elif encoder.main_input not in inputs:
        raise DecodeError(f"This model's encoder needs `{encoder.main_input}`, or its `encoder_outputs`.")
    elif "attention_mask" in inputs:
        inputs["attention_mask"] = _tensor_if_array(inputs["attention_mask"], "attention_mask", reader)
    return Source(inputs, None, None)


def _tensor_if_array(value: Any, name: str, reader: Reader) -> Any:
    return as_tensor(value, name, reader.device).clone() if hasattr(value, "__len__") else value


def _text(encoder: Encoder, reader: Reader, ids: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Text is padded on the right, since encoders count positions from the first column."""
    given = reader.read(ids, inputs.get("attention_mask"), inputs.get("inputs_embeds"))
    mask = align_left(given.mask, given.mask)
    if encoder.max_positions is not None and mask.shape[1] > encoder.max_positions:
        raise DecodeError(
            f"`input_ids` has {mask.shape[1]} tokens, but the encoder has {encoder.max_positions} positions. Cut it."
        )
    if given.embeds is not None:
        return {"inputs_embeds": given.aligned_embeds(), "attention_mask": mask}
    if encoder.vocab_size is not None:
        check_vocabulary(given.ids[given.mask], "input_ids", encoder.vocab_size)
    return {"input_ids": align_left(given.ids, given.mask).where(mask, 0), "attention_mask": mask}


def _given_outputs(outputs: Any, inputs: dict[str, Any], reader: Reader) -> Source:
    tensors = tensors_in(outputs)
    if not tensors or tensors[0].ndim != 3:
        raise DecodeError("`encoder_outputs` must be what the encoder returns, or its [batch, length, hidden] tensor.")
    kept, like = {}, tensors[0][..., 0]
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if ids is not None:
        given = reader.read(ids, mask, None)
        kept = {"input_ids": given.ids, "attention_mask": as_mask(given.mask, "input_ids", like)}
    elif mask is not None:  # an audio encoder's mask is longer than its output
        kept = {"attention_mask": as_tensor(mask, "attention_mask", reader.device).bool()}
    return Source(kept, outputs, None)


def batch_size_of(source: Source) -> int:
    sizes = {name: len(value) for name, value in source.inputs.items() if isinstance(value, Tensor)}
    if source.outputs is not None:
        sizes["encoder_outputs"] = len(tensors_in(source.outputs)[0])
    if len(set(sizes.values())) != 1:
        raise DecodeError(f"The encoder's inputs must have equally many rows, got {sizes}.")
    return next(iter(sizes.values()))


def encode(model: Model, state: State, stamp: Stamp) -> State:
    """Run the encoder, and record what was asked of it."""
    source, encoder = state.prompt.source, model.anatomy.encoder
    if source is None or encoder is None:
        raise DecodeError("`state` and `model` do not go together: only one of them has an encoder.")
    outputs, observed = encoder.fn(**source.inputs, **output_flags(state.record.kinds))
    prompt = evolve(state.prompt, source=Source(source.inputs, outputs, stamp))
    return evolve(state, prompt=prompt, record=evolve(state.record, **observed))


def encode_again(model: Model, state: State, stamp: Stamp) -> State:
    """The state with encoder outputs that are this model's own."""
    source = state.prompt.source
    if source is None and model.anatomy.encoder is None:
        return state
    if source is not None and model.anatomy.encoder and (source.stamp is None or source.stamp.matches(stamp)):
        return state
    return encode(model, state, stamp)
