"""`optimize(compile=True)`: the same laws, from a program that is built once."""

import functools
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import fdecode as fd
from fdecode.core.cache import keyvalues, shared_prefix
from fdecode.hf.tuning import compiled as compiled_module
from fdecode.tuning import program, replay
from fdecode.tuning.identity import facts_of
from fdecode.tuning.native import store
from tests.support import real
from tests.support.families import TRANSFORMERS, Family, assert_close, build
from tests.support.loops import greedy, sampled
from tests.support.marks import slow_but
from tests.support.spies import calls_to, query_lengths
from tests.support.walk import Walk
from tests.tuning.support import assert_loops_agree, assert_serves_bfloat16

UNCOMPILED = {
    "mixtral": "data-dependent",
    "mamba": "attention layers",
    "jamba": "attention layers",
    "lfm2": "attention layers",
}


def compile_strictly(model):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not compiled")
        return fd.optimize(model, compile=True)


def in_float32(name, seed=0):
    tiny = build(name, seed)
    tiny.module.float()
    return tiny


def check_laws(tiny, model):
    assert_loops_agree(tiny, model)
    for seed in range(3):
        walk = Walk(tiny, seed, model)
        walk.go(10, keep=seed != 1)
        for state, rows in walk.visited:
            walk.check(*walk.step(state, rows))


def check_threads(tiny, model):
    state = fd.forward(model, fd.init(model, **tiny.batch(tiny.rows([3, 4])), max_new_tokens=4, eos_token_id=[]))
    starts = [fd.reseed(state, seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda start: fd.completions(sampled(model, start)), starts))
    assert together == [fd.completions(sampled(tiny.model, start)) for start in starts]


def check_only_the_prompt_runs_uncompiled(tiny, model):
    state = fd.init(model, **tiny.batch(tiny.rows([3, 3])), max_new_tokens=5, eos_token_id=[])
    with calls_to(model.parts.module) as calls:
        greedy(model, state)
    assert query_lengths(calls) == [state.ids.shape[1]]


@pytest.mark.parametrize("name", slow_but([name for name in TRANSFORMERS if name not in UNCOMPILED], "llama"))
def test_the_laws_hold_and_the_program_is_built_once(name, monkeypatch, capsys):
    tiny = in_float32(name)
    generator = torch.get_rng_state()
    model = compile_strictly(tiny.model)
    assert torch.equal(torch.get_rng_state(), generator)
    assert "Compiling" in capsys.readouterr().err
    check_only_the_prompt_runs_uncompiled(tiny, model)
    check_threads(tiny, model)
    monkeypatch.setattr(shared_prefix, "_LEAST_SAVED", 1)  # so that these short prompts are shared too
    check_laws(tiny, model)

    # Other weights of the same shapes, optimized before, get the stored program.
    monkeypatch.setattr(program, "trace", functools.wraps(program.trace)(lambda *_: pytest.fail("traced again")))
    other = in_float32(name, seed=1)
    model = compile_strictly(fd.optimize(other.model))
    assert fd.optimize(model, compile=True) is model
    check_only_the_prompt_runs_uncompiled(other, model)
    Walk(other, 0, model).go(10)

    run = program.Program.__call__
    monkeypatch.setattr(program.Program, "__call__", lambda *arguments: run(*arguments).flip(-1))
    with pytest.warns(UserWarning, match="other logits"):
        Walk(other, 0, fd.optimize(other.model, compile=True)).go(4)


@pytest.mark.parametrize("name", slow_but(["mistral", "gpt2", "t5"], "mistral"))
def test_a_fixed_capacity_and_recorded_graphs_with_the_cpu_standing_in_for_a_gpu(name, monkeypatch):
    recorded, replayed = [], []

    def record(run, device):
        output = run().fill_(torch.nan)  # recording computes nothing
        recorded.append(device)
        return lambda: replayed.append(output.copy_(run())), output

    monkeypatch.setattr(keyvalues, "has_fixed_capacity", lambda device: True)
    monkeypatch.setattr(replay, "record", record)
    tiny = in_float32(name)
    model = compile_strictly(tiny.model)
    assert recorded, "the check after compiling must try a graph"
    recorded.clear(), replayed.clear()
    check_only_the_prompt_runs_uncompiled(tiny, model)
    assert (len(recorded), len(replayed)) == (1, 3)
    check_threads(tiny, model)
    check_laws(tiny, model)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_on_a_gpu(name):
    module = in_float32(name).module.cuda()
    tiny = Family(name, module, fd.wrap(module))
    model = compile_strictly(tiny.model)
    assert any(model.fn.run.graphs.values())
    check_only_the_prompt_runs_uncompiled(tiny, model)
    check_threads(tiny, model)
    assert_loops_agree(tiny, model)


@pytest.mark.slow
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


@pytest.mark.parametrize(("name", "reason"), [*UNCOMPILED.items(), ("own_cache", "not a transformers model")])
def test_a_step_that_cannot_be_compiled_warns_and_runs_with_compiled_matmuls(name, reason):
    tiny = in_float32(name)
    with pytest.warns(UserWarning, match=f"step is not compiled.*{reason}"):
        model = fd.optimize(tiny.model, compile=True)
    assert "BlockedLinear" in repr(model.parts.module)
    Walk(tiny, 0, model).go(6)


def test_a_users_hook_is_not_compiled_away():
    tiny = in_float32("llama")
    tiny.module.model.norm.register_forward_hook(lambda _, __, outputs: -outputs)
    with pytest.warns(UserWarning, match="hooks"):
        Walk(tiny, 0, fd.optimize(tiny.model, compile=True)).go(6)


@pytest.mark.usefixtures("no_compiler")
def test_without_a_compiler_it_warns_and_optimizes():
    tiny = in_float32("llama")
    with pytest.warns(UserWarning, match=r"no C\+\+ compiler"):
        model = fd.optimize(tiny.model, compile=True)
    (row,) = tiny.rows([4])
    assert_close(fd.forward(model, fd.init(model, [row.prompt], max_new_tokens=1)).logits[0], tiny.oracle(row))
    assert "FusedRMSNorm" in repr(model.parts.module)


def facts(module):
    return repr(list(facts_of(module, compiled_module._BESIDE_THE_STEP)))


def test_a_program_is_stored_under_the_settings_of_a_module_and_not_its_weights():
    module = build("llama").module
    before = facts(module)
    module.generation_config.temperature = 0.5
    module(torch.tensor([[3]]), output_hidden_states=True)
    assert facts(module) == facts(build("llama", 1).module) == before
    for owner, name, value in [(module.model.layers[1].self_attn, "scaling", 1.0), (module.config, "is_causal", False)]:
        setattr(owner, name, value)
        assert before != (before := facts(module))


@pytest.mark.slow
def test_those_settings_are_the_same_in_another_process():
    code = "from tests.tuning.test_compiled import *; print(facts(build('t5').module))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ, check=True)
    assert done.stdout.strip() == facts(build("t5").module)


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
