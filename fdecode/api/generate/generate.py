"""The drop-in for transformers' `generate`. It only translates options into the public steps."""

from functools import partial
from typing import Any

from jaxtyping import Int
from torch import Tensor

from fdecode.api.generate.options import KNOWN, GenerationConfig, Options, resolve
from fdecode.api.generate.outputs import GenerateOutput, OutputCollector, sequences_of
from fdecode.api.generate.processing import build_processor, build_stop
from fdecode.api.generate.request import first_state
from fdecode.api.generate.searches import choose_search
from fdecode.api.generate.streaming import run_with_streamer
from fdecode.api.wrap import LogitsFn, pretrained_in, wrap
from fdecode.core.base.errors import check_names
from fdecode.core.base.torch_internals import is_sharded
from fdecode.core.forward.synced import is_synced
from fdecode.core.inputs.init import accepted_inputs
from fdecode.core.model.model import ModelInputs, amend
from fdecode.core.public import DecodeError, Model, synced, with_stop
from fdecode.extend import TensorLike
from fdecode.loops.run import run

_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def generate(
    model: Model | LogitsFn,
    inputs: TensorLike | None = None,
    generation_config: GenerationConfig | None = None,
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
        **arguments: Options, which override both, and the model's other inputs.

    Returns:
        The prompts as they were given, then the new tokens. With `return_dict_in_generate`, an object that holds those
        as `sequences`, what the `output_*` options ask for, and the last `state`.
    """
    model = wrap(model)
    stored = getattr(pretrained_in(model.parts.module), "generation_config", None)
    model_inputs = _model_inputs(model, inputs, arguments)
    given = {name: arguments[name] for name in KNOWN & arguments.keys()}
    options = resolve(_configured(stored, generation_config), given)
    starts = {"bos": options.bos_token_id, "decoder_start": options.decoder_start_token_id}
    model = amend(model, special_tokens=model.special_tokens.override(model.device, **starts))
    if not _must_sync(model, options):
        return _decode(model, model_inputs, options, stored)
    drafts = [] if options.assistant_model is None else [wrap(options.assistant_model)]
    with synced([model, *drafts]) as (shared, *drafts):
        options.assistant_model = drafts[0] if drafts else None
        return _decode(shared, model_inputs, options, stored)


def _must_sync(model: Model, options: Options) -> bool:
    """As in transformers, a model that FSDP has sharded is synced by default."""
    sharded = is_sharded(model.parts.module)
    return bool(sharded if options.synced_gpus is None else options.synced_gpus) and not is_synced(model)


def _decode(
    model: Model, inputs: ModelInputs, options: Options, stored: GenerationConfig | None
) -> Int[Tensor, "batch length"] | GenerateOutput:
    state, prompts = first_state(model, inputs, options, stored)
    outputs = OutputCollector(build_processor(options, state, prompts.shape[1]), options)
    state = with_stop(state, build_stop(options, prompts.shape[1], outputs.scores))
    process = outputs if options.return_dict_in_generate else outputs.process
    step, search = choose_search(model, state, options)
    loop = run if options.streamer is None else partial(run_with_streamer, streamer=options.streamer, prompts=prompts)
    search = loop(partial(step, model, process=process), search)
    return outputs.output(prompts, search) if options.return_dict_in_generate else sequences_of(prompts, search.state)


def _model_inputs(model: Model, main: TensorLike | None, arguments: dict[str, object]) -> ModelInputs:
    inputs = {name: value for name, value in arguments.items() if name not in KNOWN and value is not None}
    check_names(inputs, accepted_inputs(model) | KNOWN)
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
