"""`rewind`, and how far it is cheap."""

import fdecode as fd
from tests.support.families import family
from tests.support.spies import calls_to, token_counts
from tests.support.toys import counter


def test_a_rewind_reopens_only_the_rows_that_it_shortens():
    state = fd.append(fd.init(counter(), [[1], [1]], max_new_tokens=2), [[3, 4], [5, 6]])
    assert fd.rewind(state, [1, 0]).finish_reason.tolist() == [fd.Finish.NONE, fd.Finish.LENGTH]


def test_a_rewind_recomputes_only_past_its_limit():
    tiny = family("own_cache_no_axis")
    state = fd.init(tiny.model, **tiny.batch(tiny.rows([20])), max_new_tokens=20, eos_token_id=[])
    state = fd.forward_each(tiny.model, fd.forward(tiny.model, fd.append(state, [[3] * 9])), [[4, 5, 6]])[-1]
    limit = fd.extend.rewind_limit(state)
    with calls_to(tiny.module) as calls:
        for count in (limit, limit + 1):
            fd.forward(tiny.model, fd.append(fd.rewind(state, count), [7]))
    assert token_counts(calls) == [1, 32 - limit]
