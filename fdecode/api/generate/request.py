"""Translate the inputs of `generate` into a first state."""

import warnings
from collections.abc import Mapping, Sized

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.api.generate.options import GenerationConfig, Options, by_option
from fdecode.core.base.convert import as_counts, as_integers, as_mask, as_tensor, as_token_rows
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.shapes import align_right, last_columns
from fdecode.core.base.torch_internals import tree_leaves
from fdecode.core.model.model import ModelInputs
from fdecode.core.public import DecodeError, Model, State, init, next_turn
from fdecode.core.state.record import record_kinds

_DEFAULT_BUDGET = 20
_SPEECH_PROMPT = ("language", "task", "prompt_ids", "forced_decoder_ids")
_BY_TOKEN = ("input_ids", "attention_mask", "position_ids", "token_type_ids")


def first_state(
    model: Model, inputs: ModelInputs, options: Options, speech: Mapping[str, object] | None
) -> tuple[State, Int[Tensor, "batch width"]]:
    """The state to decode from, and the prompt as the output shows it. `speech` is from `speech_settings`."""
    inputs, given = _for_all_rows(model, inputs), {name: getattr(options, name) for name in _SPEECH_PROMPT}
    builds_prompt = speech is not None and inputs.get("decoder_input_ids") is None
    if not builds_prompt and (names := [name for name, value in given.items() if value is not None]):
        raise DecodeError(f"`{names[0]}` builds a speech model's prompt, and only without `decoder_input_ids`.")
    if model.is_encoder_decoder and speech is None:
        inputs = _with_decoder_start(model, inputs, starts_by_row(model, options))
    state = init(
        model,
        **inputs,
        max_new_tokens=1 if builds_prompt else 0,  # the real budget may depend on the checked prompt's length
        seed=options.seed if options.do_sample else 0,  # a search that draws nothing leaves torch's generator alone
        eos_token_id=_eos(options),
        pad_token_id=options.pad_token_id,
        record=record_kinds(model, options.record or ())
        | {kind for kind in ("hidden_states", "attentions") if _outputs(options, kind)},
    )
    if builds_prompt and speech is not None:
        from fdecode.hf.generate.speech import speech_prompt

        earlier = as_integers([] if options.prompt_ids is None else options.prompt_ids, "prompt_ids", model.device)
        if earlier.ndim != 1:
            raise DecodeError(f"`prompt_ids` must be one row of ids, for all rows; got shape {list(earlier.shape)}.")
        settings = {**speech, **{name: value for name, value in given.items() if value is not None}}
        own = [state.ids, speech_prompt(model, state, settings)]
        tokens = torch.cat([earlier.expand(state.batch_size, -1), *own], dim=1)
        state = evolve(next_turn(state, tokens, max_new_tokens=0, whole=True), key=state.key)
    prompts = _prompt_for_output(model, state, inputs)
    return _with_budget(state, options, prompts.shape[1]), prompts


def speech_settings(
    model: Model, stored: GenerationConfig | None, given: GenerationConfig | None
) -> dict[str, object] | None:
    """All that the generation configs set, if they are those of a speech model whose prompt must be built."""
    configs = [vars(config) for config in (stored, given) if config]
    settings = {name: value for config in configs for name, value in config.items() if value is not None}
    if not model.is_encoder_decoder or "no_timestamps_token_id" not in settings:
        return None
    model_config = getattr(model.parts.module, "config", None)  # where older checkpoints keep this one
    return {"forced_decoder_ids": getattr(model_config, "forced_decoder_ids", None)} | settings


def starts_by_row(model: Model, options: Options) -> Int[Tensor, "rows"] | None:
    """The `decoder_start_token_id`, if there are several."""
    given = [] if options.decoder_start_token_id is None else options.decoder_start_token_id
    return starts if len(starts := as_integers(given, "decoder_start_token_id", model.device).flatten()) > 1 else None


def _for_all_rows(model: Model, inputs: ModelInputs) -> ModelInputs:
    """The inputs, with each that has one row repeated for the batch, as the model itself would broadcast it."""
    rows = {name: _rows_in(name, value) for name, value in inputs.items() if name not in model.signature.media}
    main = "input_ids" if model.parts.encoder is None else model.parts.encoder.main_input
    batch = max(rows.get(name) or 1 for name in (main, "inputs_embeds", "decoder_input_ids"))
    repeated = {}
    for name in (name for name, count in rows.items() if count == 1 < batch):
        row = as_tensor(inputs[name], name, model.device)
        row = torch.atleast_2d(row) if name.endswith(_BY_TOKEN) else row
        repeated[name] = row.expand(batch, *row.shape[1:])
    last = next(iter(tree_leaves(inputs.get("encoder_outputs"))), None)  # the encoder's last hidden state
    if isinstance(last, Tensor) and last.ndim == 3 and len(last) == 1 < batch:
        repeated["encoder_outputs"] = last.expand(batch, -1, -1)
    return inputs | repeated


def _rows_in(name: str, value: object) -> int | None:
    """How many rows an input has, if it is an array. A flat sequence with an entry for each token is one row."""
    is_by_token = name.endswith(_BY_TOKEN)
    if isinstance(value, Tensor | np.ndarray) and value.ndim:
        return 1 if is_by_token and value.ndim == 1 else len(value)
    if isinstance(value, list | tuple) and is_by_token and value:
        return len(value) if isinstance(value[0], Sized) else 1
    return None


def _eos(options: Options) -> Int[Tensor, "_"] | None:
    """A negative id is the usual way to have none."""
    criterion = by_option(options.stopping_criteria).get("eos_token_id")
    given = options.eos_token_id if criterion is None else criterion.eos_token_id
    return None if given is None else (ids := as_integers(given, "eos_token_id").flatten())[ids >= 0]


def _outputs(options: Options, kind: str) -> bool:
    return bool(options.return_dict_in_generate and getattr(options, f"output_{kind}"))


def _with_decoder_start(model: Model, inputs: ModelInputs, starts: Int[Tensor, "rows"] | None) -> ModelInputs:
    """As in transformers, a decoder prompt that lacks the start token gets it."""
    start = model.special_tokens.decoder_start if starts is None else starts[:, None]
    mask = inputs.get("decoder_attention_mask")
    if inputs.get("decoder_input_ids") is None or start is None:
        rows = _rows_in("input_ids", inputs.get("input_ids"))
        if starts is not None and rows not in (None, len(starts)):
            raise DecodeError(f"`decoder_start_token_id` has {len(starts)} ids, but there are {rows} rows.")
        return inputs if starts is None else inputs | {"decoder_input_ids": start}
    ids, present = as_token_rows(inputs["decoder_input_ids"], "decoder_input_ids", model.device)
    if starts is not None:  # before it calls `custom_generate`, transformers has repeated the rows for their samples
        if len(ids) % len(starts):
            raise DecodeError(f"`decoder_start_token_id` has {len(starts)} ids, but there are {len(ids)} rows.")
        start = start.repeat_interleave(len(ids) // len(starts), dim=0)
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
