"""What tracing may assume, and what it must refuse."""

import pytest
import torch
from torch import nn

from fdecode.tuning.program import Program
from fdecode.tuning.trace import trace


def traced(function):
    return trace(nn.Linear(4, 4), function, {"x": torch.ones(3, 5, 4)}, {"x": {0: "batch", 1: "width"}})


def test_a_program_serves_only_the_sizes_that_take_the_traced_branch():
    _, condition = traced(lambda layer, inputs: layer(inputs["x"]) if inputs["x"].shape[1] < 8 else -inputs["x"])
    program = Program(None, [], compile(condition, "condition", "eval"))
    assert [program.serves({"batch": 1, "width": width}) for width in (2, 7, 8, 100)] == [True, True, False, False]


def test_a_tensor_that_would_be_baked_into_the_program_is_refused():
    stray = torch.randn(4)
    with pytest.raises(NotImplementedError, match="neither parameters nor buffers"):
        traced(lambda layer, inputs: layer(inputs["x"]) + stray)
