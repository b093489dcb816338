"""Keyed randomness, and sampling from it."""

import math

import pytest
import torch
from scipy import stats

import fdecode as fd
from tests.support.loops import sampled
from tests.support.toys import flat, markov

MODEL = flat()


def start(rows=1, seed=0):
    return fd.init(MODEL, [[0]] * rows, max_new_tokens=8, seed=seed)


def test_one_seed_spreads_a_thousand_rows_evenly_and_repeats_exactly():
    tokens = sampled(MODEL, start(1000)).new_ids
    assert torch.equal(tokens, sampled(MODEL, start(1000)).new_ids)
    assert stats.chisquare(tokens[:, 0].bincount()).pvalue > 0.01
    for first, second in ((tokens[:, :-1], tokens[:, 1:]), (tokens[:-1], tokens[1:])):  # across steps, across rows
        assert stats.chisquare((8 * first + second).flatten().bincount()).pvalue > 0.01


@pytest.mark.parametrize("seed", [0, range(20_000)])
def test_sequences_have_the_exact_distribution(seed):
    table = torch.tensor([[0.5, 0.3, 0.15, 0.05], [0.1, 0.2, 0.3, 0.4], [0.25] * 4, [0.7, 0.1, 0.1, 0.1]]).double()
    ids = fd.generate(markov(table.log()), torch.zeros(20_000, 1).long(), do_sample=True, max_new_tokens=3, seed=seed)
    exact = (table[0, :, None, None] * table[:, :, None] * table[None]).flatten()
    counts = (ids[:, 1:] * torch.tensor([16, 4, 1])).sum(1).bincount(minlength=64)
    assert stats.chisquare(counts, 20_000 * exact / exact.sum()).pvalue > 0.01


def test_a_large_vocabulary_is_sampled_exactly():
    logits = -torch.arange(1, 5001).double().log()  # Zipf's law
    tokens = fd.sample(logits.expand(2000, -1), start(2000))
    bins = torch.arange(1, 5001).log2().long()
    expected = torch.zeros(13).double().index_add(0, bins, logits.softmax(0))
    assert stats.chisquare(bins[tokens].bincount(minlength=13), 2000 * expected).pvalue > 0.01


def test_sampling_is_the_gumbel_argmax_of_the_public_noise_however_much_is_banned():
    state, logits = start(50), torch.randn(50, 200)
    for scores in (logits, logits.masked_fill(logits < 1.5, -math.inf)):
        expected = fd.greedy(scores - (-fd.noise(state, 200).log()).log())
        assert torch.equal(fd.sample(scores, state), expected)


def test_a_rewound_row_draws_the_same_until_it_is_reseeded():
    done = sampled(MODEL, start())
    assert fd.completions(sampled(MODEL, fd.rewind(done, 5))) == fd.completions(done)
    assert fd.completions(sampled(MODEL, fd.reseed(fd.rewind(done, 5), 1))) != fd.completions(done)


def test_a_row_selected_once_keeps_its_key_and_copies_get_fresh_ones():
    state = start(3)
    noise, selected = fd.noise(state, 1), fd.noise(fd.select_rows(state, [2, 0, 0]), 1)
    assert selected[0] == noise[2]
    assert len({*selected[1:, 0].tolist(), *noise[:, 0].tolist()}) == 5
    assert torch.equal(fd.noise(fd.select_rows(state, [0, 1, 0]), 1)[::2], selected[1:])


def test_turns_streams_and_large_seeds_all_differ():
    states = [start(), start(seed=2**32), start(seed=2**70 + 1), fd.next_turn(start(), [[1]], max_new_tokens=1)]
    draws = [fd.noise(state, 1, stream=stream).item() for state in states for stream in range(3)]
    assert len(set(draws)) == len(draws)


def test_no_seed_draws_from_torchs_generator():
    def draw(seed):
        torch.manual_seed(seed)
        return fd.noise(start(seed=None), 1).item()

    assert draw(1) == draw(1) != draw(2)
