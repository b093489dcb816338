"""`append`, `rewind`, `select_rows` and the readers, on a model that counts."""

import dataclasses

import pytest
import torch
from torch.utils import _pytree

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


def test_a_rewind_reopens_only_the_rows_that_it_shortens():
    state = fd.append(fd.init(counter(), [[1], [1]], max_new_tokens=2), [[3, 4], [5, 6]])
    assert fd.rewind(state, [1, 0]).finish_reason.tolist() == [NONE, LENGTH]


def test_a_live_row_has_its_logits_although_its_next_token_is_bad():
    model = counter()
    state = fd.forward(model, fd.append(fd.init(model, [[1], [1]], max_new_tokens=5), [[3, 4], [5, 6]]))
    before, after = fd.forward_each(model, fd.rewind(state, 1), [[-1], [8]])
    assert before.logits.argmax(-1).tolist() == [4, 6]
    assert after.finish_reason.tolist() == [FAILED, NONE]


def test_rows_are_selected_by_mask_by_negative_index_or_not_at_all():
    model = counter()
    state = fd.with_extras(fd.init(model, [[1], [2], [3]], max_new_tokens=1), tag=[10, 20, 30])
    assert fd.select_rows(state, [True, False, True]).extras["tag"].tolist() == [10, 30]
    assert fd.select_rows(state, [-1]).ids.tolist() == [[3]]
    assert fd.completions(fd.greedy_step(model, fd.select_rows(state, []))) == []


def test_a_state_is_frozen_a_pytree_and_brief():
    state = fd.forward(counter(), fd.init(counter(), [[1, 2]] * 100, max_new_tokens=1))
    with pytest.raises(dataclasses.FrozenInstanceError):
        state.logits = None
    leaves, structure = _pytree.tree_flatten(state)
    assert all(isinstance(leaf, torch.Tensor) for leaf in leaves)
    assert torch.equal(_pytree.tree_unflatten(leaves, structure).logits, state.logits)
    assert len(repr(state)) < 400


def test_the_resizing_helpers_crop_on_the_right():
    assert fd.resize_mask(torch.tensor([[0, 1, 1]]), 2).tolist() == [[0, 1]]
    assert fd.resize_token_type_ids(torch.tensor([[0, 1, 2]]), 2).tolist() == [[0, 1]]
