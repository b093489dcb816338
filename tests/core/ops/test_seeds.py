"""A seed keeps its tokens in every release. These values come from the first one, and must never be updated."""

from functools import partial

import pytest
import torch

import fdecode as fd
from tests.support.loops import LOOPS
from tests.support.toys import markov

MODEL = markov((torch.arange(144).reshape(12, 12) ** 2 % 29).double() / 13)


def start(seed):
    return fd.init(MODEL, [[1, 2], [3]], max_new_tokens=6, seed=seed)


NOISE = {
    "one seed": (start(0), [[1453994, 5416099, 4380349], [547957, 1495315, 170952]]),
    "a seed for each row": (start([7, -1]), [[2775079, 1537333, 1059431], [7760247, 3650680, 7791128]]),
    "a seed past 64 bits": (start(2**70 + 5), [[4074570, 7719191, 4300275], [1724647, 6472414, 4188786]]),
    "after a token": (fd.append(start(0), [4, 5]), [[3758473, 2158250, 2683790], [7685865, 5431879, 1289615]]),
    "copies of a row": (fd.select_rows(start(0), [1, 1]), [[6695925, 662880, 1542097], [6968236, 1602555, 7600771]]),
    "a new turn": (
        fd.next_turn(start(0), [[4], [5]], max_new_tokens=1),
        [[2176442, 3342162, 3900139], [3049601, 6022896, 859768]],
    ),
}


@pytest.mark.parametrize("case", NOISE)
def test_the_noise(case):
    state, expected = NOISE[case]
    draws = torch.cat([fd.noise(state, 2), fd.noise(state, 1, stream=9)], dim=1)
    assert (draws.double() * 2**23 - 0.5).tolist() == expected  # each is the middle of one of 2**23 bins


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        (lambda model, state: fd.run(partial(fd.sample_step, model), state), [[9, 3, 10, 9, 3, 0], [7, 8, 6, 6, 3, 9]]),
        (LOOPS["sampled"], [[9, 3, 10, 9, 9, 0], [7, 8, 6, 5, 5, 9]]),
        (LOOPS["assisted"], [[9, 3, 10, 9, 9, 0], [7, 8, 6, 5, 5, 9]]),
        (LOOPS["sampled beams"], [[0, 7, 3, 7, 9, 8], [8, 6, 10, 8, 9, 0], [8, 7, 4, 1, 8, 6], [2, 3, 0, 2, 11, 1]]),
    ],
)
def test_sampled_completions(loop, expected):
    assert fd.completions(loop(MODEL, start(0))) == expected


def test_the_samples_of_generate():
    ids = fd.generate(MODEL, [[1]], do_sample=True, top_k=2, num_return_sequences=2, max_new_tokens=6, seed=3)
    assert ids.tolist() == [[1, 5, 3, 5, 3, 5, 3], [1, 5, 10, 8, 3, 5, 10]]
