"""Each processor that transformers also has gives its scores. Ours see a padded batch; theirs, each row alone."""

import math

import pytest
import torch
import transformers as hf

import fdecode as fd
from tests.support.families import WIDTH, family
from tests.support.toys import flat

VOCAB, EOS, BUDGET = 12, [9, 10], 7
PROMPTS = [[1], [3, 1, 2, 3, 1, 0, 4, 1, 2], [2, 2, 5]]
NEW = [[1, 2, 3, 1, 2, 1], [3, 1, 2, 2, 4, 1], [2, 5, 2, 2, 5, 2]]
BIASES = {(1,): 1.5, (1, 2): -2.0, (3, 1, 2): 0.5, (2, 2, 5): -math.inf}
WORDS = [[4], [1, 2], [2, 2, 5]]


def allowed(row, ids):
    return [int(ids[-1]), len(ids) % VOCAB]


PAIRS = {  # ours, and theirs for a prompt
    "min_p": (fd.min_p(0.2), lambda _: hf.MinPLogitsWarper(0.2)),
    "typical_p": (fd.typical_p(0.6), lambda _: hf.TypicalLogitsWarper(0.6)),
    "epsilon": (fd.epsilon_cutoff(0.05), lambda _: hf.EpsilonLogitsWarper(0.05)),
    "epsilon above the best": (fd.epsilon_cutoff(0.99), lambda _: hf.EpsilonLogitsWarper(0.99)),
    "eta": (fd.eta_cutoff(0.1), lambda _: hf.EtaLogitsWarper(0.1)),
    "repetition": (fd.repetition_penalty(1.7), lambda _: hf.RepetitionPenaltyLogitsProcessor(1.7)),
    "encoder repetition": (
        fd.encoder_repetition_penalty(1.7),
        lambda prompt: hf.EncoderRepetitionPenaltyLogitsProcessor(1.7, torch.tensor([prompt])),
    ),
    **{
        f"{n}-grams": (fd.no_repeat_ngram_size(n), lambda _, n=n: hf.NoRepeatNGramLogitsProcessor(n)) for n in (1, 2, 3)
    },
    "encoder 3-grams": (
        fd.encoder_no_repeat_ngram_size(3),
        lambda prompt: hf.EncoderNoRepeatNGramLogitsProcessor(3, torch.tensor([prompt])),
    ),
    "bias": (fd.sequence_bias(BIASES), lambda _: hf.SequenceBiasLogitsProcessor(dict(BIASES))),
    "bad words": (fd.bad_words_ids(WORDS), lambda _: hf.NoBadWordsLogitsProcessor(WORDS)),
    "min length": (fd.min_length(5), lambda _: hf.MinLengthLogitsProcessor(5, EOS)),
    "min new": (fd.min_new_tokens(2), lambda prompt: hf.MinNewTokensLengthLogitsProcessor(len(prompt), 2, EOS)),
    "forced bos": (fd.forced_bos_token_id(0), lambda _: hf.ForcedBOSTokenLogitsProcessor(0)),
    "forced eos": (fd.forced_eos_token_id(EOS), lambda p: hf.ForcedEOSTokenLogitsProcessor(len(p) + BUDGET, EOS)),
    "decay": (
        fd.exponential_decay_length_penalty(2, 1.3),
        lambda prompt: hf.ExponentialDecayLengthPenalty((2, 1.3), EOS, len(prompt)),
    ),
    "suppress": (fd.suppress_tokens([0, 3]), lambda _: hf.SuppressTokensLogitsProcessor([0, 3])),
    "suppress at the start": (
        fd.suppress_tokens([0], at_start=True),
        lambda prompt: hf.SuppressTokensAtBeginLogitsProcessor([0], len(prompt)),
    ),
    "allowed": (fd.prefix_allowed_tokens_fn(allowed), lambda _: hf.PrefixConstrainedLogitsProcessor(allowed, 1)),
    "adapted": (
        fd.hf.processor(hf.NoRepeatNGramLogitsProcessor(1)),
        lambda _: hf.NoRepeatNGramLogitsProcessor(1),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_the_scores_are_transformers(name):
    ours, theirs = PAIRS[name]
    start = fd.init(
        flat(VOCAB),
        PROMPTS,
        max_new_tokens=BUDGET,
        eos_token_id=EOS,
        pad_token_id=2,
        attention_mask=[[1] * len(prompt) for prompt in PROMPTS],
    )
    changed = False
    for counts in ([0, 0, 0], [1, 2, 0], [3, 3, 3], [6, 4, 5], [4, 6, 2]):
        state, logits = fd.rewind(fd.append(start, NEW), [6 - n for n in counts]), 2 * torch.randn(3, VOCAB).double()
        before, scores = logits.clone(), ours(logits, state)
        for row, (prompt, new) in enumerate(zip(PROMPTS, fd.completions(state), strict=True)):
            expected = theirs(prompt)(torch.tensor([prompt + new]), logits[row][None].clone())
            torch.testing.assert_close(scores[row], expected[0], atol=1e-6, rtol=1e-6)
        assert torch.equal(logits, before)
        changed |= not torch.equal(scores, logits)
    assert changed


@pytest.mark.parametrize("build", [fd.repetition_penalty, fd.encoder_repetition_penalty, fd.no_repeat_ngram_size])
def test_the_filler_under_embeddings_is_not_history(build):
    state = fd.init(family("gpt2").model, [[7, 7, 7]], inputs_embeds=torch.zeros(1, 3, WIDTH), max_new_tokens=3)
    logits = torch.randn(1, 48)
    assert torch.equal(build(2)(logits, state), logits)


def test_the_encoder_forms_read_the_encoders_input():
    state = fd.append(fd.init(family("t5").model, [[0, 5, 6], [7, 5, 8]], max_new_tokens=3), [5, 5])
    assert fd.encoder_no_repeat_ngram_size(2)(torch.zeros(2, 48), state).isinf().nonzero().tolist() == [[0, 6], [1, 8]]
    raised = fd.encoder_repetition_penalty(2.0)(torch.ones(2, 48), state) == 2
    assert [row.nonzero().flatten().tolist() for row in raised] == [[5, 6], [5, 7, 8]]
