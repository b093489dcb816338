"""`select_rows` and `select_among`."""

import pytest
import torch

import fdecode as fd
from tests.support.toys import counter


def test_rows_are_selected_by_mask_by_negative_index_or_not_at_all():
    model = counter()
    state = fd.with_extras(fd.init(model, [[1], [2], [3]], max_new_tokens=1), tag=[10, 20, 30])
    assert fd.select_rows(state, [True, False, True]).extras["tag"].tolist() == [10, 30]
    assert fd.select_rows(state, [-1]).ids.tolist() == [[3]]
    assert fd.completions(fd.greedy_step(model, fd.select_rows(state, []))) == []


def test_with_keep_keys_copies_draw_what_their_row_would():
    state = fd.init(counter(), [[1], [2]], max_new_tokens=1, seed=0)
    assert torch.equal(fd.noise(fd.select_rows(state, [1, 1, 0], keep_keys=True), 3), fd.noise(state, 3)[[1, 1, 0]])


def test_each_group_picks_among_its_own_rows():
    state = fd.init(counter(), [[1], [2], [3], [4]], max_new_tokens=1, seed=0)
    picked, expected = fd.extend.select_among(state, [[1, 1, 0], [0, 1, 0]]), fd.select_rows(state, [1, 1, 0, 2, 3, 2])
    assert picked.ids.tolist() == expected.ids.tolist() and fd.noise(picked, 2).equal(fd.noise(expected, 2))
    for picks, cause in (([[2], [0]], "holds 2"), ([[0], [0], [0]], "equal groups"), ([0], "groups, n")):
        with pytest.raises(fd.DecodeError, match=cause):
            fd.extend.select_among(state, picks)
