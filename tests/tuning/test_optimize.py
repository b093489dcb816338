"""`optimize`: the same model, faster, and frozen."""

import pytest
import torch
from torch import nn

import fdecode as fd
from fdecode.tuning import packed
from fdecode.tuning.merged import merge
from fdecode.tuning.norms import fuse_rms_norm
from tests.support.families import ALL, build
from tests.support.loops import greedy
from tests.support.walk import Walk


@pytest.fixture(autouse=True)
def _pack_tiny_layers_too(monkeypatch):
    monkeypatch.setattr(packed, "_SMALLEST", 0)


def packed_layers(model):
    return [layer for layer in model.anatomy.module.modules() if isinstance(layer, packed.PackedLinear)]


@pytest.mark.parametrize("name", ALL)
def test_the_cache_is_invisible_when_optimized(name):
    tiny = build(name)
    tiny.module.float()
    model = fd.optimize(tiny.model)
    assert packed_layers(model) or not torch.backends.mkldnn.is_available()
    assert not packed_layers(tiny.model)
    Walk(tiny, 0, model).go(8)


@pytest.mark.parametrize("name", ["gpt2", "plain", "own_cache"])
def test_wrap_is_live_and_optimize_is_a_snapshot(name):
    tiny = build(name)
    tiny.module.float()
    optimized = fd.optimize(tiny.model)

    def decode(model):
        return fd.completions(greedy(model, fd.init(model, [[3, 4]], max_new_tokens=8, eos_token_id=[])))

    before = decode(tiny.model)
    tiny.module.load_state_dict(build(name, seed=1).module.state_dict())
    assert decode(optimized) == before != decode(tiny.model)


def test_a_snapshot_takes_the_caches_of_the_weights_that_it_copied():
    tiny = build("llama")
    state = fd.greedy_step(tiny.model, fd.init(tiny.model, [[3, 4]], max_new_tokens=5))
    assert fd.completions(greedy(fd.optimize(tiny.model), state)) == fd.completions(greedy(tiny.model, state))


def test_layers_that_it_does_not_know_are_left_alone():
    class Doubled(nn.Linear):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    hooked = nn.Linear(8, 8)
    hooked.register_forward_hook(lambda _, __, outputs: -outputs)
    module = nn.Sequential(nn.Embedding(8, 8), Doubled(8, 8), hooked)
    assert torch.equal(fd.generate(fd.optimize(fd.wrap(module)), [[1]]), fd.generate(module, [[1]]))
    assert not packed_layers(fd.optimize(fd.wrap(module)))


def test_without_the_private_operators_the_default_kernel_stays(monkeypatch):
    monkeypatch.setattr(packed, "_can_pack", packed._can_pack.__wrapped__)
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert not packed_layers(fd.optimize(fd.wrap(nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8)))))


def test_a_bare_function_is_refused():
    with pytest.raises(fd.DecodeError, match="bare function"):
        fd.optimize(fd.wrap(lambda ids: torch.zeros(*ids.shape, 3)))


@pytest.mark.parametrize("name", ["llama", "gemma3", "t5"])
def test_projections_are_merged_and_norms_fused(name):
    tiny = build(name)
    tiny.module.float()
    kinds = [type(layer).__name__ for layer in fd.optimize(tiny.model).anatomy.module.modules()]
    assert kinds.count("MergedPart") == (12 if name == "t5" else 10)
    assert "FusedRMSNorm" in kinds
    assert not any(kind.endswith("Norm") for kind in set(kinds) - {"FusedRMSNorm"})


def test_merged_layers_are_right_in_any_order_and_on_any_inputs():
    layers = [nn.Linear(4, size).requires_grad_(False) for size in (2, 3)]
    parts, first, second = merge(layers), torch.randn(2, 4), torch.randn(2, 4)
    for index, inputs, changed in ((1, first, 0), (0, first, 0), (0, first, 0), (1, second, 0), (0, second, 1)):
        if changed:
            inputs.add_(1)
        torch.testing.assert_close(parts[index](inputs), layers[index](inputs))
    torch.testing.assert_close(parts[1].weight + 0, layers[1].weight)


@pytest.mark.parametrize("layer", [nn.LayerNorm(8, bias=False), nn.GroupNorm(2, 8), nn.PReLU(8)])
def test_other_layers_are_not_taken_for_an_rms_norm(layer):
    assert fuse_rms_norm(layer) is None
