"""Translate the options of `generate` into a step and the state that it starts from."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from fdecode.api.generate.options import Options, is_set, kinds_of_draft, positive_integer
from fdecode.api.heads import draft_head, is_head, own_head
from fdecode.api.wrap import wrap
from fdecode.core.public import DecodeError, Model, State, forward
from fdecode.loops.decoding import Decoding
from fdecode.steps.assisted.forced import reads_target
from fdecode.steps.assisted.lookup import prompt_lookup
from fdecode.steps.assisted.models import draft_model
from fdecode.steps.assisted.protocol import Drafter
from fdecode.steps.assisted.state import AssistedState, assisted_init
from fdecode.steps.assisted.step import assisted_step
from fdecode.steps.beams.init import beam_init, beam_sample_init, constrained_beam_init, group_beam_init
from fdecode.steps.beams.state import BeamState
from fdecode.steps.beams.step import beam_step
from fdecode.steps.candidates import check_copies, repeated
from fdecode.steps.contrastive import contrastive_init, contrastive_step
from fdecode.steps.simple import greedy_step, sample_step


def choose_search(model: Model, state: State, options: Options) -> tuple[Callable[..., Decoding], Decoding]:
    """The step, which still needs the model and `process`, and its first state."""
    beams, copies = positive_integer(options, "num_beams"), positive_integer(options, "num_return_sequences")
    variants = {
        "do_sample": options.do_sample,
        "num_beam_groups": positive_integer(options, "num_beam_groups") > 1,
        "force_words_ids": options.force_words_ids is not None,
        "penalty_alpha": is_set(options.penalty_alpha, 0),
    }
    asked = [name for name, on in variants.items() if on]
    if len(asked) > 1 or (beams > 1 and asked == ["penalty_alpha"]):
        raise DecodeError(f"`{asked[0]}` and `{[*asked, 'num_beams'][1]}` ask for different searches. Choose one.")
    drafter = _drafter(model, options)
    if drafter is not None and (beams > 1 or asked not in ([], ["do_sample"])):
        raise DecodeError("Drafts serve greedy decoding and sampling, not other searches. Leave out one or the other.")
    low_memory = bool(options.low_memory)
    if options.prefill_chunk_size is not None and model.signature.cache_keyword:
        if reads_target(drafter):
            raise DecodeError(
                "A head must see the prompt run, in chunks of the usual size. Leave out `prefill_chunk_size`."
            )
        state = forward(model, state, chunk=positive_integer(options, "prefill_chunk_size"))
    if beams > 1:
        return partial(beam_step, low_memory=low_memory), _beams(state, options, beams, copies)
    if asked in (["num_beam_groups"], ["force_words_ids"]):
        raise DecodeError(f"`{asked[0]}` needs `num_beams` above 1.")
    if copies > 1 and not options.do_sample:
        raise DecodeError("`num_return_sequences` above 1 needs `do_sample` or `num_beams`, or all rows are equal.")
    if asked == ["penalty_alpha"]:
        search = contrastive_init(state, penalty_alpha=options.penalty_alpha, top_k=options.top_k)
        return partial(contrastive_step, low_memory=low_memory), search
    check_copies("num_return_sequences", copies, state)
    if copies > 1:  # a prompt runs once for all its samples, and a head must see it run
        state = repeated(state if reads_target(drafter) else forward(model, state), copies)
    if drafter is not None:
        return partial(assisted_step, do_sample=bool(options.do_sample)), _assisted(state, drafter, options)
    return sample_step if options.do_sample else greedy_step, state


def _drafter(model: Model, options: Options) -> Drafter | None:
    kinds, assistant = kinds_of_draft(options), options.assistant_model
    if len(kinds) > 1:
        raise DecodeError(f"`{kinds[0]}` and `{kinds[1]}` are two kinds of draft. Choose one.")
    if options.speculation_type not in (None, "dflash"):
        raise DecodeError(f'`speculation_type` must be "dflash" or None, got {options.speculation_type!r:.60}.')
    if isinstance(assistant, str | os.PathLike) or (
        hasattr(assistant, "cost") and not isinstance(assistant, nn.Module)
    ):
        raise DecodeError(
            f"`assistant_model` must be a module or an `fd.Model`, got a {type(assistant).__name__}. Give a drafter, "
            "such as `fd.draft_head(folder)`, to `fd.assisted_init`."
        )
    if is_head(assistant):
        return draft_head(assistant)
    if options.speculation_type is not None and assistant is not None:
        raise DecodeError('With `speculation_type="dflash"`, `assistant_model` must be the module of a DFlash head.')
    if assistant is not None:
        both = {"tokenizer": options.tokenizer, "draft_tokenizer": options.assistant_tokenizer}
        return draft_model(wrap(assistant), **{} if options.assistant_tokenizer is None else both)
    if options.use_mtp:
        return own_head(model)
    return prompt_lookup(positive_integer(options, "max_matching_ngram_size", 6)) if kinds else None


def _assisted(state: State, drafter: Drafter, options: Options) -> AssistedState:
    if state.record.keeps_activations:
        raise DecodeError("`output_attentions` and `output_hidden_states` cannot be given by step with drafts.")
    name = "num_assistant_tokens" if options.prompt_lookup_num_tokens is None else "prompt_lookup_num_tokens"
    adaptive = options.num_assistant_tokens_schedule != "constant"
    if getattr(options, name) is None:
        return assisted_init(state, drafter, adaptive=adaptive)
    count = positive_integer(options, name)
    return assisted_init(state, drafter, draft_tokens=count, max_draft_tokens=count, adaptive=adaptive)


def _beams(state: State, options: Options, beams: int, copies: int) -> BeamState:
    penalty = 1.0 if options.length_penalty is None else options.length_penalty
    settings: dict[str, Any] = {"num_return_sequences": copies, "length_penalty": penalty}
    if options.do_sample:
        return beam_sample_init(state, beams, **settings)
    settings["early_stopping"] = options.early_stopping or False
    if options.force_words_ids is not None:
        return constrained_beam_init(state, beams, options.force_words_ids, **settings)
    if is_set(options.num_beam_groups, 1):
        return group_beam_init(state, beams, options.num_beam_groups, options.diversity_penalty or 0.0, **settings)
    return beam_init(state, beams, **settings)
