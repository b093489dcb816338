"""Give a draft model a state of its own, with as much of the target's input as it can read."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fdecode.core.errors import DecodeError
from fdecode.core.model import Model
from fdecode.core.prompt import Prompt, Source
from fdecode.core.shapes import align_left
from fdecode.core.start import init
from fdecode.core.state import State, limits_of
from fdecode.core.tree import tensors_in


def check_same_vocabulary(target: Model, draft: Model) -> None:
    """Embedding tables are often padded, so sizes alone do not tell vocabularies apart."""
    ours, theirs = set(target.special_tokens.eos.tolist()), set(draft.special_tokens.eos.tolist())
    other_eos = ours and theirs and not ours & theirs
    if draft.vocab_size != target.vocab_size and (other_eos or draft.vocab_size < 0.75 * target.vocab_size):
        raise DecodeError(
            f"The draft model has another vocabulary ({draft.vocab_size} tokens, against {target.vocab_size}). "
            "Give both tokenizers: `tokenizer` and `draft_tokenizer` to `fd.draft_model`, or `tokenizer` and "
            "`assistant_tokenizer` to `fd.generate`."
        )


def readable_tokens(draft: Model, state: State, spare: int) -> tuple[Int[Tensor, "batch n"], Bool[Tensor, "batch n"]]:
    """The target's rows, with 0 for ids that the draft lacks, cut to leave it `spare` positions."""
    ids, mask = state.ids, state.mask
    if draft.max_positions is not None:
        mask = mask & (mask.cumsum(1) <= draft.max_positions - spare)
    return ids.where((ids >= 0) & (ids < limits_of(draft).prompt_vocab_size), 0), mask


def first_draft_state(draft: Model, state: State) -> State:
    prompt = state.prompt
    ids, mask = (each[:, : prompt.ids.shape[1]] for each in readable_tokens(draft, state, 1))
    ids, mask, own = align_left(ids, mask), align_left(mask, mask), mask
    inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": mask}
    if _reads_embeddings(draft, prompt):
        inputs["inputs_embeds"] = prompt.embeds
    inputs |= {name: align_left(types, own) for name, types in prompt.types.items() if name in draft.signature}
    others = prompt.inputs | {name: media.values for name, media in prompt.media.items()}
    inputs |= {name: value for name, value in others.items() if name in draft.signature}
    if draft.anatomy.encoder is not None:
        inputs = {f"decoder_{name}": value for name, value in inputs.items()}
    return init(draft, **inputs, **encoder_inputs(draft, prompt.source), max_new_tokens=0, seed=0, eos_token_id=[])


def _reads_embeddings(draft: Model, prompt: Prompt) -> bool:
    """Otherwise the draft reads the filler ids, and guesses worse."""
    embed, embeds = draft.anatomy.embed, prompt.embeds
    if embeds is None or embed is None or "inputs_embeds" not in draft.signature:
        return False
    fits = draft.max_positions is None or embeds.shape[1] < draft.max_positions
    whole = prompt.embedded is not None and torch.equal(prompt.embedded, prompt.length)
    return fits and whole and embed(prompt.length.new_zeros(1, 1)).shape[-1] == embeds.shape[2]


def encoder_inputs(draft: Model, source: Source | None) -> dict[str, Any]:
    """The input for the draft's own encoder, or for one that has none, the output of the target's."""
    encoder = draft.anatomy.encoder
    if source is None:
        if encoder is not None:
            raise DecodeError("An encoder-decoder cannot draft for a decoder-only model. Use a decoder-only draft.")
        return {}
    if encoder is not None:
        if not {encoder.main_input, "inputs_embeds"} & source.inputs.keys():
            raise DecodeError(f"The draft model's encoder needs `{encoder.main_input}`. Give that to `fd.init`.")
        return {name: value for name, value in source.inputs.items() if name in encoder.inputs}
    hidden = tensors_in(source.outputs)[0]
    if "encoder_outputs" in draft.signature:
        return {"encoder_outputs": hidden}
    if "encoder_hidden_states" in draft.signature:
        return {"encoder_hidden_states": hidden, "encoder_attention_mask": source.inputs.get("attention_mask")}
    raise DecodeError(
        "The draft model cannot read the target's encoder. Use an encoder-decoder, a decoder that takes "
        "`encoder_outputs`, or `fd.prompt_lookup()`."
    )
