"""As in transformers, a user's processor or criterion takes the place of the option of the same kind."""

from collections.abc import Iterable

import transformers as hf

_OPTIONS = {
    hf.SequenceBiasLogitsProcessor: "sequence_bias",
    hf.EncoderRepetitionPenaltyLogitsProcessor: "encoder_repetition_penalty",
    hf.RepetitionPenaltyLogitsProcessor: "repetition_penalty",
    hf.NoRepeatNGramLogitsProcessor: "no_repeat_ngram_size",
    hf.EncoderNoRepeatNGramLogitsProcessor: "encoder_no_repeat_ngram_size",
    hf.NoBadWordsLogitsProcessor: "bad_words_ids",
    hf.MinLengthLogitsProcessor: "min_length",
    hf.MinNewTokensLengthLogitsProcessor: "min_new_tokens",
    hf.PrefixConstrainedLogitsProcessor: "prefix_allowed_tokens_fn",
    hf.ForcedBOSTokenLogitsProcessor: "forced_bos_token_id",
    hf.ForcedEOSTokenLogitsProcessor: "forced_eos_token_id",
    hf.InfNanRemoveLogitsProcessor: "remove_invalid_values",
    hf.ExponentialDecayLengthPenalty: "exponential_decay_length_penalty",
    hf.SuppressTokensLogitsProcessor: "suppress_tokens",
    hf.SuppressTokensAtBeginLogitsProcessor: "begin_suppress_tokens",
    hf.MaxLengthCriteria: "max_length",
    hf.EosTokenCriteria: "eos_token_id",
    hf.MaxTimeCriteria: "max_time",
    hf.StopStringCriteria: "stop_strings",
}


def by_option(given: Iterable[object]) -> dict[str, object]:
    """The first of each kind that an option also makes, under that option's name. A subclass is another kind."""
    return {_OPTIONS[type(each)]: each for each in reversed(list(given)) if type(each) in _OPTIONS}
