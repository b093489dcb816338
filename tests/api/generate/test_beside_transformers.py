"""Each option beside transformers' `generate`, by both routes. Every difference must be in the manual."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf

import fdecode as fd
from tests.support.families import EOS, PAD, family

MANUAL = (Path(__file__).parents[3] / "docs" / "generate.md").read_text()
ROUTES = {
    "generate": fd.generate,
    "hook": lambda module, **arguments: module.generate(**arguments, custom_generate=fd.custom_generate),
}
MANY_EOS = list(range(3, 20))  # so that rows end early, and at different steps
BEAMS, SAMPLE = {"num_beams": 3, "pad_token_id": 46}, {"do_sample": True, "max_new_tokens": 1}
ENDING_BEAMS = BEAMS | {"eos_token_id": [5, 6, 7, 8]}


def processors(*each):
    return {"logits_processor": hf.LogitsProcessorList(each)}


def criteria(*each):
    return {"stopping_criteria": hf.StoppingCriteriaList(each)}


CASES = {
    "defaults": {"max_new_tokens": None},
    "max_length": {"max_new_tokens": None, "max_length": 9},
    "both lengths": {"max_length": 30},
    "min_length": {"min_length": 8, "eos_token_id": MANY_EOS},
    "min_new_tokens": {"min_new_tokens": 3, "eos_token_id": MANY_EOS},
    "several eos": {"eos_token_id": MANY_EOS},
    "eos as a tensor": {"eos_token_id": torch.tensor(MANY_EOS)},
    "a negative eos": {"eos_token_id": -1},
    "no eos": {"eos_token_id": None},
    "another pad": {"eos_token_id": MANY_EOS, "pad_token_id": 46},
    "no pad": {"eos_token_id": MANY_EOS, "pad_token_id": None},
    "another start": {"bos_token_id": 9, "decoder_start_token_id": 9},
    "numpy numbers": {"num_beams": np.int64(2), "max_new_tokens": np.int32(4), "length_penalty": np.float32(2)},
    "repetition_penalty": {"repetition_penalty": 1.8},
    "encoder_repetition_penalty": {"encoder_repetition_penalty": 1.8},
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 1},
    "encoder_no_repeat_ngram_size": {"encoder_no_repeat_ngram_size": 1},
    "sequence_bias": {"sequence_bias": [[[5], 9.0], [[5, 6], 20.0]]},
    "sequence_bias as a dict": {"sequence_bias": {(5,): 9.0, (5, 6): 20.0}},
    "bad_words_ids": {"bad_words_ids": [*([token] for token in range(20, 40)), [5, 6], [EOS]]},
    "suppress_tokens": {"suppress_tokens": MANY_EOS},
    "begin_suppress_tokens": {"begin_suppress_tokens": list(range(3, 45))},
    "forced tokens": {"forced_bos_token_id": 11, "forced_eos_token_id": [12, 13]},
    "exponential_decay_length_penalty": {"exponential_decay_length_penalty": (1, 3.0)},
    "prefix_allowed_tokens_fn": {"prefix_allowed_tokens_fn": lambda row, _: [5 + row, 9, 11]},
    "renormalize_logits": {"renormalize_logits": True, "remove_invalid_values": True},
    "max_time": {"max_time": 0.0},
    "no cache": {"use_cache": False},
    "a static cache": {"cache_implementation": "static"},
    "prefill_chunk_size": {"prefill_chunk_size": 2},
    "sampling options without sampling": {"temperature": 0.5, "top_k": 3, "top_p": 0.5},
    "neutral values": {"guidance_scale": 1.0, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0},
    "beams": BEAMS | {"num_return_sequences": 2},
    "beams that end": ENDING_BEAMS,
    "length_penalty": ENDING_BEAMS | {"length_penalty": -1.0},
    "early_stopping": ENDING_BEAMS | {"early_stopping": True},
    "no early_stopping": ENDING_BEAMS | {"early_stopping": "never"},
    "beams and a pad of 0": ENDING_BEAMS | {"pad_token_id": 0, "num_return_sequences": 3},
    "beams and a ban": BEAMS | {"suppress_tokens": MANY_EOS, "renormalize_logits": True},
    "temperature": SAMPLE | {"temperature": 2.0, "num_return_sequences": 2},
    "top_k and top_p": SAMPLE | {"top_k": 9, "top_p": 0.7},
    "no top_k": SAMPLE | {"top_k": None, "min_p": 0.2},
    "cutoffs": SAMPLE | {"typical_p": 0.8, "epsilon_cutoff": 0.01, "eta_cutoff": 0.02},
    "a processor": processors(hf.SuppressTokensLogitsProcessor(MANY_EOS)),
    "a processor and its option": processors(hf.SuppressTokensLogitsProcessor([5])) | {"suppress_tokens": MANY_EOS},
    "a penalty and its option": processors(hf.RepetitionPenaltyLogitsProcessor(1.2)) | {"repetition_penalty": 9.0},
    "a warper and its option": processors(hf.TemperatureLogitsWarper(2.0)) | SAMPLE | {"temperature": 3.0},
    "a longer criterion": criteria(hf.MaxLengthCriteria(15)),
    "a shorter criterion": criteria(hf.MaxLengthCriteria(7)),
    "an eos criterion": criteria(hf.EosTokenCriteria(MANY_EOS)),
    "output_logits": {"output_logits": True},
    "output_hidden_states": {"output_hidden_states": True},
    "beams and output_hidden_states": BEAMS | {"output_hidden_states": True},
}


def why_different(name, case, route, is_padded):
    """The manual's words for a difference that may show here."""
    if case == "beams and a pad of 0":
        return "A real id: short beams are filled with it"
    if (name, case) == ("bart", "prefill_chunk_size"):
        return "transformers cuts the encoder's mask too"
    if not is_padded or route == "hook":
        return None
    if name == "bart" and "output_hidden_states" in case:
        return "Hidden states and attentions at padding"
    if case == "max_length":
        return "Counts a row's own tokens, not its padding"
    counts_history = case == "min_length" or case.endswith(("repetition_penalty", "ngram_size"))
    return "They ignore padding" if counts_history else None


def new_tokens_alone(name, arguments):
    """What transformers gives each row with no padding and no chunks, and so with no cause for a difference."""
    module, ids, mask = family(name).module, arguments["input_ids"], arguments["attention_mask"]
    for row in (row[real.bool()][None] for row, real in zip(ids, mask, strict=True)):
        changes = {"input_ids": row, "attention_mask": torch.ones_like(row), "prefill_chunk_size": None}
        sequences = module.generate(**arguments | changes | {"pad_token_id": 46}).sequences
        yield from (unpadded(new) for new in sequences[:, 1 if name == "bart" else row.shape[1] :].tolist())


def unpadded(tokens):
    return unpadded(tokens[:-1]) if tokens and tokens[-1] in (PAD, 46) else tokens


def arguments_of(name, case, lengths):
    tiny = family(name)
    batch = tiny.batch(tiny.rows(lengths), "right" if name == "bart" else "left")
    batch = {key: value for key, value in batch.items() if not key.startswith("decoder_")}
    options = {"max_new_tokens": 5, "output_scores": True, "return_dict_in_generate": True} | CASES[case]
    return batch | {key: value for key, value in options.items() if key != "max_new_tokens" or value}


def assert_same(ours, expected, case):
    if not CASES[case].get("do_sample"):
        assert ours.sequences.tolist() == expected.sequences.tolist()
    assert ours.sequences.shape == expected.sequences.shape
    assert ours.keys() - {"state"} == expected.keys() - {"cache", "past_key_values"}
    assert len(ours.scores) == len(expected.scores)
    close = functools.partial(torch.testing.assert_close, check_dtype=False, atol=1e-4, rtol=1e-4)
    close(ours.scores[0], expected.scores[0])
    for key in expected.keys() & {"sequences_scores", "beam_indices", "encoder_hidden_states"}:
        close(ours[key], expected[key])
    for key in expected.keys() & {"logits", "hidden_states", "decoder_hidden_states"}:
        close(ours[key][1], expected[key][1])


@pytest.mark.filterwarnings("ignore:`max_length` counts")
@pytest.mark.parametrize("name", ["llama", "gpt2", "bart"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.rotates(len(CASES) // 2)
def test_the_result_is_transformers_or_the_difference_is_declared(case, name):
    for lengths in ((4,), (2, 4, 3)):
        expected = family(name).module.generate(**arguments_of(name, case, lengths))
        for route, generate in ROUTES.items():
            ours = generate(family(name).module, **arguments_of(name, case, lengths))
            if reason := why_different(name, case, route, len(lengths) > 1):
                assert reason in MANUAL
                new = ours.sequences[:, 1 if name == "bart" else max(lengths) :].tolist()
                assert list(map(unpadded, new)) == list(new_tokens_alone(name, arguments_of(name, case, lengths)))
            else:
                assert_same(ours, expected, case)
