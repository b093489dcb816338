"""The options of transformers' `generate`: which are honoured, which cannot matter, and which are refused."""

from types import SimpleNamespace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from fdecode.core.public import DecodeError
from fdecode.extend import check_count

# The honoured options, with transformers' defaults. Each is checked by the function that it is passed to.
_PROCESSORS: dict[str, object] = {
    **dict.fromkeys(("sequence_bias", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens")),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "prefix_allowed_tokens_fn")),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")),
    **dict.fromkeys(("remove_invalid_values", "renormalize_logits", "stop_strings", "max_time")),
}
HONOURED: dict[str, object] = {
    **_PROCESSORS,
    "top_k": 50,
    **dict.fromkeys(("max_new_tokens", "max_length", "do_sample", "num_return_sequences", "seed", "language", "task")),
    **dict.fromkeys(("prompt_ids", "forced_decoder_ids", "prefill_chunk_size", "record", "token_healing")),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")),
    **dict.fromkeys(("logits_processor", "stopping_criteria", "streamer", "tokenizer", "return_dict_in_generate")),
    **dict.fromkeys(("output_scores", "output_logits", "output_attentions", "output_hidden_states")),
    **dict.fromkeys(("num_beams", "length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty")),
    **dict.fromkeys(("force_words_ids", "penalty_alpha", "low_memory", "synced_gpus")),
    **dict.fromkeys(
        ("assistant_model", "assistant_tokenizer", "num_assistant_tokens", "num_assistant_tokens_schedule")
    ),
    **dict.fromkeys(("prompt_lookup_num_tokens", "max_matching_ngram_size", "use_mtp", "speculation_type")),
}

# These choose how transformers computes a result, not which.
WITHOUT_EFFECT = frozenset(
    {
        *("use_cache", "cache_config", "max_cache_len", "compile_config", "disable_compile"),
        *("labels", "logits_to_keep"),
        *("continuous_batching_config", "assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind"),
    }
)

# Each is refused unless it is None or has one of these values, with which it changes nothing.
CHANGE_SHORT_SPEECH: dict[str, tuple[object, ...]] = {  # these are refused even if they are only stored
    **dict.fromkeys(("return_timestamps", "return_token_timestamps", "return_segments"), (False,)),
    "no_speech_threshold": (),
}
REFUSED: dict[str, tuple[object, ...]] = {
    **CHANGE_SHORT_SPEECH,
    **dict.fromkeys(("logprob_threshold", "compression_ratio_threshold"), ()),
    "condition_on_prev_tokens": (False,),
    "prompt_condition_type": ("first-segment",),
    "guidance_scale": (1,),
    **dict.fromkeys(("is_assistant", "trust_remote_code"), (False,)),
    **dict.fromkeys(("top_h", "watermarking_config", "dola_layers", "constraints"), ()),
    **dict.fromkeys(("assistant_early_exit", "assistant_ensemble_weight", "custom_generate"), ()),
    **dict.fromkeys(("negative_prompt_ids", "negative_prompt_attention_mask", "cache", "past_key_values"), ()),
    "cache_implementation": (  # all but the quantised one, which changes the logits
        *("dynamic", "static", "offloaded", "offloaded_static", "hybrid", "sliding_window", "hybrid_chunked"),
        *("offloaded_hybrid", "offloaded_hybrid_chunked"),
    ),
}

# What transformers also takes by position, after the inputs and the config.
BY_POSITION = (
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "synced_gpus", "assistant_model"),
    *("streamer", "negative_prompt_ids", "negative_prompt_attention_mask"),
)
KNOWN = frozenset({*HONOURED, *WITHOUT_EFFECT, *REFUSED})
# What transformers has turned into processors and criteria by the time that it calls `custom_generate`.
APPLIED_BY_TRANSFORMERS = (*_PROCESSORS, "top_k", "top_h", "watermarking_config", "guidance_scale")


@runtime_checkable
class GenerationConfig(Protocol):
    """transformers' class of this name, which only `hf` may import."""

    num_beams: int | None
    pad_token_id: int | None
    penalty_alpha: float | None
    top_k: int | None


class Options(SimpleNamespace):
    """The value of each honoured option, as an attribute. None means that it is off."""


def resolve(stored: dict[str, object], given: dict[str, object]) -> Options:
    """The options in force: those given, then those stored in generation configs, then the defaults."""
    settings = {
        name: value.item() if isinstance(value, np.generic) else value for name, value in (stored | given).items()
    }
    for name, value in settings.items():
        if value is not None and name not in HONOURED and name not in WITHOUT_EFFECT and not _is_neutral(name, value):
            remedy = "Leave it out." if name in given else f"A generation config sets it; pass `{name}=None`."
            raise DecodeError(f"`{name}={value!r:.60}` is not supported by `fd.generate`. {remedy}")
    if "eos_token_id" in given and given["eos_token_id"] is None:  # as in transformers, this turns the eos off
        settings["eos_token_id"] = []
    for name in ("logits_processor", "stopping_criteria"):
        objects = settings.get(name) or ()
        settings[name] = list(objects) if isinstance(objects, list | tuple) else [objects]
    return Options(**HONOURED | {name: value for name, value in settings.items() if name in HONOURED})


def by_option(objects: list[object]) -> dict[str, Any]:
    """The user's processors or criteria that stand in for options, under the names of those."""
    if not objects:
        return {}
    from fdecode.hf.generate import replacing

    return replacing.by_option(objects)


def _is_neutral(name: str, value: object) -> bool:
    return isinstance(value, int | float | str) and value in REFUSED.get(name, ())


def kinds_of_draft(options: Options) -> list[str]:
    """The options that ask for one."""
    given = {name: getattr(options, name) is not None for name in ("assistant_model", "prompt_lookup_num_tokens")}
    return [name for name, is_on in (given | {"use_mtp": options.use_mtp}).items() if is_on]


def is_set(value: object, neutral: float | None = None) -> bool:
    return value is not None and not (isinstance(value, int | float) and value == neutral)


def positive_integer(options: Options, name: str, default: int = 1) -> int:
    value = getattr(options, name)
    value = default if value is None else 1 if value is True else value  # transformers takes True for 1
    check_count(name, value)
    return value
