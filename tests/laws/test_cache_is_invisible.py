"""Law 2: after any mix of the state's functions, `forward` gives the logits of a plain uncached pass."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.families import ALL, CORE, SUBJECTS, Row, family
from tests.support.walk import Walk


@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.rotates(2, name=CORE)
@given(seed=st.integers(0, 2**16), keep=st.booleans())
def test_any_mix_of_functions_matches_the_oracle(name, seed, keep):
    walk = Walk(family(name), seed)
    walk.go(10, keep=keep)
    for state, rows in walk.visited:  # whatever their descendants have done to the buffers
        walk.check(*walk.append(state, rows))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.rotates(4)
def test_the_tiny_models_would_show_a_stray_pad_or_a_shifted_position(name):
    tiny = family(name)
    rows = tiny.rows([3] * 6)
    padded = [Row([*row.prompt[:-2], 0, *row.prompt[-2:]], row.inputs) for row in rows]
    for row, other in zip(rows, padded, strict=True):
        assert (tiny.oracle(row) - tiny.oracle(other)).abs().max() > 1e-2
    assert [tiny.greedy(row, 6) for row in rows] != [tiny.greedy(row, 6) for row in padded]
