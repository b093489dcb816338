"""`optimize(compile=True)`: the same laws, with our own kernel for the matmuls."""

import warnings
from functools import partial

import pytest
import torch

import fdecode as fd
from fdecode.tuning.native import store
from tests.support import real
from tests.support.families import ALL, assert_close, build
from tests.support.marks import slow_but
from tests.support.walk import Walk
from tests.tuning.support import assert_loops_agree, assert_serves_bfloat16


def compile_strictly(model):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not compiled")
        return fd.optimize(model, compile=True)


def in_float32(name, seed=0):
    tiny = build(name, seed)
    tiny.module.float()
    return tiny


@pytest.mark.parametrize("name", slow_but([name for name in ALL if name != "plain"], "llama", "t5", "own_cache"))
def test_the_laws_hold(name):
    tiny = in_float32(name)
    generator = torch.get_rng_state()
    model = compile_strictly(tiny.model)
    assert torch.equal(torch.get_rng_state(), generator)
    assert "BlockedLinear" in repr(model.parts.module)
    assert fd.optimize(model, compile=True) is model
    assert_loops_agree(tiny, model)
    Walk(tiny, 0, model).go(10)


def test_bfloat16_is_compiled():
    assert_serves_bfloat16(compile_strictly)


@pytest.mark.slow
@pytest.mark.real
@pytest.mark.parametrize("name", [real.DISTILGPT2, real.T5])
def test_real_models_give_transformers_tokens(name):
    module, tokenizer = real.load(name)
    model, inputs = (
        compile_strictly(fd.wrap(module)),
        tokenizer("summarize: The sky is blue. " * 20, return_tensors="pt"),
    )
    for options in ({}, {"num_beams": 4}):
        options = {**inputs, **options, "min_new_tokens": 12, "max_new_tokens": 12}
        assert torch.equal(fd.generate(model, **options), module.generate(**options))


def test_a_users_hook_is_not_compiled_away():
    tiny = in_float32("llama")
    tiny.module.model.norm.register_forward_hook(lambda _, __, outputs: -outputs)
    Walk(tiny, 0, compile_strictly(tiny.model)).go(6)


@pytest.mark.usefixtures("no_compiler")
def test_without_a_compiler_it_warns_and_optimizes():
    tiny = in_float32("llama")
    with pytest.warns(UserWarning, match=r"no C\+\+ compiler"):
        model = fd.optimize(tiny.model, compile=True)
    (row,) = tiny.rows([4])
    assert_close(fd.forward(model, fd.init(model, [row.prompt], max_new_tokens=1)).logits[0], tiny.oracle(row))
    assert "FusedRMSNorm" in repr(model.parts.module)


def test_a_stored_file_is_built_again_only_if_it_is_damaged_and_a_failed_build_leaves_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("FDECODE_CACHE", str(tmp_path))
    builds = []

    def load(path):
        if path.read_text() != "whole":
            raise RuntimeError
        return path

    def fail(path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.stored("file", [1], fail, load)
    assert not list(tmp_path.iterdir())
    get = partial(store.stored, "file", build=lambda path: builds.append(path.write_text("whole")), load=load)
    assert get([1]) == get([1]) != get([2])
    get([1]).write_text("damaged")
    assert (get([1]).read_text(), len(builds)) == ("whole", 3)
