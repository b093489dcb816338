"""Keep CI short."""

import pytest


def slow_but(values, *quick):
    """The values as test parameters. All but the `quick` ones run only in `make test-all`."""
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]


def in_turns(firsts, seconds):
    """Every pair. `make test` runs each of the `firsts` once, with the `seconds` taking turns."""
    return [
        pytest.param(first, second, marks=() if (row - column) % len(seconds) == 0 else pytest.mark.slow)
        for row, first in enumerate(firsts)
        for column, second in enumerate(seconds)
    ]
