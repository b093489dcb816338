"""The drop-in for transformers' `generate`. It only translates options into the public steps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from fdecode.api.options import KNOWN, Options, resolve
from fdecode.api.outputs import Trace, sequences_of
from fdecode.api.processing import build_processor, build_stop
from fdecode.api.request import first_state
from fdecode.api.searches import choose_search
from fdecode.api.streaming import run_with_streamer
from fdecode.api.wrap import pretrained_in, wrap
from fdecode.core.convert import TensorLike
from fdecode.core.errors import DecodeError
from fdecode.core.model import Model, amend
from fdecode.core.start import accepted_inputs, check_names
from fdecode.core.tree import evolve
from fdecode.loops.run import run
from fdecode.loops.synced import is_synced, synced

_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def generate(
    model: Model | Callable[..., Any], inputs: TensorLike = None, generation_config: Any = None, **arguments: Any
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
    stored = getattr(pretrained_in(model.anatomy.module), "generation_config", None)
    model_inputs = _model_inputs(model, inputs, arguments)
    options = resolve(
        _configured(stored, generation_config), {name: arguments[name] for name in KNOWN & arguments.keys()}
    )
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
    sharded = getattr(model.anatomy.module, "_is_fsdp_managed_module", False)
    return bool(sharded if options.synced_gpus is None else options.synced_gpus) and not is_synced(model)


def _decode(model: Model, inputs: dict[str, Any], options: Options, stored: Any) -> Any:
    state, shown = first_state(model, inputs, options, stored)
    trace = Trace(build_processor(options, state, shown.shape[1]), options)
    state = evolve(state, stop=build_stop(options, shown.shape[1], trace.scores))
    process = trace if options.return_dict_in_generate else trace.process
    step, search = choose_search(model, state, options)
    loop = run if options.streamer is None else partial(run_with_streamer, streamer=options.streamer, shown=shown)
    search = loop(partial(step, model, process=process), search)
    return trace.output(shown, search) if options.return_dict_in_generate else sequences_of(shown, search.state)


def _model_inputs(model: Model, main: TensorLike, arguments: dict[str, Any]) -> dict[str, Any]:
    inputs = {name: value for name, value in arguments.items() if name not in KNOWN and value is not None}
    check_names(inputs, accepted_inputs(model) | KNOWN)
    name = "input_ids" if model.anatomy.encoder is None else model.anatomy.encoder.main_input
    if main is not None and name in inputs:
        raise DecodeError(f"`{name}` was given twice: by name, and as the first argument after the model.")
    return inputs if main is None else inputs | {name: main}


def _configured(stored: Any, given: Any) -> dict[str, Any]:
    if stored is None and given is None:
        return {}
    from fdecode.hf.config import set_fields

    # The `Model` already has the stored special tokens.
    own = {} if stored is None else {k: v for k, v in set_fields(stored).items() if k not in _SPECIAL_TOKENS}
    return own if given is None else own | set_fields(given)
