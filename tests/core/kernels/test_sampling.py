"""The kernels that sample, and the grouped matmul, against plain torch."""

import pytest
import torch

import fdecode as fd
from fdecode.core.ops.noise import DRAW
from tests.support.kernels import interpreted

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of NaN
VOCABS = [1, 50, 8192, 8193]


@pytest.fixture
def kernels():
    interpreted()
    from fdecode.core.kernels.triton import sampling

    return sampling


def scores_and_state(vocab):
    """Rows that are plain, tied, mostly banned, all banned, infinite and NaN."""
    scores = 3 * torch.randn(7, vocab)
    scores[1], scores[2, : vocab - 1], scores[3] = scores[1].round(), -torch.inf, -torch.inf
    scores[4, -2:], scores[5, -1], scores[6] = torch.inf, torch.nan, -scores[6].abs()
    state = fd.init(fd.wrap(torch.nn.Embedding(2, 2)), [[0]] * 7, max_new_tokens=5, seed=2**40)
    return scores, fd.append(state, [[1, 1]] * 7, mask=[[1, row % 2] for row in range(7)])


@pytest.mark.parametrize("vocab", VOCABS)
def test_a_draw_is_the_hosts(kernels, vocab):
    (scores, state), heat = scores_and_state(vocab), torch.rand(7, 1) + 0.5
    assert torch.equal(kernels.draw(scores, None, state.key, state.new_length, DRAW), fd.sample(scores, state))
    assert torch.equal(kernels.draw(scores, heat, state.key, state.new_length, DRAW), fd.sample(scores / heat, state))


@pytest.mark.parametrize("vocab", VOCABS)
def test_a_threshold_bans_what_top_k_and_top_p_ban_on_the_host(kernels, vocab):
    scores, state = scores_and_state(vocab)
    rows = [0, 1, 2, 6]
    scores, state = scores[rows], fd.select_rows(state, rows)
    for process, weights, totals in (
        (fd.top_k, None, [3, 40, 2, vocab + 1]),
        (fd.top_p, scores.softmax(1), [0.9, 0.5, 0.5, 0.0]),
    ):
        threshold = kernels.threshold(scores, weights, torch.tensor(totals, dtype=torch.float32)[:, None])
        assert torch.equal(scores.masked_fill(scores < threshold, -torch.inf), process(totals)(scores, state))


def test_a_threshold_is_found_among_infinities_and_nan(kernels):
    scores = scores_and_state(50)[0][3:6]
    threshold = kernels.threshold(scores, None, torch.full((3, 1), 2.0))
    assert threshold[:, 0].tolist() == [-torch.inf, torch.inf, scores[2, :-1].max()]


@pytest.mark.parametrize("counts", [[1], [0, 33, 0, 16, 1], [0, 0, 5]])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_each_row_meets_its_own_expert(kernels, counts, is_transposed):
    from fdecode.core.kernels.triton.experts import grouped_matmul

    inputs = torch.randn(sum(counts), 70)
    weights = torch.randn(len(counts), 65, 70).mT if is_transposed else torch.randn(len(counts), 70, 65)
    ours = grouped_matmul(inputs, weights, torch.tensor(counts).cumsum(0, dtype=torch.int32))
    torch.testing.assert_close(ours, torch.cat([*map(torch.matmul, inputs.split(counts), weights)]), atol=1e-4, rtol=0)
