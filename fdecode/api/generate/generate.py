"""The drop-in for transformers' `generate`. It only translates options into the public steps."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from fdecode.api.generate.options import BY_POSITION, CHANGE_SHORT_SPEECH, KNOWN, GenerationConfig, Options, resolve
from fdecode.api.generate.outputs import OutputCollector, sequences_of
from fdecode.api.generate.processing import build_processor, build_stop
from fdecode.api.generate.request import first_state, speech_settings, starts_by_row
from fdecode.api.generate.searches import choose_search
from fdecode.api.generate.streaming import ending, run_with_streamer
from fdecode.api.heads import is_head
from fdecode.api.heal import with_healed_prompts
from fdecode.api.wrap import LogitsFn, pretrained_in, wrap
from fdecode.core.base.torch_internals import PyTree, is_sharded
from fdecode.core.forward.synced import is_synced
from fdecode.core.inputs.init import check_inputs
from fdecode.core.model.model import ModelInputs, amend, leaves_of
from fdecode.core.public import DecodeError, Model, SpecialTokens, State, last_tokens, synced, with_stop
from fdecode.extend import TensorLike
from fdecode.loops.run import run
from fdecode.steps.simple import greedy_step

_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def generate(
    model: Model | LogitsFn,
    inputs: TensorLike | None = None,
    generation_config: GenerationConfig | None = None,
    *ordered: object,
    **arguments: object,
) -> Any:
    """Decode with the arguments, defaults and output shapes of transformers' `generate`, and a `seed`.

    An option that would change the result and is not implemented is an error.

    >>> fd.generate(counter, [[1, 2]], max_new_tokens=3).tolist()
    [[1, 2, 3, 4, 5]]

    Args:
        model: A `Model`, or anything that `wrap` takes.
        inputs: The model's main input: mostly `input_ids`, and for speech `input_features`.
        generation_config: Settings that override the model's own generation config.
        *ordered: What transformers takes next by position: `logits_processor`, `stopping_criteria` and so on.
        **arguments: Options, which override both, and the model's other inputs.

    Returns:
        The prompts as they were given, then the new tokens. With `return_dict_in_generate`, a `ModelOutput` with those
        as `sequences`, what the `output_*` options ask for, and the last `state`.
    """
    if len(ordered) > len(BY_POSITION):
        raise DecodeError(f"`generate` takes at most {3 + len(BY_POSITION)} arguments by position. Name the others.")
    for name, value in zip(BY_POSITION, ordered, strict=False):
        if value is not None and arguments.get(name) is not None:
            raise DecodeError(f"`{name}` was given twice: by name, and by position.")
        arguments[name] = arguments.get(name) if value is None else value
    with ending(arguments.get("streamer")):
        return _generate(wrap(model), inputs, generation_config, arguments)


def _generate(
    model: Model, inputs: TensorLike | None, config: GenerationConfig | None, arguments: dict[str, object]
) -> Int[Tensor, "batch length"] | Mapping[str, PyTree]:
    stored, model_inputs = _stored_config(leaves_of(model)[0]), _model_inputs(model, inputs, arguments)
    given = {name: arguments[name] for name in KNOWN & arguments.keys()}
    configured = _configured(stored, config)
    if (speech := speech_settings(model, stored, config)) is not None:
        given |= _speech_sampling(given.get("temperature"))
        configured |= {name: speech[name] for name in speech.keys() & CHANGE_SHORT_SPEECH.keys()}
        speech |= {name: given[name] for name in given.keys() & {"forced_decoder_ids"}}  # a None clears it
    options = resolve(configured, given)
    model = amend(model, special_tokens=_special_tokens(model, options, drops_pad=given.get("pad_token_id", 0) is None))
    if not _must_sync(model, options):
        return _decode(model, model_inputs, options, speech)
    assistant = options.assistant_model
    drafts = [] if assistant is None or is_head(assistant) else [wrap(assistant)]
    with synced([model, *drafts]) as (shared, *drafts):
        options.assistant_model = drafts[0] if drafts else assistant
        return _decode(shared, model_inputs, options, speech)


def _must_sync(model: Model, options: Options) -> bool:
    """As in transformers, a model that FSDP or ZeRO-3 has sharded is synced by default."""
    wanted = options.synced_gpus
    if wanted is None and torch.distributed.is_available() and torch.distributed.is_initialized():
        wanted = any(is_sharded(each.parts.module) or _uses_zero3(each) for each in leaves_of(model))
    return bool(wanted) and not is_synced(model)


def _uses_zero3(model: Model) -> bool:
    if pretrained_in(model.parts.module) is None:
        return False
    from fdecode.hf.generate.config import uses_zero3

    return uses_zero3()


def _stored_config(model: Model) -> Any:
    if pretrained_in(model.parts.module) is None:
        return None
    from fdecode.hf.wrappers import generation_config_of

    return generation_config_of(model.parts.module)


def _speech_sampling(temperature: object) -> dict[str, object]:
    """Whisper's own `generate` samples if its temperature is above 0. Of several, the others are for fallbacks."""
    temperature = temperature[0] if isinstance(temperature, list | tuple) and temperature else temperature
    if not isinstance(temperature, int | float):
        return {}
    if temperature == 0:
        return {"temperature": None, "do_sample": False}
    return {"temperature": temperature, "do_sample": True, "num_beams": 1}


def _special_tokens(model: Model, options: Options, *, drops_pad: bool) -> SpecialTokens:
    """As in transformers, `pad_token_id=None` takes the model's pad id away, and the first eos then pads."""
    own = model.special_tokens
    own = SpecialTokens(bos=own.bos, eos=own.eos, decoder_start=own.decoder_start) if drops_pad else own
    start = None if starts_by_row(model, options) is not None else options.decoder_start_token_id
    return own.override(model.device, bos=options.bos_token_id, decoder_start=start)


def _decode(
    model: Model, inputs: ModelInputs, options: Options, speech: Mapping[str, object] | None
) -> Int[Tensor, "batch length"] | Mapping[str, PyTree]:
    state, prompts = first_state(model, inputs, options, speech)
    if options.token_healing:
        state, prompts = _healed(model, state, prompts, options)
    outputs = OutputCollector(build_processor(options, state, prompts.shape[1]), options)
    state = with_stop(state, build_stop(options, prompts.shape[1], outputs.scores))
    process = outputs if options.return_dict_in_generate else outputs.process
    step, search = choose_search(model, state, options)
    loop = run if options.streamer is None else partial(run_with_streamer, streamer=options.streamer, prompts=prompts)
    search = loop(partial(step, model, process=process), search)
    return outputs.output(prompts, search) if options.return_dict_in_generate else sequences_of(prompts, search.state)


def _healed(
    model: Model, state: State, prompts: Int[Tensor, "batch width"], options: Options
) -> tuple[State, Int[Tensor, "batch width"]]:
    """As in transformers, the likeliest token that fits becomes part of the prompt, before any search begins."""
    if options.tokenizer is None:
        raise DecodeError("`token_healing` needs the model's `tokenizer`.")
    healed = with_healed_prompts(state, partial(greedy_step, model), options.tokenizer)
    old, new = last_tokens(state, 1), last_tokens(healed, 1)
    is_same = prompts == old  # padding may follow a row's last token
    return healed, new.where(is_same & (is_same.cumsum(1) == is_same.sum(1, keepdim=True)), prompts)


def _model_inputs(model: Model, main: TensorLike | None, arguments: dict[str, object]) -> ModelInputs:
    inputs = {name: value for name, value in arguments.items() if name not in KNOWN and value is not None}
    check_inputs(model, inputs, KNOWN)
    name = "input_ids" if model.parts.encoder is None else model.parts.encoder.main_input
    if main is not None and name in inputs:
        raise DecodeError(f"`{name}` was given twice: by name, and as the first argument after the model.")
    return inputs if main is None else inputs | {name: main}


def _configured(stored: object, given: object) -> dict[str, object]:
    if stored is None and given is None:
        return {}
    from fdecode.hf.generate.config import set_fields

    # The `Model` already has the stored special tokens.
    own = {} if stored is None else {k: v for k, v in set_fields(stored).items() if k not in _SPECIAL_TOKENS}
    return own if given is None else own | set_fields(given)
