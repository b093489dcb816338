"""The run-time checks of annotations."""

import os
import subprocess
import sys

import jaxtyping
import pytest
import torch

import fdecode as fd
from tests.support.families import family


def run_python(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "FDECODE_CHECK_SHAPES"} | variables
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True
    ).stdout


def test_a_wrong_shape_is_caught_by_its_annotation():
    with pytest.raises(jaxtyping.TypeCheckError, match="batch vocab"):
        fd.temperature(1.0)(torch.zeros(1, 2, 3), fd.init(family("plain").model, [[1]], max_new_tokens=1))


def test_by_default_nothing_is_wrapped_and_transformers_is_not_imported():
    code = (
        "import sys, torch, fdecode as fd\n"
        "fd.generate(torch.nn.Embedding(3, 3), [[0]], do_sample=True)\n"
        "print(hasattr(fd.forward, '__wrapped__'), 'transformers' in sys.modules)"
    )
    assert run_python(code) == "False False\n"
    assert hasattr(fd.forward, "__wrapped__")


def test_a_functions_own_refusal_comes_before_the_annotations():
    with pytest.raises(fd.DecodeError, match=r"Use `fd\.wrap"):
        fd.init(torch.nn.Embedding(3, 3), [[0]], max_new_tokens=1)
