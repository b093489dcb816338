"""Hooks and replaced `forward`s that treat each token alone do not cost a model its packing."""

import copy
import pickle
from functools import partial
from types import MethodType
from unittest import mock

import pytest
import torch

import fdecode as fd
from tests.hf.test_packing import is_packed
from tests.support.families import WIDTH, Row, assert_close, build
from tests.support.spies import tokens_run
from tests.support.walk import Walk

VECTOR = torch.linspace(-1, 1, WIDTH, dtype=torch.float64)


def steered(forward, *args, **kwargs):
    return forward(*args, **kwargs) + VECTOR


def by_closure(layer):
    old = layer.forward
    layer.forward = lambda *args, **kwargs: steered(old, *args, **kwargs)


def by_method(layer):
    layer.forward = MethodType(lambda self, *args, **kwargs: steered(type(self).forward, self, *args, **kwargs), layer)


class Counting:
    def __init__(self, old):
        self.old, self.calls = old, 0

    def __call__(self, *args, **kwargs):
        self.calls += 1
        return steered(self.old, *args, **kwargs)


STEERINGS = {
    "an object": lambda layer: setattr(layer, "forward", Counting(layer.forward)),
    "a hook": lambda layer: layer.register_forward_hook(lambda _, __, output: output + VECTOR),
    "a hook before": lambda layer: layer.register_forward_pre_hook(lambda _, inputs: (inputs[0] + VECTOR, *inputs[1:])),
    "a closure": by_closure,
    "a method": by_method,
    "a partial": lambda layer: setattr(layer, "forward", partial(steered, layer.forward)),
}


def steered_llama(way):
    tiny = build("llama")
    STEERINGS[way](tiny.module.model.layers[0])
    return tiny, fd.wrap(tiny.module, tokenwise_hooks=True)


@pytest.mark.parametrize("way", STEERINGS)
def test_a_steered_model_is_packed_only_on_the_promise_and_is_right(way):
    tiny, model = steered_llama(way)
    assert is_packed(tiny, model) and fd.explain(model).packed and not is_packed(tiny, fd.wrap(tiny.module))
    Walk(tiny, 0, model).go(6)
    state = fd.append(fd.init(model, [[3, 4, 5]] * 2, max_new_tokens=2), [[6, 7], [8, 9]])
    with tokens_run(tiny.module) as counts:
        logprobs = fd.token_logprobs(model, state)
    assert counts == [5]
    assert_close(logprobs[1, 1], tiny.oracle(Row([3, 4, 5]), [8]).log_softmax(-1)[9])


def test_a_hook_is_given_its_own_layer_and_all_tokens_as_one_row():
    tiny, seen = build("llama"), {}
    layer, model = tiny.module.model.layers[1].self_attn, fd.wrap(tiny.module, tokenwise_hooks=True)
    layer.register_forward_hook(lambda own, _, output: seen.update({own: output[0].shape}))
    fd.forward(model, fd.init(model, [[3, 4, 5], [6]], max_new_tokens=1))
    assert seen == {layer: (1, 4, WIDTH)}


def test_an_object_in_place_of_a_forward_keeps_what_it_counts():
    tiny, model = steered_llama("an object")
    bound = fd.wrap(tiny.module, params={}, tokenwise_hooks=True)
    assert fd.generate(model, [[3, 4]], max_new_tokens=3).equal(fd.generate(bound, [[3, 4]], max_new_tokens=3))
    assert tiny.module.model.layers[0].forward.calls == 6
    assert pickle.loads(pickle.dumps(bound.parts.module)).model.layers[0].forward.calls == 6


def test_no_trial_runs_a_hook_on_the_embeddings():
    module, seen = copy.deepcopy(build("llama").module), []
    module.model.embed_tokens.register_forward_hook(lambda _, __, output: seen.append(1) or output + VECTOR)
    assert fd.explain(fd.wrap(module, tokenwise_hooks=True)).packed and not seen


def test_the_promise_does_not_keep_a_cache_across_a_change_of_steering():
    tiny = build("llama")
    model = fd.wrap(tiny.module, tokenwise_hooks=True)
    state = fd.append(fd.forward(model, fd.init(model, [[3, 4]], max_new_tokens=2)), [5])
    STEERINGS["a hook"](tiny.module.model.layers[0])
    with pytest.raises(fd.DecodeError, match="other weights"):
        fd.forward(model, state)


def test_a_forward_that_would_miss_the_packed_call_is_not_packed():
    tiny = build("llama")
    kept = {"old": (layer := tiny.module.model.layers[0]).forward}
    layer.forward = lambda *args, **kwargs: steered(kept["old"], *args, **kwargs)
    model = fd.wrap(tiny.module, tokenwise_hooks=True)
    assert "cannot be pointed at a copy" in fd.explain(model).reasons[0]
    Walk(tiny, 0, model).go(4)


@pytest.mark.parametrize("way", ["a closure", "a partial", "an object"])
def test_a_replaced_forward_runs_the_weights_of_a_snapshot_and_of_params(way):
    tiny, model = steered_llama(way)
    expected, params = tiny.oracle(Row([3, 4])), {name: each.clone() for name, each in tiny.module.named_parameters()}
    copies = fd.optimize(model), fd.wrap(tiny.module, params=params, tokenwise_hooks=True)
    tiny.module.model.layers[0].mlp.down_proj.weight.data.zero_()
    for each in copies:
        assert fd.explain(each).packed
        assert_close(fd.forward(each, fd.init(each, [[3, 4]], max_new_tokens=1)).logits[0], expected)


def test_a_module_that_accelerate_has_prepared_for_mixed_precision_needs_no_promise():
    accelerate, tiny = pytest.importorskip("accelerate"), build("llama")
    with mock.patch.dict(accelerate.state.AcceleratorState._shared_state, clear=True):  # it is one for the process
        accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
        module, other = accelerator.prepare(tiny.module.float()), accelerator.prepare(build("llama").module.float())
        assert fd.explain(fd.wrap(accelerator.unwrap_model(other, keep_fp32_wrapper=False))).packed
    model, (row,) = fd.wrap(module), tiny.rows([40])
    assert "forward" in vars(module) and fd.explain(model).packed
    with tokens_run(module) as counts:
        state = fd.forward(model, fd.init(model, [row.prompt] * 8, max_new_tokens=1))
        fd.token_logprobs(model, fd.append(state, [5] * 8)).sum().backward()
    assert counts == [40, 40] and module.lm_head.weight.grad.any()
    assert torch.equal(state.logits, state.logits.bfloat16().float())  # so it did compute in bfloat16
    torch.testing.assert_close(state.logits[0].double(), tiny.oracle(row), atol=0.1, rtol=0)
    assert fd.explain(fd.optimize(model)).fast
    by_closure(module)
    assert not fd.explain(model).packed


@pytest.mark.parametrize(("make", "promise"), [(lambda tiny: tiny.module, "yes"), (lambda tiny: tiny.model, True)])
def test_a_promise_that_cannot_be_taken_is_refused(make, promise):
    with pytest.raises(fd.DecodeError, match="tokenwise_hooks"):
        fd.wrap(make(build("llama")), tokenwise_hooks=promise)
