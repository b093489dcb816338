"""Translate the inputs of `generate` into a first state."""

import warnings

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.api.generate.options import GenerationConfig, Options, by_option
from fdecode.core.base.convert import as_counts, as_integers, as_mask, as_token_rows
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.shapes import align_right, last_columns
from fdecode.core.model.model import ModelInputs
from fdecode.core.public import DecodeError, Model, State, init, next_turn

_DEFAULT_BUDGET = 20


def first_state(
    model: Model, inputs: ModelInputs, options: Options, stored: GenerationConfig | None
) -> tuple[State, Int[Tensor, "batch width"]]:
    """The state to decode from, and the prompt as the output shows it. `stored` is the model's generation config."""
    is_speech = has_speech_prompt(model, stored)
    builds_prompt = is_speech and inputs.get("decoder_input_ids") is None
    if not builds_prompt and any(each is not None for each in (options.language, options.task, options.prompt_ids)):
        raise DecodeError(
            "`language`, `task` and `prompt_ids` build a speech model's prompt, and only without `decoder_input_ids`."
        )
    if model.is_encoder_decoder and not is_speech:
        inputs = _with_decoder_start(model, inputs)
    state = init(
        model,
        **inputs,
        max_new_tokens=1 if builds_prompt else 0,  # the real budget may depend on the checked prompt's length
        seed=options.seed if options.do_sample else 0,  # a search that draws nothing leaves torch's generator alone
        eos_token_id=_eos(options),
        pad_token_id=options.pad_token_id,
        record=[kind for kind in ("hidden_states", "attentions") if _outputs(options, kind)],
    )
    if builds_prompt:
        from fdecode.hf.generate.speech import speech_prompt

        earlier = as_integers([] if options.prompt_ids is None else options.prompt_ids, "prompt_ids", model.device)
        if earlier.ndim != 1:
            raise DecodeError(f"`prompt_ids` must be one row of ids, for all rows; got shape {list(earlier.shape)}.")
        own = [state.ids, speech_prompt(model, state, stored, options.language, options.task)]
        tokens = torch.cat([earlier.expand(state.batch_size, -1), *own], dim=1)
        state = evolve(next_turn(state, tokens, max_new_tokens=0, whole=True), key=state.key)
    prompts = _prompt_for_output(model, state, inputs)
    return _with_budget(state, options, prompts.shape[1]), prompts


def has_speech_prompt(model: Model, stored: GenerationConfig | None) -> bool:
    return model.is_encoder_decoder and getattr(stored, "no_timestamps_token_id", None) is not None


def _eos(options: Options) -> Int[Tensor, "_"] | None:
    """A negative id is the usual way to have none."""
    criterion = by_option(options.stopping_criteria).get("eos_token_id")
    given = options.eos_token_id if criterion is None else criterion.eos_token_id
    return None if given is None else (ids := as_integers(given, "eos_token_id").flatten())[ids >= 0]


def _outputs(options: Options, kind: str) -> bool:
    return bool(options.return_dict_in_generate and getattr(options, f"output_{kind}"))


def _with_decoder_start(model: Model, inputs: ModelInputs) -> ModelInputs:
    """As in transformers, a decoder prompt that lacks the start token gets it."""
    start, mask = model.special_tokens.decoder_start, inputs.get("decoder_attention_mask")
    if inputs.get("decoder_input_ids") is None or start is None:
        return inputs
    ids, present = as_token_rows(inputs["decoder_input_ids"], "decoder_input_ids", model.device)
    mask = present if mask is None else as_mask(mask, "decoder_attention_mask", ids)
    mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
    lacks = ~((ids == start) & mask & (mask.cumsum(1) == 1)).any(1, keepdim=True)
    if not lacks.any():
        return inputs
    ids, mask = torch.cat([start.expand(len(ids), 1), ids], dim=1), torch.cat([lacks, mask], dim=1)
    return inputs | {"decoder_input_ids": ids, "decoder_attention_mask": mask}


def _with_budget(state: State, options: Options, width: int) -> State:
    length, limit = state.prompt.length, state.limits.max_positions
    if (criterion := by_option(options.stopping_criteria).get("max_length")) is not None:
        budget = _within(limit, length, int(criterion.max_length) - width)
    elif options.max_new_tokens is not None:
        budget = as_counts(options.max_new_tokens, "max_new_tokens", state.batch_size, length.device)
    elif options.max_length is not None:
        budget = as_counts(options.max_length, "max_length", state.batch_size, length.device) - length
        if (budget < 1).any():
            raise DecodeError(
                f"`max_length` is {options.max_length}, but the prompt already has {int(length.max())} tokens. "
                "Set `max_new_tokens` instead."
            )
        if (length < width).any():
            warnings.warn(
                "`max_length` counts each row's own tokens, where transformers counts its padding too, so padded rows "
                "may get more new tokens here. Set `max_new_tokens` for transformers' result.",
                stacklevel=5,
            )
    else:
        budget = _within(limit, length, _DEFAULT_BUDGET)
    state.limits.check_length(length, budget)
    return evolve(state, max_new_tokens=budget, finish_reason=(budget == 0).long())


def _within(limit: int | None, length: Int[Tensor, "batch"], count: int) -> Int[Tensor, "batch"]:
    budget = torch.full_like(length, count)
    return (budget if limit is None else budget.minimum(limit - length)).clamp(min=1)


def _prompt_for_output(model: Model, state: State, inputs: ModelInputs) -> Int[Tensor, "batch width"]:
    name = "decoder_input_ids" if model.is_encoder_decoder else "input_ids"
    ids, present = as_token_rows([] if inputs.get(name) is None else inputs[name], name, model.device)
    if not ids.shape[1]:  # it starts from a special token, or from embeddings, which have no ids to show
        return state.prompt.ids[:, :0] if state.prompt.embeds is not None else state.prompt.ids
    if present is None:
        return ids
    ids = align_right(ids, present)  # ragged lists have no layout of their own
    return ids.where(last_columns(present.sum(1), ids.shape[1]), state.pad)
