"""Run the encoder of an encoder-decoder."""

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import evolve
from fdecode.core.model.model import Model
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.state.prompt import EncoderState
from fdecode.core.state.record import output_flags
from fdecode.core.state.state import State


def check_encoders(model: Model, state: State) -> None:
    if model.is_encoder_decoder != (state.prompt.encoder is not None):
        raise DecodeError("`state` and `model` do not go together: only one of them has an encoder.")


def encode(model: Model, state: State) -> State:
    """The state with this model's encoder outputs, and whatever it records of them."""
    check_encoders(model, state)
    old, encoder = state.prompt.encoder, model.parts.encoder
    assert old is not None and encoder is not None
    version, inputs = model.weights.version(), old.inputs | output_flags(state.record.kinds)
    ids, mask = old.inputs.get("input_ids"), old.inputs.get("attention_mask")
    if ids is not None and mask is not None:  # as in the decoder, padding repeats a real token
        inputs["input_ids"] = ids.where(mask, ids[:, :1])
    with model.weights.watching():
        outputs, recorded = encoder.fn(**inputs)
    prompt = evolve(state.prompt, encoder=EncoderState(old.inputs, outputs, version))
    return evolve(state, prompt=prompt, record=evolve(state.record, **recorded))


def ensure_encoded(model: Model, state: State, version: WeightsVersion) -> State:
    """The state, encoded again if its encoder outputs came from other weights. Those that the user gave are kept."""
    check_encoders(model, state)
    if (old := state.prompt.encoder) is None or old.version is None:
        return state
    return state if old.version.still_holds(version) and not old.must_rerun else encode(model, state)
