"""The `State` itself."""

import dataclasses

import pytest
import torch
from torch.utils import _pytree

import fdecode as fd
from tests.support.toys import counter


def test_a_state_is_frozen_a_pytree_and_brief():
    state = fd.forward(counter(), fd.init(counter(), [[1, 2]] * 100, max_new_tokens=1))
    with pytest.raises(dataclasses.FrozenInstanceError):
        state.logits = None
    leaves, structure = _pytree.tree_flatten(state)
    assert all(isinstance(leaf, torch.Tensor) for leaf in leaves)
    assert torch.equal(_pytree.tree_unflatten(leaves, structure).logits, state.logits)
    assert len(repr(state)) < 400
