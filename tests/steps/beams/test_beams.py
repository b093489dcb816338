"""The beam family on Markov chains, where enumeration gives the exact answer."""

import itertools
import math
from collections import Counter
from functools import partial

import pytest
import torch
from scipy import stats

import fdecode as fd
from tests.support.families import ALL, assert_close, family
from tests.support.loops import serves
from tests.support.spies import Memory, calls_to, hooked_on
from tests.support.toys import counter, markov

TABLE = torch.randn(4, 4, generator=torch.Generator().manual_seed(1)).double().log_softmax(-1)
CHAIN = markov(TABLE)


def enumerated(first, budget, eos):
    """Every whole completion, with its log-probability."""
    found = {}
    for length in range(1, budget + 1):
        for new in itertools.product(range(4), repeat=length):
            if not set(new[:-1]) & set(eos) and (length == budget or new[-1] in eos):
                found[new] = sum(TABLE[a, b].item() for a, b in zip((first, *new), new, strict=False))
    return found


def search(beams, model=CHAIN, **options):
    return fd.run(partial(fd.beam_step, model, **options), beams)


def contains(new, phrase):
    return any(list(new[at : at + len(phrase)]) == phrase for at in range(len(new)))


def assert_best(done, scores, count):
    """Compared by score, since a Markov chain has ties."""
    assert_close(done.scores, torch.tensor(sorted(scores.values(), reverse=True)[:count]))
    results = list(map(tuple, fd.completions(done.state)))
    assert len(set(results)) == count
    assert_close(done.scores, torch.tensor([scores[new] for new in results]))


@pytest.mark.parametrize("length_penalty", [-0.5, 0.0, 1.0, 2.0])
@pytest.mark.parametrize("eos", [[], [0], [0, 3]])
def test_a_wide_beam_finds_exactly_the_best(length_penalty, eos):
    state = fd.init(CHAIN, [[2, 1] * 9], max_new_tokens=4, eos_token_id=eos)  # a long prompt counts for nothing
    beams = fd.beam_init(state, 100, num_return_sequences=8, length_penalty=length_penalty, early_stopping="never")
    scores = {new: total / len(new) ** length_penalty for new, total in enumerated(1, 4, eos).items()}
    assert_best(search(beams), scores, 8)


def test_a_wide_constrained_beam_finds_exactly_the_best_that_qualify():
    words = [[1, 1, 2], [[3], [2, 2]]]
    state = fd.init(CHAIN, [[1]], max_new_tokens=5, eos_token_id=0)  # the prompt's 1 is no part of the phrase
    done = search(fd.constrained_beam_init(state, 200, words, num_return_sequences=5, early_stopping="never"))
    scores = {new: total / len(new) for new, total in enumerated(1, 5, [0]).items()}
    fit = [new for new in scores if contains(new, words[0]) and any(contains(new, each) for each in words[1])]
    assert_best(done, {new: scores[new] for new in fit}, 5)


def test_a_narrow_constrained_beam_fills_a_tight_budget_and_never_passes_off_a_miss():
    words, state = [[7, 3], [[5, 5, 5], [9]], [1]], fd.init(counter(), [[0]], max_new_tokens=4)
    (new,) = fd.completions(search(fd.constrained_beam_init(state, 2, words), counter()).state)
    assert sorted(new) == [1, 3, 7, 9]
    with pytest.raises(fd.DecodeError, match="constraints"):
        search(fd.constrained_beam_init(state, 2, words), counter(), process=fd.suppress_tokens([3]))


def test_beam_sampling_draws_without_replacement():
    rows, exact = 6000, {new: math.exp(total) for new, total in enumerated(1, 3, [0, 3]).items()}
    state = fd.init(CHAIN, torch.ones(rows, 1).long(), max_new_tokens=3, eos_token_id=[0, 3], seed=0)
    results = list(map(tuple, fd.completions(search(fd.beam_sample_init(state, 2, num_return_sequences=2)).state)))
    firsts, seconds = results[::2], results[1::2]
    assert all(first != second for first, second in zip(firsts, seconds, strict=True))
    later = {new: sum(q * p / (1 - q) for other, q in exact.items() if other != new) for new, p in exact.items()}
    for drawn, shares in ((Counter(firsts), exact), (Counter(seconds), later)):
        assert stats.chisquare([drawn[new] for new in shares], [rows * p for p in shares.values()]).pvalue > 0.01


@pytest.mark.parametrize("begin", [fd.beam_init, fd.beam_sample_init])
def test_with_fewer_sequences_than_beams_the_missing_ones_score_minus_infinity(begin):
    trie = {(): [1, 2, 3], (1,): [0], (2,): [2], (2, 2): [0], (3,): []}  # the last is a dead end
    process = fd.prefix_allowed_tokens_fn(lambda _, ids: trie[tuple(ids[1:].tolist())])
    state = fd.init(CHAIN, [[1]], max_new_tokens=5, eos_token_id=0, seed=0)
    done = search(begin(state, 4, num_return_sequences=4), process=process)
    assert sorted(fd.completions(done.state)) == [[], [], [1, 0], [2, 2, 0]]
    assert done.scores.isneginf().tolist() == [False, False, True, True]


def test_with_several_eos_ids_on_top_the_beam_stays_full():
    model = markov(torch.tensor([3.0, 3.1, 3.2, 1.0, 0.9, 0.0]).expand(6, 6))
    state = fd.init(model, [[5]], max_new_tokens=9, eos_token_id=[0, 1, 2])
    beams = fd.beam_step(model, fd.beam_init(state, 2, num_return_sequences=2, early_stopping="never"))
    assert fd.completions(beams.live) == [[3], [4]]
    assert fd.completions(search(beams, model).state) == [[2], [1]]


def test_short_results_are_filled_with_a_pad_id_of_zero():
    model = markov(torch.tensor([[0, 0, 0], [-9, 0, 0.1], [0, 0, 0.0]]))
    ids = fd.generate(model, [[1]], num_beams=2, num_return_sequences=2, eos_token_id=2, pad_token_id=0, max_length=3)
    assert ids.tolist() == [[1, 2, 0], [1, 1, 2]]


def test_a_scorer_ranks_whole_candidates():
    def reward(candidates, logprobs):
        return logprobs + 10 * ((candidates.new_ids == 3) & candidates.new_mask).sum(1)

    beams = fd.beam_init(fd.init(CHAIN, [[1]], max_new_tokens=3), 2, length_penalty=0, num_candidates=8)
    done = search(beams, score=reward)
    assert fd.completions(done.state) == [[3, 3, 3]] != fd.completions(search(beams).state)
    assert done.scores.item() == pytest.approx(30 + enumerated(1, 3, [])[3, 3, 3])


def test_stops_records_and_a_begun_completion_follow_their_hypotheses():
    state = fd.init(CHAIN, [[1], [2]], max_new_tokens=[5, 1], stop=fd.stop_sequences([[3, 2], [0]]), record="logprobs")
    done = search(fd.beam_init(fd.append(fd.forward(CHAIN, state), [3, 1]), 8, num_return_sequences=4)).state
    results = fd.completions(done)
    assert results[4] == [1]  # it had finished before the search began
    for row, new in enumerate(results[:4]):
        assert new[0] == 3
        assert not contains(new[:-1], [3, 2]) and 0 not in new[:-1]
        assert (done.finish_reason[row] == fd.Finish.STOP) == (new[-2:] == [3, 2] or new[-1] == 0)
        assert_close(done.record.raw_logprobs[row, : len(new)], TABLE[[1, *new[:-1]], new])


@pytest.mark.parametrize("name", ALL)
@pytest.mark.rotates(6)
def test_scores_are_the_oracles_with_or_without_low_memory(name):
    tiny = family(name)
    rows = tiny.rows([2, 5])
    state = fd.init(tiny.model, **tiny.batch(rows), max_new_tokens=[5, 3])
    beams = fd.beam_init(state, 3, num_return_sequences=2, length_penalty=0)
    done = search(beams, tiny.model)
    for index, new in enumerate(fd.completions(done.state)):
        total = sum(tiny.oracle(rows[index // 2], new[:at]).log_softmax(0)[token] for at, token in enumerate(new))
        assert_close(done.scores[index], total)
    searches = [(fd.beam_step, beams)] + [(fd.contrastive_step, fd.contrastive_init(state))] * serves(
        "contrastive", tiny
    )
    for step, start in searches:
        with hooked_on(tiny.module), calls_to(tiny.module) as calls:
            frugal = fd.run(partial(step, tiny.model, low_memory=True), start)
        assert {len(call.get("decoder_input_ids", call.get("input_ids", call.get(0)))) for call in calls} == {2}
        assert fd.completions(frugal.state) == fd.completions(fd.run(partial(step, tiny.model), start).state)


def test_the_prompt_runs_once_and_reordering_copies_no_prompt_or_encoder_tensor():
    tiny, ids = family("t5"), torch.randint(3, 40, (2, 60))
    beams = fd.beam_init(fd.init(tiny.model, ids, decoder_input_ids=ids, max_new_tokens=9, eos_token_id=[]), 4)
    made = []
    with calls_to(tiny.module) as calls:
        while not beams.finished.all():
            with Memory() as memory:
                beams = fd.beam_step(tiny.model, beams)
            made.append(memory.live_bytes)
    assert [call["decoder_input_ids"].shape for call in calls] == [(2, 60)] + [(8, 1)] * 8
    # The smallest such tensor is the encoder's output: 60 vectors of 16 doubles for each of 8 beams.
    assert sorted(made[2:])[-2] < 8 * 60 * 16 * 8 < made[1]  # but for the step in which the pool grows


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"num_beams": 0}, "num_beams"),
        ({"num_beams": 4, "num_beam_groups": 3, "diversity_penalty": 1.0}, "must divide"),
        ({"num_beams": 4, "num_beam_groups": 2}, "diversity_penalty"),
        ({"num_beams": 4, "num_beam_groups": 2, "do_sample": True}, "different searches"),
        ({"num_beams": 2, "penalty_alpha": 0.5}, "different searches"),
        ({"num_beams": 2, "num_return_sequences": 3}, "num_return_sequences"),
        ({"num_beams": 2, "early_stopping": "soon"}, "early_stopping"),
        ({"num_beams": 2, "length_penalty": math.nan}, "length_penalty"),
        ({"num_beams": 2, "force_words_ids": [[1, 2, 3, 4]]}, "4 tokens.*3"),
        ({"num_beams": 2, "force_words_ids": [[10]]}, "id 10"),
        ({"num_beams": 2, "force_words_ids": [1, 2]}, "force_words_ids"),
        ({"num_beams": 2, "force_words_ids": [[1, 2]], "eos_token_id": 2}, "eos"),
        ({"force_words_ids": [[1]]}, "num_beams"),
        ({"penalty_alpha": 1.5}, "penalty_alpha"),
        ({"penalty_alpha": 0.5}, "hidden states"),
    ],
)
def test_settings_that_make_no_sense_are_refused(options, named):
    with pytest.raises(fd.DecodeError, match=named):
        fd.generate(counter(), [[1]], max_new_tokens=3, **options)


def test_a_token_that_ends_a_hypothesis_counts_towards_diversity():
    model = markov(torch.tensor([0, -0.1, -0.2, -0.3]).expand(4, 4))
    groups = {"num_beams": 3, "num_beam_groups": 3, "num_return_sequences": 3, "diversity_penalty": 5.0}
    assert fd.generate(model, [[3]], max_new_tokens=1, **groups)[:, 1].tolist() == [0, 1, 2]
    assert fd.generate(model, [[3]], max_new_tokens=2, eos_token_id=[0, 1, 2], **groups)[:, 1].tolist() == [0, 1, 2]
