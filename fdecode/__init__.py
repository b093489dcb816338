"""Decode tokens from PyTorch models with pure functions."""

from fdecode.core.base import shape_checks as _shape_checks  # noqa: F401 (first, to see the other modules load)

# isort: split
from fdecode import extend
from fdecode.api.generate.generate import generate
from fdecode.api.generate.hook import custom_generate
from fdecode.api.optimize import optimize
from fdecode.api.saving.state_file import load_state, save_state
from fdecode.api.wrap import wrap
from fdecode.core.public import (
    DecodeError,
    Finish,
    Model,
    Signature,
    SpecialTokens,
    State,
    Stop,
    append,
    completions,
    concat_rows,
    forward,
    forward_each,
    greedy,
    init,
    last_tokens,
    next_turn,
    noise,
    reseed,
    resize_mask,
    resize_token_type_ids,
    rewind,
    sample,
    select_rows,
    synced,
    token_logprobs,
    with_extras,
    with_logits,
    with_stop,
    without_cache,
)
from fdecode.loops.continuous import run_continuous
from fdecode.loops.run import iterate, run
from fdecode.loops.stream import stream
from fdecode.processors.bans import bad_words_ids, logit_bias, prefix_allowed_tokens_fn, sequence_bias, suppress_tokens
from fdecode.processors.compose import Processor, chain
from fdecode.processors.cutoffs import epsilon_cutoff, eta_cutoff, min_p, mirostat, top_n_sigma, xtc
from fdecode.processors.grammar import choice, json_schema, lark, regex
from fdecode.processors.lengths import (
    exponential_decay_length_penalty,
    forced_bos_token_id,
    forced_eos_token_id,
    min_length,
    min_new_tokens,
)
from fdecode.processors.repetition import (
    dry,
    encoder_no_repeat_ngram_size,
    encoder_repetition_penalty,
    frequency_penalty,
    no_repeat_ngram_size,
    presence_penalty,
    repetition_penalty,
)
from fdecode.processors.stops import any_of, stop_sequences, stop_strings
from fdecode.processors.truncation import temperature, top_k, top_p, typical_p
from fdecode.steps.assisted.lookup import prompt_lookup
from fdecode.steps.assisted.models import draft_model
from fdecode.steps.assisted.protocol import Drafter, DraftRequest
from fdecode.steps.assisted.step import AssistedState, assisted_init, assisted_step
from fdecode.steps.beams.init import beam_init, beam_sample_init, constrained_beam_init, group_beam_init
from fdecode.steps.beams.state import BeamState
from fdecode.steps.beams.step import beam_step
from fdecode.steps.contrastive import ContrastiveState, contrastive_init, contrastive_step
from fdecode.steps.simple import greedy_step, sample_step

__all__ = [
    "AssistedState",
    "BeamState",
    "ContrastiveState",
    "DecodeError",
    "DraftRequest",
    "Drafter",
    "Finish",
    "Model",
    "Processor",
    "Signature",
    "SpecialTokens",
    "State",
    "Stop",
    "any_of",
    "append",
    "assisted_init",
    "assisted_step",
    "bad_words_ids",
    "beam_init",
    "beam_sample_init",
    "beam_step",
    "chain",
    "choice",
    "completions",
    "concat_rows",
    "constrained_beam_init",
    "contrastive_init",
    "contrastive_step",
    "custom_generate",
    "draft_model",
    "dry",
    "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty",
    "epsilon_cutoff",
    "eta_cutoff",
    "exponential_decay_length_penalty",
    "extend",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "forward",
    "forward_each",
    "frequency_penalty",
    "generate",
    "greedy",
    "greedy_step",
    "group_beam_init",
    "init",
    "iterate",
    "json_schema",
    "lark",
    "last_tokens",
    "load_state",
    "logit_bias",
    "min_length",
    "min_new_tokens",
    "min_p",
    "mirostat",
    "next_turn",
    "no_repeat_ngram_size",
    "noise",
    "optimize",
    "prefix_allowed_tokens_fn",
    "presence_penalty",
    "prompt_lookup",
    "regex",
    "repetition_penalty",
    "reseed",
    "resize_mask",
    "resize_token_type_ids",
    "rewind",
    "run",
    "run_continuous",
    "sample",
    "sample_step",
    "save_state",
    "select_rows",
    "sequence_bias",
    "stop_sequences",
    "stop_strings",
    "stream",
    "suppress_tokens",
    "synced",
    "temperature",
    "token_logprobs",
    "top_k",
    "top_n_sigma",
    "top_p",
    "typical_p",
    "with_extras",
    "with_logits",
    "with_stop",
    "without_cache",
    "wrap",
    "xtc",
]


def __getattr__(name: str) -> object:
    if name != "hf":
        raise AttributeError(f"module 'fdecode' has no attribute {name!r}")
    import fdecode.hf

    return fdecode.hf
