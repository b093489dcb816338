"""Setting completions aside and putting them back."""

import pytest
import torch

import fdecode as fd
from tests.support.families import assert_close, family
from tests.support.spies import calls_to, token_counts
from tests.support.toys import counter


def test_a_completion_keeps_the_cache_of_the_tokens_that_agree():
    tiny = family("llama")
    rows = tiny.rows([4, 6])
    start = fd.init(tiny.model, **tiny.batch(rows), max_new_tokens=[9, 3], record="logprobs", eos_token_id=[])
    old, new = (fd.forward_each(tiny.model, start, [tokens] * 2)[-1] for tokens in ([3, 4, 5, 6], [3, 4, 7, 8, 9]))
    state = fd.extend.with_completion(old, fd.extend.completion_of(new))
    assert fd.completions(state) == [[3, 4, 7, 8, 9], [3, 4, 7]]
    assert state.finished.tolist() == [False, True]
    assert torch.equal(state.record.raw_logprobs, new.record.raw_logprobs)
    with calls_to(tiny.module) as calls:
        state = fd.forward(tiny.model, state)
    assert_close(state.logits[0], tiny.oracle(rows[0], [3, 4, 7, 8, 9]))
    assert token_counts(calls) == [3]


@pytest.mark.parametrize("other", [{"input_ids": [[1], [2]]}, {"input_ids": [[1]], "record": "logprobs"}])
def test_a_completion_of_other_rows_or_records_is_refused(other):
    completion = fd.extend.completion_of(fd.init(counter(), **other, max_new_tokens=1))
    with pytest.raises(fd.DecodeError, match="`completion` must have"):
        fd.extend.with_completion(fd.init(counter(), [[1]], max_new_tokens=1), completion)


def test_a_completion_meets_the_budget_of_the_state_that_takes_it():
    completion = fd.extend.completion_of(fd.append(fd.init(counter(), [[1]], max_new_tokens=5), [[2, 3, 4]]))
    assert fd.extend.with_completion(fd.init(counter(), [[1]], max_new_tokens=3), completion).finished.all()
    with pytest.raises(fd.DecodeError, match="max_new_tokens"):
        fd.extend.with_completion(fd.init(counter(), [[1]], max_new_tokens=2), completion)
