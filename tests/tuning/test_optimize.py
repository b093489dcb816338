"""`optimize`: the same model, faster, and frozen."""

import copy
import gc
import weakref

import peft
import pytest
import torch
from torch import nn

import fdecode as fd
from fdecode.tuning.layers import packed
from fdecode.tuning.layers.merged import merge
from fdecode.tuning.layers.norms import fuse_rms_norm
from tests.support.families import ALL, Family, build
from tests.support.loops import greedy
from tests.support.walk import Walk
from tests.tuning.support import assert_loops_agree, assert_serves_bfloat16


def packed_layers(model):
    return [layer for layer in model.parts.module.modules() if isinstance(layer, packed.PackedLinear)]


@pytest.mark.parametrize("name", ALL)
def test_the_cache_is_invisible_when_optimized(name):
    tiny = build(name)
    tiny.module.float()
    model = fd.optimize(tiny.model)
    assert bool(packed_layers(model)) == torch.backends.mkldnn.is_available()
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
    monkeypatch.setattr(packed, "_working_kinds", packed._working_kinds.__wrapped__)
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert not packed_layers(fd.optimize(fd.wrap(nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8)))))


def test_a_bare_function_is_refused():
    with pytest.raises(fd.DecodeError, match="bare function"):
        fd.optimize(fd.wrap(lambda ids: torch.zeros(*ids.shape, 3)))


@pytest.mark.parametrize("name", ["llama", "gemma3", "t5"])
def test_projections_are_merged_and_norms_fused(name):
    tiny = build(name)
    tiny.module.float()
    kinds = [type(layer).__name__ for layer in fd.optimize(tiny.model).parts.module.modules()]
    assert kinds.count("MergedPart") == (12 if name == "t5" else 10)
    assert "FusedRMSNorm" in kinds
    assert not any(kind.endswith("Norm") for kind in set(kinds) - {"FusedRMSNorm"})


def test_merged_layers_are_right_in_any_order_and_on_any_inputs():
    layers = [nn.Linear(4, size).requires_grad_(False) for size in (2, 3)]
    parts, first, second = merge(layers, packed.pack), torch.randn(2, 4), torch.randn(2, 4)
    for index, inputs, changed in ((1, first, 0), (0, first, 0), (0, first, 0), (1, second, 0), (0, second, 1)):
        if changed:
            inputs.add_(1)
        torch.testing.assert_close(parts[index](inputs), layers[index](inputs))
    torch.testing.assert_close(parts[1].weight + 0, layers[1].weight)


@pytest.mark.parametrize("layer", [nn.LayerNorm(8, bias=False), nn.GroupNorm(2, 8), nn.PReLU(8)])
def test_other_layers_are_not_taken_for_an_rms_norm(layer):
    assert fuse_rms_norm(layer) is None


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_every_loop_gives_the_same_tokens_when_optimized(name):
    tiny = build(name)
    tiny.module.float()
    assert_loops_agree(tiny, fd.optimize(tiny.model))


def test_bfloat16_is_served():
    assert_serves_bfloat16(fd.optimize)


def test_a_snapshot_can_be_deep_copied():
    model = fd.optimize(fd.wrap(build("gpt2").module.float()))
    assert torch.equal(fd.generate(copy.deepcopy(model), [[3, 4]]), fd.generate(model, [[3, 4]]))


def test_an_adapters_layers_are_left_alone_and_still_count():
    base = build("llama").module.float()
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).eval()
    model = fd.optimize(fd.wrap(adapted))
    attention = model.parts.module.base_model.model.model.layers[0].self_attn
    assert type(attention.q_proj.base_layer) is nn.Linear
    Walk(Family("llama", adapted, model), 0).go(6)


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_the_weights_are_held_once_when_the_original_is_dropped(name):
    module = build(name).module.float()
    size = sum(weight.nbytes for weight in module.parameters())
    tied = module.get_output_embeddings().weight is module.get_input_embeddings().weight
    size += tied * module.get_output_embeddings().weight.nbytes
    originals = [weakref.ref(weight.untyped_storage()) for weight in module.parameters() if weight.ndim == 2]
    model = fd.optimize(fd.wrap(module))
    del module
    gc.collect()
    fd.generate(model, [[3, 4]], max_new_tokens=3)
    assert not any(original() for original in originals)
    layers = packed_layers(model)
    assert not any("dense" in vars(layer.weight) for layer in layers)
    kept = sum(weight.nbytes for weight in model.parts.module.parameters())
    assert kept + sum(4 * layer.in_features * layer.out_features for layer in layers) <= size
