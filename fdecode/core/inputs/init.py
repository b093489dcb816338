"""Check a user's input and build the first state."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import torch

from fdecode.core.base.convert import TensorLike, as_counts, check_vocabulary
from fdecode.core.base.errors import DecodeError, check_names
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import with_grad
from fdecode.core.forward.encoder import encode
from fdecode.core.inputs.encoder import batch_size_of, read_encoder_inputs
from fdecode.core.inputs.media import check_one_item_each
from fdecode.core.inputs.prompt import build_prompt
from fdecode.core.inputs.sequences import SequenceReader
from fdecode.core.model.model import Encoder, Model, ModelInputs, check_model
from fdecode.core.model.special_tokens import SpecialTokens
from fdecode.core.ops.fields import recording
from fdecode.core.ops.noise import seed_keys
from fdecode.core.ops.tracking import with_tracks
from fdecode.core.state.prompt import Prompt
from fdecode.core.state.record import Record, record_kinds
from fdecode.core.state.state import Finish, State, Stop, check_stop, finish_reasons_by_id, limits_of, mark_sizes
from fdecode.core.state.tracks import TrackFn, check_tracks

_SEQUENCE = ("input_ids", "attention_mask", "inputs_embeds")
_SET_BY_FORWARD = frozenset({"logits_to_keep", "rewindable", "use_cache", "output_attentions", "output_hidden_states"})


def init(
    model: Model,
    input_ids: TensorLike | None = None,
    attention_mask: TensorLike | None = None,
    *,
    max_new_tokens: TensorLike,
    seed: TensorLike | None = None,
    eos_token_id: TensorLike | None = None,
    pad_token_id: TensorLike | None = None,
    stop: Stop | None = None,
    record: str | Iterable[str] = (),
    track: Mapping[str, TrackFn] | None = None,
    **inputs: object,
) -> State:
    """Check the input and build the state. An encoder runs here, once; the decoder first runs in `forward`.

    The names are transformers', so a tokenizer's or a processor's output can be splatted in.

    >>> fd.init(counter, [[1, 2, 3], [4]], max_new_tokens=8).mask.tolist()
    [[True, True, True], [False, False, True]]

    Args:
        model: From `wrap`, `optimize` or `Model`.
        input_ids: Rows padded on either side, lists of any lengths, or one row. An empty prompt starts from bos.
        attention_mask: Which tokens count. By default all but the pad id, or all if that is also an eos.
        max_new_tokens: The budget: one for all rows, or one for each.
        seed: One int, which gives each row a different key, or one for each row. None draws once from torch's
            generator.
        eos_token_id: The ids that end a row. None is the model's, and `[]` is none.
        pad_token_id: The id that fills short rows. None is the model's.
        stop: A function from the state to `Bool[batch]`, asked after every token.
        record: Any of "logprobs", "hidden_states" and "attentions"; and for a training pass to replay, "support" (which
            ids were possible at each token, with "logprobs") and "experts" (which ones each token used).
        track: Functions by name, such as `entropy`. For each chosen token, `fn(logits, state)` gets the raw logits and
            the state before it, and returns a batch-first tensor or a named tuple of them, which `state.tracks` keeps.
            Each is called once here, on logits of zero, for its shapes. With any, "logprobs" are recorded too.
        **inputs: Whatever else the model takes: `inputs_embeds`, `token_type_ids`, `decoder_input_ids`,
            `decoder_attention_mask`, `input_features`, `pixel_values`, `encoder_outputs` and so on.
    """
    check_model(model)
    check_stop(stop)
    check_tracks(track)
    # The log-probabilities show which tokens had no logits, and so have no tracks.
    kinds = record_kinds(model, record) | ({"logprobs"} if track else set())
    tokens = model.special_tokens.override(model.device, eos=eos_token_id, pad=pad_token_id)
    if eos_token_id is not None:
        check_vocabulary(tokens.eos, "eos_token_id", model.vocab_size)

    def first_state() -> State:
        reader = _reader(model, tokens)
        prompt = _read_prompt(model, reader, {"input_ids": input_ids, "attention_mask": attention_mask, **inputs})
        batch, limits = len(prompt.ids), limits_of(model)
        budget = as_counts(max_new_tokens, "max_new_tokens", batch, model.device)
        limits.check_length(prompt.length, budget)
        state = State(
            prompt=prompt,
            new_ids=prompt.ids.new_zeros(batch, 0),
            new_length=torch.zeros_like(prompt.length),
            max_new_tokens=budget,
            finish_reason=(budget == 0) * int(Finish.LENGTH),
            key=seed_keys(seed, batch, model.device),
            endings=finish_reasons_by_id(tokens.eos, model.vocab_size),
            pad=reader.filler,
            record=Record(),
            extras={},
            limits=limits,
            stop=stop,
        )
        state = recording(model, state, kinds) if kinds else state
        must_encode = prompt.encoder is not None and prompt.encoder.outputs is None
        state = encode(model, state) if must_encode else state
        return with_tracks(state, track) if track else state

    state = with_grad(model.differentiable, first_state)
    mark_sizes(state)
    return state


def _reader(model: Model, tokens: SpecialTokens) -> SequenceReader:
    pad = model.special_tokens.pad if tokens.pad is None else tokens.pad
    # A pad id that is also an eos marks the ends of turns in a chat, so it says nothing of padding.
    means_padding = tokens.has_own_pad and not (torch.cat([tokens.eos, model.special_tokens.eos]) == pad).any()
    filler = torch.zeros((), dtype=torch.long, device=model.device) if pad is None else pad
    return SequenceReader("", model.device, tokens.bos, filler, means_padding)


def _read_prompt(model: Model, reader: SequenceReader, inputs: ModelInputs) -> Prompt:
    inputs = {name: value for name, value in inputs.items() if value is not None}
    check_inputs(model, inputs)
    if model.parts.adapters is not None and "adapter_names" in inputs:
        inputs["adapter_names"] = model.parts.adapters.numbers(inputs["adapter_names"])
    if model.parts.encoder is not None:
        return _read_encoder_decoder(model, model.parts.encoder, reader, inputs)
    sequence = reader.read(*(inputs.pop(name, None) for name in _SEQUENCE))
    return build_prompt(model, sequence, reader.filler, inputs, "")


def _read_encoder_decoder(model: Model, encoder: Encoder, reader: SequenceReader, inputs: ModelInputs) -> Prompt:
    names = [name for name in inputs if name.startswith("decoder_")]
    decoder = {name.removeprefix("decoder_"): inputs.pop(name) for name in names}
    decoder |= {name: inputs[name] for name in inputs.keys() & {"adapter_names"}}
    encoded = read_encoder_inputs(encoder, reader, inputs)
    check_one_item_each(model, encoded.inputs)
    batch = batch_size_of(encoded)
    # The start token may be the pad id, so the decoder's mask is never inferred.
    reader = replace(reader, prefix="decoder_", start=model.special_tokens.decoder_start, infer_mask=False)
    sequence = reader.read(*(decoder.pop(name, None) for name in _SEQUENCE), batch=batch)
    prompt = build_prompt(model, sequence, reader.filler, decoder, "decoder_")
    if len(prompt.ids) != batch:
        raise DecodeError(f"`decoder_input_ids` has {len(prompt.ids)} rows, but the encoder's input has {batch}.")
    return evolve(prompt, encoder=encoded)


def check_inputs(model: Model, names: Collection[str], options: frozenset[str] = frozenset()) -> None:
    """Raise unless each is a name that `init` passes on to this model, or one of the `options`."""
    if "adapter_names" in names and model.parts.is_snapshot and model.parts.adapters is None:
        raise DecodeError("A snapshot has its LoRA merged, so it takes no `adapter_names`. Use `fd.wrap(module)`.")
    check_names(names, _accepted_inputs(model) | options)


def _accepted_inputs(model: Model) -> frozenset[str]:
    decoder = (model.signature.inputs | {"input_ids", "attention_mask"}) - _SET_BY_FORWARD
    if model.parts.encoder is None:
        return decoder
    return model.parts.encoder.inputs | {"encoder_outputs", *(f"decoder_{name}" for name in decoder)}
