"""The processors that transformers lacks, against slow and obvious versions of their published definitions."""

import math
import statistics
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fdecode as fd
from tests.support.toys import flat, markov

VOCAB = 5
tokens = st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=30)
batches = st.lists(st.tuples(tokens, tokens), min_size=3, max_size=4)


def compare(process, definition, rows):
    """`rows` are (prompt, new) pairs; `definition(logits, prompt, new)` works on one row's lists."""
    prompts, news = zip(*rows, strict=True)
    new = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, news)), batch_first=True, padding_value=-1)
    state = fd.append(fd.init(flat(VOCAB), prompts, max_new_tokens=99), new, mask=new >= 0)
    logits = 2 * torch.randn(len(rows), VOCAB).double()
    expected = [definition(scores.tolist(), *row) for scores, row in zip(logits, rows, strict=True)]
    torch.testing.assert_close(process(logits, state), torch.tensor(expected, dtype=torch.float64))


@given(batches)
def test_presence_and_frequency_count_the_completion(rows):
    compare(fd.presence_penalty(0.7), lambda scores, _, new: [x - 0.7 * (t in new) for t, x in enumerate(scores)], rows)
    compare(
        fd.frequency_penalty(-0.3), lambda scores, _, new: [x + 0.3 * new.count(t) for t, x in enumerate(scores)], rows
    )


@given(batches, st.sampled_from([[], [4]]))
def test_dry(rows, breakers):
    def definition(scores, prompt, new):
        text, longest = prompt + new, [0] * VOCAB
        for at, token in enumerate(text):
            n = 0
            while n < min(at, 50) and text[at - 1 - n] == text[-1 - n] and text[-1 - n] not in breakers:
                n += 1
            longest[token] = max(longest[token], 0 if token in breakers else n)
        return [x - (0.8 * 1.5 ** (n - 2) if n >= 2 else 0) for x, n in zip(scores, longest, strict=True)]

    repeating = ([1, 2, 4, 3, 0, 1, 2], [1, 2, 4, 3, 0])
    compare(fd.dry(0.8, 1.5, 2, breakers=breakers), definition, [*rows, repeating])


@given(batches)
def test_top_n_sigma_leaves_banned_tokens_out_of_sigma(rows):
    def definition(scores, *_):
        threshold = max(scores[1:]) - 1.5 * statistics.pstdev(scores[1:])
        return [-math.inf] + [x if x >= threshold else -math.inf for x in scores[1:]]

    compare(fd.chain(fd.suppress_tokens([0]), fd.top_n_sigma(1.5)), definition, rows)


@given(batches)
def test_xtc_bans_the_top_choices_but_the_last(rows):
    def definition(scores, *_):
        top = sorted(x for x in scores if math.exp(x) / sum(map(math.exp, scores)) >= 0.1)
        return [-math.inf if x in top[1:] else x for x in scores]

    compare(fd.xtc(0.1, 1), definition, rows)


def test_xtcs_coin_has_its_probability_and_does_not_bias_the_draw():
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().expand(8000, 4)
    state = fd.init(flat(4), [[0]] * 8000, max_new_tokens=1, seed=0)
    shares = fd.sample(fd.xtc(0.1, 0.25)(logits, state), state).bincount() / 8000
    expected = 0.75 * logits[0].exp() + 0.25 * torch.tensor([0, 0, 0.75, 0.25])
    torch.testing.assert_close(shares, expected, atol=0.02, rtol=0)


def test_mirostat_follows_the_papers_update_and_reaches_its_target():
    table, tau, eta = 1.5 * torch.randn(200, 200).double(), 3.0, 0.2
    model = markov(table)
    state = fd.init(model, [[0]], max_new_tokens=150, seed=0, record="logprobs")
    mu, surprises = 2 * tau, []
    for _ in range(150):
        scores = table[state.ids[0, -1]]
        kept = (-scores.softmax(0).log2() <= mu) | (scores == scores.max())
        assert torch.equal(fd.mirostat(tau, eta)(scores[None], state)[0].isfinite(), kept)
        state = fd.sample_step(model, state, process=fd.mirostat(tau, eta))
        surprises.append(-math.log2(scores[state.ids[0, -1]].exp() / scores[kept].exp().sum()))
        mu -= eta * (surprises[-1] - tau)
    assert statistics.mean(surprises) == pytest.approx(tau, abs=0.1)
    with pytest.raises(fd.DecodeError, match="logprobs"):
        fd.sample_step(model, fd.init(model, [[0]], max_new_tokens=1), process=fd.mirostat())


BY_ROW = {
    **dict.fromkeys((fd.top_p, fd.typical_p, fd.min_p, fd.epsilon_cutoff, fd.eta_cutoff), (0.0, 0.3, 1.0)),
    **dict.fromkeys((fd.temperature, fd.top_n_sigma, fd.presence_penalty, fd.frequency_penalty), (0.0, 0.5, 2.0)),
    **dict.fromkeys((fd.repetition_penalty, fd.encoder_repetition_penalty, fd.mirostat), (1.0, 0.5, 2.0)),
    **dict.fromkeys((fd.top_k, fd.no_repeat_ngram_size, fd.encoder_no_repeat_ngram_size), (0, 1, 2)),
    **dict.fromkeys((fd.min_length, fd.min_new_tokens), (0, 9, 3)),
    fd.dry: (0.0, 0.5, 2.0),
    partial(fd.xtc, probability=1): (0.05, 0.2, 1.0),
    partial(fd.exponential_decay_length_penalty, 1): (1.0, 1.5, 2.0),
    lambda bias: fd.logit_bias({2: bias}): (0.0, -math.inf, 2.0),
}


@pytest.mark.parametrize(("build", "values"), BY_ROW.items())
def test_every_parameter_can_differ_by_row(build, values):
    state = fd.init(flat(8), [[1, 2, 3]] * 3, max_new_tokens=9, eos_token_id=7, record="logprobs", seed=0)
    state, logits = fd.append(state, [[4, 1, 2]] * 3), torch.randn(1, 8).double().expand(3, 8)
    expected = torch.stack([build(value)(logits, state)[row] for row, value in enumerate(values)])
    assert len(expected.unique(dim=0)) > 1
    torch.testing.assert_close(build(torch.tensor(values))(logits, state), expected)
    torch.testing.assert_close(build("own")(logits, fd.with_extras(state, own=values)), expected)


@pytest.mark.parametrize("build", BY_ROW)
def test_nan_is_refused_when_built(build):
    with pytest.raises(fd.DecodeError, match="got nan"):
        build(math.nan)


@pytest.mark.parametrize(
    ("build", "argument", "message"),
    [
        (fd.repetition_penalty, -1, "`repetition_penalty` must be a finite number above 0"),
        (lambda base: fd.dry(base=base), 0.5, "`base` must be a finite number at least 1"),
        (fd.bad_words_ids, [[]], "`bad_words_ids`.*none of them empty"),
        (fd.bad_words_ids, [1, 2], "`bad_words_ids` must be a list of sequences"),
        (fd.sequence_bias, [1.0], "`sequence_bias` must map"),
        (fd.logit_bias, {-1: 1.0}, "`logit_bias` must hold token ids"),
        (fd.forced_eos_token_id, [], "`forced_eos_token_id` needs at least one"),
    ],
)
def test_other_bad_settings_are_refused_when_built(build, argument, message):
    with pytest.raises(fd.DecodeError, match=message):
        build(argument)


def test_the_length_penalty_neither_overflows_nor_lifts_a_ban():
    state = fd.append(fd.init(flat(3), [[0]], max_new_tokens=999, eos_token_id=[1, 2]), [[0] * 300])
    scores = fd.exponential_decay_length_penalty(0, 2.0)(torch.tensor([[1.0, -3.0, -math.inf]]), state)
    assert scores.softmax(-1).tolist() == [[0, 1, 0]]
