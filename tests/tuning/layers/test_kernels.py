"""torch's kernels for linear layers, and the choice among them."""

import pytest
import torch
from torch import nn

from fdecode.tuning.layers import packed, trial
from fdecode.tuning.layers.packed import BaggedLinear, PackedLinear

KINDS = packed._working_kinds(torch.float32)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (64, 64), (130, 67), (200, 144)])
@pytest.mark.parametrize("biased", [False, True])
def test_a_kernel_gives_the_plain_matmul_for_any_rows(kind, outputs, inputs, biased):
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs) if biased else None
    layer = kind(weight, bias)
    for shape in [(1,), (1, 1), (2,), (5,), (7, 1), (2, 3), (49,), (103,)]:
        given = torch.randn(*shape, 2 * inputs)[..., ::2]
        torch.testing.assert_close(layer(given), nn.functional.linear(given, weight, bias), atol=1e-4, rtol=1e-4)
    assert torch.equal(layer.weight + 0, weight)


@pytest.mark.skipif(BaggedLinear not in KINDS, reason="this torch has no oneDNN")
def test_packed_memory_is_read_directly_only_in_the_expected_layout():
    weight = torch.randn(128, 64)
    assert packed._lines_of(PackedLinear(weight.flip(1), None).packed, weight) is None
    assert packed._lines_of(PackedLinear(weight[:64], None).packed, weight) is None


@pytest.mark.parametrize(
    ("one_row", "eight_rows", "chosen"),
    [
        ([2, 1, 1.5], [4, 1, 1], 0),
        ([2, 1.5, 1], [4, 1, 1], 1),
        ([1, 1.05, 1.5], [4, 1, 1], 0),
        ([1, 0.95, 1.5], [1, 0.95, 1], None),  # as fast
        ([1, 1.5, 1.4], [4, 1, 1], None),  # a loss at one row
        ([2, 1, 1], [1, 2, 2], None),
    ],
)
def test_the_default_kernel_stays_unless_another_wins_and_never_loses(one_row, eight_rows, chosen, monkeypatch):
    kinds = (lambda *_: nn.Identity(), lambda *_: nn.Identity())
    monkeypatch.setattr(trial, "best_times", lambda _, inputs: one_row if len(inputs) == 1 else eight_rows)
    assert trial.faster_kind(kinds, torch.ones(8, 8)) is (None if chosen is None else kinds[chosen])


def test_a_contenders_time_is_its_best_round(monkeypatch):
    now, costs = [0.0], iter([3, 5, 2, 9, 4, 1, 8, 8])
    monkeypatch.setattr(trial.time, "perf_counter", lambda: now[0])

    def layer(_):
        now[0] += next(costs)

    assert trial.best_times([[layer], [layer]], torch.ones(1, 1)) == [2, 1]
