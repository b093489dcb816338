"""`optimize`: the same model, faster, and frozen."""

import copy
import gc
import os
import pickle
import platform
import shutil
import subprocess
import warnings
import weakref

import pytest
import torch
from torch import nn

import fdecode as fd
from fdecode.tuning.layers import packed
from fdecode.tuning.layers.linear import LaidOutLinear
from fdecode.tuning.layers.merged import merge
from fdecode.tuning.layers.norms import fuse_rms_norm
from tests.support.families import ALL, assert_close, build
from tests.support.loops import greedy
from tests.support.walk import Walk
from tests.tuning.support import assert_loops_agree, in_float32


def packed_layers(model):
    return [layer for layer in model.parts.module.modules() if isinstance(layer, LaidOutLinear)]


@pytest.mark.parametrize("name", ALL)
@pytest.mark.rotates(6)
def test_the_cache_is_invisible_when_optimized(name):
    tiny = in_float32(name)
    model = fd.optimize(tiny.model)
    assert packed_layers(model) and not packed_layers(tiny.model)
    assert fd.optimize(model) is fd.optimize(model, compile=False) is model
    Walk(tiny, 0, model).go(8)


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("name", ALL)
@pytest.mark.rotates(2)
def test_without_a_compiler_torchs_kernels_serve_and_it_warns_only_when_asked(name, recwarn):
    tiny = in_float32(name)
    model = fd.optimize(tiny.model)
    assert bool(packed_layers(model)) == torch.backends.mkldnn.is_available() and not recwarn
    with pytest.warns(UserWarning, match=r"not compiled: there is no C\+\+ compiler"):
        fd.optimize(tiny.model, compile=True)
    Walk(tiny, 0, model).go(8)


@pytest.mark.parametrize("compiler", ["false", "'", " "])
def test_a_broken_compiler_is_named(compiler, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    with pytest.warns(UserWarning, match="not compiled: (`false` failed|CXX is not a command)"):
        fd.optimize(in_float32("gpt2").model, compile=True)


def test_compile_false_never_calls_a_compiler_and_can_be_taken_back(monkeypatch, tmp_path):
    tiny = in_float32("llama")
    with monkeypatch.context() as patch:
        patch.setenv("FDECODE_CACHE", str(tmp_path))
        patch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("a program was started"))
        plain = fd.refresh(fd.optimize(tiny.model, compile=False), tiny.model)
        fd.quantize(plain)
    model, (row,) = fd.optimize(plain, compile=True), tiny.rows([4])
    assert model.parts.method.shortfall() is None
    assert_close(fd.forward(model, fd.init(model, [row.prompt], max_new_tokens=1)).logits[0], tiny.oracle(row))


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
    assert not packed_layers(fd.optimize(fd.wrap(nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8))), compile=False))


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
@pytest.mark.rotates(1)
def test_every_loop_gives_the_same_tokens_on_torchs_kernels(name):
    tiny = in_float32(name)
    assert_loops_agree(tiny, fd.optimize(tiny.model, compile=False))


def test_bfloat16_is_served_by_torchs_kernels():
    tiny = build("llama")
    (row,) = tiny.rows([6])
    expected, model = tiny.oracle(row, [3]), fd.optimize(fd.wrap(tiny.module.bfloat16()), compile=False)
    state = fd.forward(model, fd.append(fd.forward(model, fd.init(model, [row.prompt], max_new_tokens=2)), [3]))
    torch.testing.assert_close(state.logits[0].double(), expected, atol=0.15, rtol=0)


def test_a_snapshot_can_be_deep_copied_but_not_pickled():
    model = fd.optimize(fd.wrap(build("gpt2").module.float()))
    assert torch.equal(fd.generate(copy.deepcopy(model), [[3, 4]]), fd.generate(model, [[3, 4]]))
    with pytest.raises(fd.DecodeError, match="cannot be pickled"):
        pickle.dumps(model)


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


@pytest.mark.parametrize(("system", "reason"), [("Darwin", "xcode-select --install"), ("Linux", "failed")])
def test_a_mac_without_its_tools_or_a_compiler_that_fails_costs_only_speed(system, reason, monkeypatch, tmp_path):
    (tmp_path / "xcode-select").symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CXX", "/usr/bin/false")
    monkeypatch.setattr(platform, "system", lambda: system)
    model = fd.wrap(build("gpt2").module.float())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(fd.generate(fd.optimize(model), [[3, 4]]), fd.generate(model, [[3, 4]]))
    with pytest.warns(UserWarning, match=reason):
        fd.optimize(model, compile=True)
