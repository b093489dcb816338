"""The engine's decisions, without threads or models."""

from hypothesis import given, settings
from hypothesis import strategies as st

from fdecode.loops.scheduler import PATIENCE, Need, has_room, schedule

MAX_ROWS, MAX_TOKENS = 4, 16
needs = st.builds(
    lambda rows, each, alone: Need(rows, rows * each, alone),
    st.integers(1, MAX_ROWS),
    st.sampled_from([0, 1, 1, 2, 5, 40]),
    st.sampled_from([False] * 5 + [True]),
)


def test_decode_steps_ride_along_with_a_long_prompt():
    assert schedule([Need(1, 1000), Need(2, 2), Need(1, 1)], MAX_ROWS, MAX_TOKENS) == [0, 1, 2]
    assert schedule([Need(2, 2), Need(1, 1000), Need(1, 2000), Need(1, 1)], MAX_ROWS, MAX_TOKENS) == [0, 1, 3]


def test_short_prompts_leave_a_long_one_half_the_call():
    assert schedule([Need(1, 1000), Need(1, 5), Need(1, 5), Need(1, 3)], MAX_ROWS, MAX_TOKENS) == [0, 1, 3]


def test_what_does_not_fit_is_passed_over():
    assert schedule([Need(3, 3), Need(2, 2), Need(1, 12), Need(1, 1)], MAX_ROWS, MAX_TOKENS) == [0, 2]
    assert schedule([Need(1, 12), Need(1, 6), Need(1, 1)], MAX_ROWS, MAX_TOKENS) == [0, 2]
    assert schedule([], MAX_ROWS, MAX_TOKENS) == []


def test_a_search_has_its_turn_to_itself():
    assert schedule([Need(1, 0, alone=True), Need(1, 1)], MAX_ROWS, MAX_TOKENS) == [0]
    assert schedule([Need(1, 1), Need(1, 0, alone=True), Need(1, 1)], MAX_ROWS, MAX_TOKENS) == [0, 2]


@settings(max_examples=200)
@given(st.lists(needs, min_size=1, max_size=8))
def test_the_first_runs_and_only_the_largest_is_cut(queue):
    places = schedule(queue, MAX_ROWS, MAX_TOKENS)
    *whole, largest = picked = sorted((queue[place] for place in places), key=lambda need: need.tokens)
    assert places[0] == 0 and sum(need.rows for need in picked) <= MAX_ROWS
    assert sum(need.tokens for need in whole) + min(largest.rows, largest.tokens) <= MAX_TOKENS
    assert len(picked) == 1 or not any(need.alone for need in picked)


def test_requests_that_never_end_keep_out_others_only_for_a_while():
    assert has_room(MAX_ROWS - 1, 0, MAX_ROWS)
    assert [has_room(MAX_ROWS, steps, MAX_ROWS) for steps in (PATIENCE - 1, PATIENCE)] == [False, True]
    assert [has_room(MAX_ROWS + 1, steps, MAX_ROWS) for steps in (PATIENCE, 2 * PATIENCE)] == [False, True]
