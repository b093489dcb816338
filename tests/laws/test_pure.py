"""Law 1: no call changes anything, and an old state stays good."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils import _pytree

import fdecode as fd
from tests.support.families import CORE, SUBJECTS, TRANSFORMERS, WIDTH, assert_close, family
from tests.support.loops import LOOPS, sampled, serves
from tests.support.toys import counter


def fingerprint(module, inputs):
    configs = [getattr(module, name).to_dict() for name in ("config", "generation_config") if hasattr(module, name)]
    tensors = [*module.state_dict().values(), *module.buffers(), *inputs.values(), torch.get_rng_state()]
    layers = [(layer.training, sorted(vars(layer))) for layer in module.modules()]
    return configs, layers, [tensor.tolist() for tensor in tensors]


def visible(state):
    fields = (state.ids, state.mask, state.new_length, state.finish_reason, state.logits, fd.noise(state, 2))
    return [field.tolist() for field in fields]


@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.rotates(4, name=CORE)
def test_no_loop_changes_its_inputs_the_module_or_its_config(name):
    tiny, seed = family(name), 0
    inputs = tiny.batch(tiny.rows([2, 5], seed))
    if tiny.name in TRANSFORMERS:  # on its first such call, transformers itself adds hooks that stay idle
        tiny.module(**inputs, output_hidden_states=True)
    if "pixel_values" in inputs:  # and an image tower gets those only when it is asked itself
        tiny.module.model.vision_tower(inputs["pixel_values"], output_hidden_states=True)
    before = fingerprint(tiny.module, inputs)
    state = fd.forward(tiny.model, fd.init(tiny.model, **inputs, max_new_tokens=3, seed=seed))
    seen = visible(state)
    for loop in (loop for key, loop in LOOPS.items() if serves(key, tiny)):
        loop(tiny.model, state)
    assert visible(state) == seen
    fd.generate(tiny.model, **inputs, max_new_tokens=2)
    assert fingerprint(tiny.module, inputs) == before


@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.rotates(5)
def test_one_prefilled_state_is_continued_from_several_threads(name):
    tiny = family(name)
    fresh = fd.init(tiny.model, **tiny.batch(tiny.rows([9, 12])), max_new_tokens=6, eos_token_id=[], seed=0)
    prefilled = fd.forward(tiny.model, fresh)

    def finish(state, seed):
        return fd.completions(sampled(tiny.model, fd.reseed(state, seed)))

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(partial(finish, prefilled), range(3)))
    assert together == [finish(fresh, seed) for seed in range(3)]
    assert together[0] != together[1]


def test_threads_that_rewind_and_reorder_one_state_do_not_disturb_each_other():
    tiny = family("llama")
    (row,) = tiny.rows([20])
    state = fd.forward(tiny.model, fd.init(tiny.model, [row.prompt], max_new_tokens=20, eos_token_id=[], seed=0))
    state = fd.forward(tiny.model, fd.append(fd.select_rows(state, [0, 0]), [[3, 4, 5], [6, 7, 8]]))

    def branch(token):
        edited = fd.rewind(state, token % 3) if token % 2 else fd.select_rows(state, [1, 0])
        return fd.forward(tiny.model, fd.append(edited, [token, token]))

    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(branch, range(3, 47)):
            for logits, new in zip(result.logits, fd.completions(result), strict=True):
                assert_close(logits, tiny.oracle(row, new))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, partial(_pytree.tree_map, lambda leaf: leaf)])
def test_a_copy_of_a_state_outlives_what_is_done_to_the_original(duplicate):
    tiny = family("llama")
    (row,) = tiny.rows([12])
    state = fd.init(tiny.model, [row.prompt], max_new_tokens=9, eos_token_id=[])
    state = fd.forward(tiny.model, fd.append(state, [[3, 4, 5]]))
    twin = duplicate(state)
    fd.forward(tiny.model, fd.append(fd.rewind(state, 2), [[9, 9]]))
    assert_close(fd.forward(tiny.model, fd.append(twin, [6])).logits[0], tiny.oracle(row, [3, 4, 5, 6]))


def test_a_state_does_not_follow_later_changes_to_the_callers_tensors():
    ids, budget, extra = torch.tensor([[1, 2]]), torch.tensor([2]), torch.tensor([0.5])
    state = fd.with_extras(fd.init(counter(), ids, max_new_tokens=budget), extra=extra)
    for tensor in (ids, budget, extra):
        tensor.zero_()
    state = fd.run(partial(fd.greedy_step, counter()), state)
    assert (state.ids.tolist(), state.extras["extra"].tolist()) == ([[1, 2, 3, 4]], [0.5])


def test_nor_to_the_callers_encoder_outputs():
    model, encoded, mask = family("t5").model, torch.randn(1, 3, WIDTH).double(), torch.tensor([[True, True, False]])
    state = fd.init(model, encoder_outputs=encoded, attention_mask=mask, max_new_tokens=2)
    expected = fd.forward(model, state).logits
    encoded.zero_(), mask.fill_(True)
    assert torch.equal(fd.forward(model, state).logits, expected)


def test_a_processor_that_writes_into_its_argument_harms_no_state():
    model = counter()
    state = fd.forward(model, fd.init(model, [[1]], max_new_tokens=1))
    assert fd.completions(fd.greedy_step(model, state, process=lambda logits, _: logits.neg_())) == [[0]]
    assert fd.completions(fd.greedy_step(model, state)) == [[2]]


def test_a_state_made_in_inference_mode_goes_on_outside_it():
    tiny = family("gpt2")
    (row,) = tiny.rows([8])
    with torch.inference_mode():
        state = fd.forward(tiny.model, fd.init(tiny.model, [row.prompt], max_new_tokens=3))
    assert_close(fd.forward(tiny.model, fd.append(state, [5])).logits[0], tiny.oracle(row, [5]))
