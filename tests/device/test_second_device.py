"""The cases need the stand-in for a GPU, which changes torch for a whole process. So each file gets its own."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*arguments):
    done = subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout[-20000:] + done.stderr[-5000:]
    return done.stdout


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
@pytest.mark.parametrize("file", ["cases.py", "graph_cases.py"])
@pytest.mark.rotates(1)
def test_the_cases_on_the_stand_in(file, marks):
    assert " passed" in run("pytest", "-q", "-p", "no:cacheprovider", "-m", marks, f"tests/device/{file}")


@pytest.mark.slow
def test_the_gpu_check_on_the_stand_in():
    assert "| greedy | 1 | 1 |" in run("bench.gpu", "--device", "standin")
