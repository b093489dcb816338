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
    assert len(repr(state)) < 1000 and repr(state).endswith("and 84 more rows")


def test_a_state_and_a_search_print_a_table_of_their_rows():
    model = counter()
    state = fd.init(model, [[0, 1], [7]], max_new_tokens=[12, 3], eos_token_id=[], record="logprobs")
    for _ in range(10):
        state = fd.greedy_step(model, state)
    assert repr(state).splitlines() == [
        "State(batch_size=2, finished=1, logits=False, cache=True, record=['logprobs'])",
        "  row  prompt  new  left     end  logprob  new ids",
        "    0       2   10     2       -    -0.59  2 3 4 5 ... 9 0 1",
        "    1       1    3     0  length    -0.18  8 9 0",
    ]
    assert repr(fd.assisted_init(state, fd.prompt_lookup())) == f"AssistedState(drafted=0, accepted=0) of {state}"
    beams = fd.beam_step(model, fd.beam_init(state, 2))
    assert repr(beams) == f"BeamState(num_beams=2, steps=1) with the live beams of {beams.live}"
    beams = fd.beam_step(model, beams)
    assert repr(beams).startswith(f"BeamState(num_beams=2, steps=2, scores=[{beams.scores[0]:.2f}, ")
