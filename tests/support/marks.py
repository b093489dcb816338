"""Keep CI short."""

import pytest


def slow_but(values, *quick):
    """The values as test parameters. All but the `quick` ones run only in `make test-all`."""
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]
