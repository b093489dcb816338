"""Run Triton's kernels on the CPU."""

import pytest


def interpreted(value=None):
    """The value, once the interpreter is ready. Where there is no Triton, the test is skipped."""
    pytest.importorskip("triton")
    from bench.gpu import interpreter

    interpreter.mend()
    return value
