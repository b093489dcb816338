"""`append`, on a model that counts."""

import fdecode as fd
from tests.support.toys import counter

NONE, LENGTH, STOP, EOS, FAILED = (fd.Finish[name] for name in ("NONE", "LENGTH", "STOP", "EOS", "FAILED"))


def ends_in_seven(state):
    return fd.last_tokens(state, 1)[:, 0] == 7


def test_a_row_ends_at_its_first_eos_stop_bad_id_or_last_place():
    state = fd.init(counter(), [[1]] * 6, max_new_tokens=[9, 9, 9, 2, 9, 2], eos_token_id=0, stop=ends_in_seven)
    state = fd.append(state, [[3, 0, 4], [3, 7, 4], [3, 10, 4], [3, 4, 5], [3, 4, 5], [3, 0, 5]])
    assert state.finish_reason.tolist() == [EOS, STOP, FAILED, LENGTH, NONE, EOS]
    assert state.new_length.tolist() == [2, 2, 1, 2, 3, 2]
    assert fd.append(state, [8] * 6).new_length.tolist() == [2, 2, 1, 2, 4, 2]


def test_a_stop_is_not_met_by_the_prompt_or_by_a_row_that_takes_nothing():
    state = fd.init(counter(), [[7], [7]], max_new_tokens=5, stop=ends_in_seven)
    assert fd.append(state, [1, 1], mask=[True, False]).finish_reason.tolist() == [NONE, NONE]


def test_masked_tokens_leave_no_holes():
    state = fd.init(counter(), [[1], [2]], max_new_tokens=5, pad_token_id=9)
    state = fd.append(state, [[3, 4, 5], [6, -1, 8]], mask=[[0, 0, 1], [1, 0, 1]])
    assert (state.new_ids.tolist(), state.new_mask.tolist()) == ([[5, 9], [6, 8]], [[True, False], [True, True]])
