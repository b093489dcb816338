"""Temperature, top-k and top-p."""

import math

import pytest
import torch
import transformers as hf

import fdecode as fd
from fdecode.processors import ranking
from tests.support.toys import flat


def apply(process, logits):
    logits = torch.as_tensor(logits)
    return process(logits, fd.init(flat(), [[0]] * len(logits), max_new_tokens=1))


def kept(process, logits):
    return [row.isfinite().nonzero().flatten().tolist() for row in apply(process, logits)]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (fd.temperature(0.7), hf.TemperatureLogitsWarper(0.7)),
        (fd.top_k(50), hf.TopKLogitsWarper(50)),
        (
            fd.chain(fd.top_k(50), fd.top_p(0.8)),
            hf.LogitsProcessorList([hf.TopKLogitsWarper(50), hf.TopPLogitsWarper(0.8)]),
        ),
        (fd.top_p(0.3), hf.TopPLogitsWarper(0.3)),
        (fd.top_p(0.95), hf.TopPLogitsWarper(0.95)),
    ],
)
def test_the_scores_are_transformers(ours, theirs):
    # From flat to peaked, so that the nucleus ends in a crowded band of scores or in a sparse one.
    logits = torch.randn(4, 20_011).double() * torch.tensor([[0.1], [1.0], [3.0], [9.0]])
    logits[0, -1] = 9  # beyond the last whole block
    torch.testing.assert_close(apply(ours, logits), theirs(None, logits))


def test_the_extremes():
    logits = [[1.0, 3.0, -90.0, 2.0]]
    for process in (fd.temperature(0), fd.temperature(1e-40), fd.top_k(1), fd.top_p(1e-9), fd.top_p(0)):
        assert kept(process, logits) == [[1]]
    for process in (fd.top_k(5), fd.top_k(0), fd.top_p(1)):
        assert kept(process, logits) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("process", [fd.top_k(2), fd.top_p(0.6)])
def test_ties_at_the_cut_all_stay_in_any_batch(process):
    row = [1.0, 2.0, 1.0, -3.0, 1.0]
    assert kept(process, [row]) == kept(process, [row, [0.0] * 5])[:1] == [[0, 1, 2, 4]]


@pytest.mark.parametrize("process", [fd.temperature(0), fd.temperature(2), fd.top_k(1), fd.top_p(0.1)])
def test_a_row_without_a_distribution_still_has_nothing_to_choose(process):
    assert fd.greedy(apply(process, [[1.0, math.nan, 2.0], [-math.inf] * 3])).tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("build", "value"),
    [(fd.top_p, 1.5), (fd.top_p, math.nan), (fd.temperature, -1), (fd.temperature, math.inf), (fd.top_k, 2.5)],
)
def test_a_bad_setting_is_refused_when_built(build, value):
    with pytest.raises(fd.DecodeError, match=f"`{build.__name__}` must be .*got {value}"):
        build(value)


@pytest.mark.parametrize("p", [0, 1e-9, 0.5, 0.999999, 1])
@pytest.mark.parametrize("build", [fd.top_p, fd.typical_p])
def test_the_shortcut_for_large_vocabularies_agrees_with_a_full_sort(build, p, monkeypatch):
    logits = torch.randn(6, 5000).double() * torch.tensor([[0], [0.01], [2], [30], [1], [1]])
    logits[2, ::2], logits[4, 7], logits[5] = -math.inf, math.nan, -math.inf
    quick = apply(build(p), logits)
    monkeypatch.setattr(ranking, "on_host", lambda _: False)
    assert torch.equal(quick[:4], apply(build(p), logits)[:4])
    assert fd.greedy(quick)[4:].tolist() == [-1, -1]
