"""Translate the options of `generate` into a processor and a stop."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import torch

from fdecode.api.generate.options import Options, by_option, is_set
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.torch_internals import PyTree
from fdecode.core.public import DecodeError, State, Stop, rowwise
from fdecode.extend import TensorLike, as_integers, eos_mask
from fdecode.processors import bans, cutoffs, lengths, repetition, truncation
from fdecode.processors.bans import AllowedFn
from fdecode.processors.compose import Processor, chain
from fdecode.processors.rule import Logits
from fdecode.processors.stops import any_of, stop_strings

# Each option's builder, and the value at which it does nothing. In transformers' order.
_Table: TypeAlias = dict[str, tuple[Callable[..., Processor], float | None]]
SAMPLING_OPTIONS: _Table = {
    "temperature": (truncation.temperature, 1),
    "top_k": (truncation.top_k, 0),
    "top_p": (truncation.top_p, 1),
    "min_p": (cutoffs.min_p, 0),
    "typical_p": (truncation.typical_p, 1),
    "epsilon_cutoff": (cutoffs.epsilon_cutoff, 0),
    "eta_cutoff": (cutoffs.eta_cutoff, 0),
}


def build_processor(options: Options, state: State, prompt_width: int) -> Processor | None:
    """The processors that the options ask for. `state` has one row for each prompt."""
    table, others = _constraints(options, state), list(options.logits_processor)
    for name, own in by_option(others).items():
        if name in table and is_set(getattr(options, name), table[name][1]):
            table[name] = lambda _, own=own: _adapted([own], prompt_width), table[name][1]
            others.remove(own)
    processors = [*_built(options, table), *([_adapted(others, prompt_width)] if others else [])]
    if options.do_sample:
        processors += _built(options, SAMPLING_OPTIONS)
    if options.renormalize_logits:
        processors.append(rowwise(lambda logits, _: logits.log_softmax(-1)))
    return chain(*processors) if processors else None


def _adapted(processors: list[Any], prompt_width: int) -> Processor:
    from fdecode.hf.generate.adapters import batch_processor

    return batch_processor(processors, prompt_width)


def _built(options: Options, table: _Table) -> Iterator[Processor]:
    for name, (build, neutral) in table.items():
        if is_set(value := getattr(options, name), neutral):
            yield build(value)


def _constraints(options: Options, state: State) -> _Table:
    """As `SAMPLING_OPTIONS`, for the options that apply to every search."""
    return {
        "sequence_bias": (bans.sequence_bias, None),
        "encoder_repetition_penalty": (repetition.encoder_repetition_penalty, 1),
        "repetition_penalty": (repetition.repetition_penalty, 1),
        "no_repeat_ngram_size": (repetition.no_repeat_ngram_size, 0),
        "encoder_no_repeat_ngram_size": (repetition.encoder_no_repeat_ngram_size, 0),
        "bad_words_ids": (partial(_bad_words, state), None),
        # As in transformers, `min_new_tokens` replaces `min_length`.
        **({"min_length": (lengths.min_length, 0)} if options.min_new_tokens is None else {}),
        "min_new_tokens": (lengths.min_new_tokens, 0),
        "prefix_allowed_tokens_fn": (partial(_allowed_by_prompt, state.batch_size), None),
        "forced_bos_token_id": (lengths.forced_bos_token_id, None),
        "forced_eos_token_id": (lengths.forced_eos_token_id, None),
        "remove_invalid_values": (lambda _: rowwise(lambda logits, _: logits.nan_to_num()), 0),
        "exponential_decay_length_penalty": (_exponential_decay, None),
        "suppress_tokens": (partial(_suppress, state, False), None),
        "begin_suppress_tokens": (partial(_suppress_first_free_token, state, options), None),
    }


def _bad_words(state: State, words: TensorLike) -> Processor:
    """As in transformers, an eos is never a bad word."""
    endings = [[token] for token in eos_mask(state).nonzero().flatten().tolist()]
    return bans.bad_words_ids([word for word in words if word not in endings] if isinstance(words, list) else words)


def _allowed_by_prompt(prompts: int, allowed: AllowedFn) -> Processor:
    """transformers passes the index of the prompt, not that of its beam or sample."""

    def process(logits: Logits, state: State) -> Logits:
        copies = state.batch_size // prompts
        return bans.prefix_allowed_tokens_fn(lambda row, tokens: allowed(row // copies, tokens))(logits, state)

    return process


def _exponential_decay(setting: object) -> Processor:
    if not isinstance(setting, list | tuple) or len(setting) != 2:
        raise DecodeError(f"`exponential_decay_length_penalty` must be (start, factor), got {setting!r}.")
    return lengths.exponential_decay_length_penalty(*setting)


def _suppress(state: State, at_start: bool, ids: TensorLike) -> Processor:
    ids = as_integers(ids, "suppress_tokens")
    # Stored configs name ids that a smaller vocabulary lacks, and those cannot be chosen anyway.
    return bans.suppress_tokens(ids[ids < state.vocab_size], at_start=at_start)


def _suppress_first_free_token(state: State, options: Options, ids: TensorLike) -> Processor:
    suppress = _suppress(state, True, ids)
    if options.forced_bos_token_id is None:
        return suppress
    # A forced bos, which follows a prompt of one token, does not count as the start.
    return rowwise(
        lambda logits, now: suppress(logits, evolve(now, new_length=now.new_length - (now.prompt.length == 1).long()))
    )


def build_stop(options: Options, prompt_width: int, scores: Callable[[], PyTree]) -> Stop | None:
    stops, replaced = [], by_option(options.stopping_criteria)
    if options.stop_strings is not None and "stop_strings" not in replaced:
        if options.tokenizer is None:
            raise DecodeError("`stop_strings` needs the model's `tokenizer` as well.")
        stops.append(stop_strings(options.stop_strings, options.tokenizer))
    if options.max_time is not None and "max_time" not in replaced:
        if not isinstance(options.max_time, int | float) or not options.max_time >= 0:
            raise DecodeError(f"`max_time` must be a number of seconds, got {options.max_time!r}.")
        deadline = time.monotonic() + options.max_time
        stops.append(lambda state: torch.full_like(state.finished, time.monotonic() > deadline))
    in_state = [replaced[name] for name in ("max_length", "eos_token_id") if name in replaced]
    if criteria := [each for each in options.stopping_criteria if each not in in_state]:
        from fdecode.hf.generate.adapters import batch_stop

        stops.append(batch_stop(criteria, prompt_width, scores))
    return any_of(*stops) if stops else None
