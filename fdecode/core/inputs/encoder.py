"""Check the inputs of an encoder-decoder's encoder."""

from torch import Tensor

from fdecode.core.base.convert import as_mask, as_tensor, check_vocabulary
from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import tensors_in
from fdecode.core.base.shapes import align_left
from fdecode.core.base.torch_internals import PyTree, tree_map_only
from fdecode.core.inputs.sequences import SequenceReader
from fdecode.core.model.model import Encoder, ModelInputs
from fdecode.core.state.prompt import EncoderState

_TEXT = ("input_ids", "attention_mask", "inputs_embeds")


def read_encoder_inputs(encoder: Encoder, reader: SequenceReader, inputs: ModelInputs) -> EncoderState:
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
    return EncoderState(inputs, None, None)


def _tensor_if_array(value: object, name: str, reader: SequenceReader) -> object:
    return as_tensor(value, name, reader.device).clone() if hasattr(value, "__len__") else value


def _text(encoder: Encoder, reader: SequenceReader, ids: object, inputs: ModelInputs) -> ModelInputs:
    """The encoder's ids or embeddings and its mask, right-padded, since encoders count positions from column 0."""
    sequence = reader.read(ids, inputs.get("attention_mask"), inputs.get("inputs_embeds"))
    mask = align_left(sequence.mask, sequence.mask)
    if (limit := encoder.max_positions) is not None and mask.shape[1] > limit:
        raise DecodeError(f"`input_ids` has {mask.shape[1]} tokens, but the encoder has {limit} positions. Cut it.")
    if sequence.embeds is not None:
        return {"inputs_embeds": sequence.aligned_embeds(), "attention_mask": mask}
    if encoder.vocab_size is not None:
        check_vocabulary(sequence.ids[sequence.mask], "input_ids", encoder.vocab_size)
    return {"input_ids": align_left(sequence.ids, sequence.mask).where(mask, 0), "attention_mask": mask}


def _given_outputs(outputs: PyTree, inputs: ModelInputs, reader: SequenceReader) -> EncoderState:
    tensors = tensors_in(outputs)
    if not tensors or tensors[0].ndim != 3:
        raise DecodeError("`encoder_outputs` must be what the encoder returns, or its [batch, length, hidden] tensor.")
    kept, like = {}, tensors[0][..., 0]
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if ids is not None:
        sequence = reader.read(ids, mask, None)
        kept = {"input_ids": sequence.ids, "attention_mask": as_mask(sequence.mask, "input_ids", like)}
    elif mask is not None:  # an audio encoder's mask is longer than its output
        kept = {"attention_mask": as_tensor(mask, "attention_mask", reader.device).bool()}
    kept, outputs = tree_map_only(Tensor, lambda leaf: leaf.to(reader.device, copy=True), (kept, outputs))
    return EncoderState(kept, outputs, None)


def batch_size_of(encoded: EncoderState) -> int:
    sizes = {name: len(value) for name, value in encoded.inputs.items() if isinstance(value, Tensor)}
    if encoded.outputs is not None:
        sizes["encoder_outputs"] = len(tensors_in(encoded.outputs)[0])
    if len(set(sizes.values())) != 1:
        raise DecodeError(f"The encoder's inputs must have equally many rows, got {sizes}.")
    return next(iter(sizes.values()))
