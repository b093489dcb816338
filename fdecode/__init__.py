"""Decode tokens from PyTorch models with pure functions."""

from fdecode.core.base import shape_checks as _shape_checks  # noqa: F401 (first, to see the other modules load)

# isort: split
from fdecode import extend, testing
from fdecode.api.explain import Explanation, explain
from fdecode.api.generate.generate import generate
from fdecode.api.generate.hook import custom_generate
from fdecode.api.heads import draft_head
from fdecode.api.heal import heal
from fdecode.api.optimize import optimize, quantize, refresh
from fdecode.api.saving.state_file import load_state, save_state
from fdecode.api.wrap import wrap
from fdecode.chat.chat import Chat
from fdecode.core.public import *
from fdecode.display.show import Tree, show
from fdecode.loops.continuous import run_continuous
from fdecode.loops.engine import Engine
from fdecode.loops.run import iterate, run
from fdecode.loops.stream import stream, texts
from fdecode.processors.bans import bad_words_ids, logit_bias, prefix_allowed_tokens_fn, sequence_bias, suppress_tokens
from fdecode.processors.compose import Processor, chain
from fdecode.processors.cutoffs import epsilon_cutoff, eta_cutoff, min_p, mirostat, top_n_sigma, xtc
from fdecode.processors.grammars.builders import choice, json_schema, lark, regex
from fdecode.processors.lengths import (
    exponential_decay_length_penalty,
    forced_bos_token_id,
    forced_eos_token_id,
    min_length,
    min_new_tokens,
)
from fdecode.processors.markers import after, before, thinking_budget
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
from fdecode.processors.tracks import entropy, top_logprobs
from fdecode.processors.truncation import temperature, top_k, top_p, typical_p
from fdecode.steps.assisted.forced import forced_tokens
from fdecode.steps.assisted.lookup import prompt_lookup
from fdecode.steps.assisted.models import draft_model
from fdecode.steps.assisted.protocol import Drafter, DraftRequest
from fdecode.steps.assisted.state import AssistedState, assisted_init
from fdecode.steps.assisted.step import assisted_step
from fdecode.steps.assisted.suffixes import suffix_lookup
from fdecode.steps.beams.init import beam_init, beam_sample_init, constrained_beam_init, group_beam_init
from fdecode.steps.beams.state import BeamState
from fdecode.steps.beams.step import beam_step
from fdecode.steps.contrastive import ContrastiveState, contrastive_init, contrastive_step
from fdecode.steps.simple import greedy_step, sample_step

__version__ = "0.2.0"

__all__ = [  # noqa: RUF022
    # Models
    "Model", "Signature", "SpecialTokens", "wrap", "optimize", "quantize", "refresh", "combine", "synced",
    "explain", "Explanation",
    # States, and the functions over them
    "State", "Finish", "init", "forward", "forward_each", "forward_all", "append", "insert", "rewind",
    "select_rows", "concat_rows", "next_turn", "with_extras", "with_stop", "with_budget", "with_logits",
    "with_cache", "without_cache", "keep_cache",
    "completions", "last_tokens", "map_tokens", "TokenSlice", "token_logprobs", "prompt_logprobs", "score",
    "greedy", "sample", "noise", "reseed", "resize_mask", "resize_token_type_ids", "save_state", "load_state",
    # Processors
    "Processor", "chain", "temperature", "top_k", "top_p", "typical_p", "min_p", "epsilon_cutoff", "eta_cutoff",
    "top_n_sigma", "xtc", "mirostat", "repetition_penalty", "encoder_repetition_penalty", "presence_penalty",
    "frequency_penalty", "dry", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_new_tokens", "min_length",
    "forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "suppress_tokens",
    "bad_words_ids", "logit_bias", "sequence_bias", "prefix_allowed_tokens_fn", "json_schema", "regex", "choice",
    "lark", "after", "before", "thinking_budget",
    # Tracks
    "entropy", "top_logprobs",
    # Stops
    "Stop", "any_of", "stop_sequences", "stop_strings",
    # Steps and searches
    "greedy_step", "sample_step", "BeamState", "beam_init", "beam_sample_init", "group_beam_init",
    "constrained_beam_init", "beam_step", "ContrastiveState", "contrastive_init", "contrastive_step", "AssistedState",
    "assisted_init", "assisted_step", "Drafter", "DraftRequest", "draft_model", "prompt_lookup", "suffix_lookup",
    "draft_head", "forced_tokens",
    # Chats, and the ends of prompts
    "Chat", "heal",
    # Looking at states
    "show", "Tree",
    # Loops, and the rest
    "run", "iterate", "stream", "texts", "run_continuous", "Engine", "rowwise", "generate", "custom_generate",
    "DecodeError", "extend", "testing",
]  # fmt: skip


def __getattr__(name: str) -> object:
    if name != "hf":
        raise AttributeError(f"module 'fdecode' has no attribute {name!r}")
    import fdecode.hf

    return fdecode.hf
