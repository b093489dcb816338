"""The options of transformers' `generate`: which are honoured, which cannot matter, and which are refused."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from fdecode.core.errors import DecodeError


@dataclass(frozen=True, kw_only=True)
class Options:
    """The honoured options, with transformers' defaults. Each is checked by the function that it is passed to."""

    max_new_tokens: Any = None
    max_length: Any = None
    min_new_tokens: Any = None
    do_sample: Any = False
    num_return_sequences: Any = 1
    seed: Any = None
    temperature: Any = 1.0
    top_k: Any = 50
    top_p: Any = 1.0
    suppress_tokens: Any = None
    begin_suppress_tokens: Any = None
    bos_token_id: Any = None
    eos_token_id: Any = None
    pad_token_id: Any = None
    decoder_start_token_id: Any = None
    language: Any = None
    task: Any = None
    return_dict_in_generate: Any = False
    output_scores: Any = False
    output_logits: Any = False
    output_attentions: Any = False
    output_hidden_states: Any = False


HONOURED = frozenset(field.name for field in dataclasses.fields(Options))

# These choose how transformers computes a result, or tune a search that another, refused, option turns on.
WITHOUT_EFFECT = frozenset(
    {
        *("use_cache", "cache_config", "max_cache_len", "prefill_chunk_size", "compile_config", "disable_compile"),
        *("continuous_batching_config", "low_memory", "length_penalty", "early_stopping", "diversity_penalty"),
        *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("max_matching_ngram_size", "assistant_lookbehind", "target_lookbehind", "tokenizer", "assistant_tokenizer"),
    }
)

# Each is refused unless it is None or has one of these values, with which it changes nothing.
REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "guidance_scale", "typical_p"), (1,)),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), (0,)),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff"), (0,)),
    **dict.fromkeys(("renormalize_logits", "remove_invalid_values", "token_healing", "use_mtp"), (False,)),
    **dict.fromkeys(("is_assistant", "synced_gpus", "return_timestamps", "trust_remote_code"), (False,)),
    **dict.fromkeys(("logits_processor", "stopping_criteria"), ([],)),
    **dict.fromkeys(("max_time", "stop_strings", "top_h", "bad_words_ids", "sequence_bias", "streamer"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), ()),
    **dict.fromkeys(("watermarking_config", "dola_layers", "constraints", "force_words_ids"), ()),
    **dict.fromkeys(("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit"), ()),
    **dict.fromkeys(("assistant_ensemble_weight", "speculation_type", "prefix_allowed_tokens_fn"), ()),
    **dict.fromkeys(("negative_prompt_ids", "negative_prompt_attention_mask", "custom_generate"), ()),
    **dict.fromkeys(("cache", "past_key_values"), ()),
    "cache_implementation": (  # all but the quantised one, which changes the logits
        *("dynamic", "static", "offloaded", "offloaded_static", "hybrid", "sliding_window", "hybrid_chunked"),
        *("offloaded_hybrid", "offloaded_hybrid_chunked"),
    ),
}

KNOWN = HONOURED | WITHOUT_EFFECT | REFUSED.keys()


def resolve(stored: dict[str, Any], given: dict[str, Any]) -> Options:
    """The options in force: those given, then those stored in generation configs, then the defaults."""
    settings = stored | given
    for name, value in settings.items():
        if value is not None and name not in HONOURED | WITHOUT_EFFECT and not _is_neutral(name, value):
            remedy = "Leave it out." if name in given else f"A generation config sets it; pass `{name}=None`."
            raise DecodeError(f"`{name}={value!r:.60}` is not supported by `fd.generate`. {remedy}")
    return Options(**{name: value for name, value in settings.items() if name in HONOURED})


def _is_neutral(name: str, value: Any) -> bool:
    return isinstance(value, int | float | str | list) and value in REFUSED.get(name, ())
