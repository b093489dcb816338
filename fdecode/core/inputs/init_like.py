"""Give a second model, such as a draft, its own state for the rows of another model's state."""

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.base.convert import TensorLike
from fdecode.core.base.errors import DecodeError
from fdecode.core.base.pytrees import tensors_in
from fdecode.core.base.shapes import align_left
from fdecode.core.inputs.init import init
from fdecode.core.model.model import Model, ModelInputs, check_model
from fdecode.core.ops.turns import next_turn
from fdecode.core.state.host import host_copy
from fdecode.core.state.media import fit_one_call, has_later, joined_inputs, masks_at
from fdecode.core.state.prompt import EncoderState, Prompt
from fdecode.core.state.state import State, check_state, limits_of


def init_like(model: Model, state: State, *, max_new_tokens: TensorLike, reuse: State | None = None) -> State:
    """A state for `model` whose prompt is all of `state` so far, with as many of its other inputs as `model` can read.

    It has no eos and no stop. Ids that the model lacks become 0, and rows are cut to leave it one free position.
    `reuse` is an earlier result for the same rows, whose cache is kept for the tokens that still match.

    >>> target = fd.append(fd.init(counter, [[1, 2]], max_new_tokens=4), [3])
    >>> draft = fd.extend.init_like(counter, target, max_new_tokens=2)
    >>> draft.ids.tolist(), draft.new_length.tolist()
    ([[1, 2, 3]], [0])
    """
    check_model(model)
    check_state(state)
    if reuse is not None and getattr(reuse, "batch_size", None) != state.batch_size:
        raise DecodeError(f"`reuse` must be an earlier result for the same {state.batch_size} rows, got {reuse!r:.60}.")
    known = host_copy(state)
    ids, mask = known.ids, known.mask
    ids = ids.where((ids >= 0) & (ids < limits_of(model).prompt_vocab_size), 0)
    if model.max_positions is not None:
        mask = mask & (mask.cumsum(1) < model.max_positions)
    own = _first_state(model, known.prompt, ids, mask) if reuse is None else reuse
    return next_turn(own, ids, mask=mask, whole=True, max_new_tokens=max_new_tokens)


def _first_state(draft: Model, prompt: Prompt, ids: Int[Tensor, "batch n"], mask: Bool[Tensor, "batch n"]) -> State:
    mask = mask[:, : prompt.ids.shape[1]]
    if has_later(prompt.media):  # it guesses without those
        starts = [each.later[0].start if each.later else mask.shape[1] for each in prompt.media]
        mask = mask & (mask.cumsum(1) <= ids.new_tensor(starts).clamp(min=1)[:, None])
    ids = align_left(ids[:, : mask.shape[1]], mask)
    inputs: ModelInputs = {"input_ids": ids, "attention_mask": align_left(mask, mask)}
    if _reads_embeddings(draft, prompt):
        inputs["inputs_embeds"] = prompt.embeds
    inputs |= {name: align_left(types[:, :-1], mask) for name, types in prompt.types.items() if name in draft.signature}
    others = {name: value for name, value in prompt.inputs.items() if name != "adapter_names"}
    if fit_one_call(prompt.media, draft.signature):  # or else it guesses without them
        columns = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        others |= joined_inputs(prompt.media) | masks_at(prompt.media, columns)
    inputs |= {name: value for name, value in others.items() if name in draft.signature}
    if draft.is_encoder_decoder:
        inputs = {f"decoder_{name}": value for name, value in inputs.items()}
    return init(draft, **inputs, **_encoder_inputs(draft, prompt.encoder), max_new_tokens=0, seed=0, eos_token_id=[])


def _reads_embeddings(draft: Model, prompt: Prompt) -> bool:
    """Whether the draft can take the prompt's embeddings. If not it reads the filler ids, and guesses worse."""
    embed, embeds = draft.parts.embed, prompt.embeds
    if embeds is None or embed is None or "inputs_embeds" not in draft.signature:
        return False
    fits = draft.max_positions is None or embeds.shape[1] < draft.max_positions
    whole = prompt.embeds_length is not None and torch.equal(prompt.embeds_length, prompt.length)
    return fits and whole and embed(prompt.length.new_zeros(1, 1, device=draft.device)).shape[-1] == embeds.shape[2]


def _encoder_inputs(draft: Model, encoded: EncoderState | None) -> ModelInputs:
    """The input for the draft's own encoder, or for one that has none, the output of the target's."""
    encoder = draft.parts.encoder
    if encoded is None:
        if encoder is not None:
            raise DecodeError("An encoder-decoder cannot draft for a decoder-only model. Use a decoder-only draft.")
        return {}
    if encoder is not None:
        if not {encoder.main_input, "inputs_embeds"} & encoded.inputs.keys():
            raise DecodeError(f"The draft model's encoder needs `{encoder.main_input}`. Give that to `fd.init`.")
        return {name: value for name, value in encoded.inputs.items() if name in encoder.inputs - {"adapter_names"}}
    hidden = tensors_in(encoded.outputs)[0]
    if "encoder_outputs" in draft.signature:
        return {"encoder_outputs": hidden}
    if "encoder_hidden_states" in draft.signature:
        return {"encoder_hidden_states": hidden, "encoder_attention_mask": encoded.inputs.get("attention_mask")}
    raise DecodeError(
        "The draft model cannot read the target's encoder. Use an encoder-decoder, a decoder that takes "
        "`encoder_outputs`, or `fd.prompt_lookup()`."
    )
