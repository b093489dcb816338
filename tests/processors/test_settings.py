"""Parameters by row and by name."""

from functools import partial

import pytest
import torch

import fdecode as fd
from tests.support.toys import counter

MODEL = counter()


def test_only_a_name_follows_its_rows():
    state = fd.init(MODEL, [[1], [1]], max_new_tokens=9, eos_token_id=3)
    state = fd.select_rows(fd.with_extras(state, least=[0, 3]), [1, 0, 1])
    done = fd.run(partial(fd.greedy_step, MODEL, process=fd.min_new_tokens("least")), state)
    assert fd.completions(done) == [[2, 0, 1, 2, 3], [2, 3], [2, 0, 1, 2, 3]]
    with pytest.raises(fd.DecodeError, match=r"2 values.*3 rows.*with_extras"):
        fd.greedy_step(MODEL, state, process=fd.min_new_tokens(torch.tensor([0, 3])))


def test_a_missing_name_is_refused_and_a_bad_value_fails_its_row():
    state, step = fd.init(MODEL, [[1], [1]], max_new_tokens=1), partial(fd.sample_step, MODEL, process=fd.top_p("p"))
    with pytest.raises(fd.DecodeError, match="'p'"):
        step(state)
    assert step(fd.with_extras(state, p=[0.5, 1.5])).finish_reason.tolist() == [fd.Finish.LENGTH, fd.Finish.FAILED]


def test_tokens_are_suppressed_always_or_at_the_start():
    def decode(process):
        return fd.completions(
            fd.run(partial(fd.greedy_step, MODEL, process=process), fd.init(MODEL, [1], max_new_tokens=3))
        )

    assert decode(fd.suppress_tokens([2])) == [[0, 1, 0]]
    assert decode(fd.suppress_tokens([2], at_start=True)) == [[0, 1, 2]]
    with pytest.raises(fd.DecodeError, match="id 10"):
        decode(fd.suppress_tokens([10]))
