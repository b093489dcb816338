"""The examples of `examples/transforms`."""

import runpy
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.real


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "transforms" / f"{name}.py"))


@pytest.mark.slow
def test_a_soft_prompt_makes_the_model_say_the_phrase():
    names = example("soft_prompt")
    assert names["said"] == names["PHRASE"]


@pytest.mark.slow
def test_the_ensemble_is_the_mean_of_its_members():
    names = example("ensemble")
    ids, count = torch.cat([names["start"].ids[0], names["new_ids"]]), len(names["new_ids"])
    mean = sum(member(ids[None]).logits[0, -count - 1 : -1].softmax(-1) for member in names["members"])
    assert torch.equal(mean.argmax(-1), names["new_ids"])
