"""The fast step: the same laws, with none of the model's Python."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import fdecode as fd
from fdecode.hf.tuning import record
from fdecode.tuning.layers import linear
from tests.support import real
from tests.support.families import LLAMA, WINDOW, Row, assert_close, build, causal
from tests.support.loops import greedy
from tests.support.spies import layers_called, tokens_run
from tests.support.walk import Walk
from tests.tuning.support import assert_loops_agree, in_float32, with_fast_step

_LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [3.0] * 4,
    "rope_theta": 1e4,
}
OTHERS = {
    "qwen2": causal("qwen2", **LLAMA),
    "gemma2": causal(
        "gemma2",
        **LLAMA,
        **WINDOW,
        attn_logit_softcapping=1.0,
        final_logit_softcapping=3.0,
        attn_implementation="eager",
    ),
    "phi3": causal("phi3", **LLAMA, original_max_position_embeddings=64, rope_parameters=_LONG_ROPE),
}
SERVED = (
    "llama",
    "qwen3",
    "mistral",
    "opt",
    "gpt2",
    "gptj",
    "gpt_neox",
    "gemma3",
    "llava",
    "t5",
    "bart",
    "whisper",
    *OTHERS,
)


def served(name):
    tiny = in_float32(name, builder=OTHERS.get(name))
    return tiny, with_fast_step(tiny.model)


def last_logits(model, prompts, **options):
    return fd.forward(model, fd.init(model, prompts, max_new_tokens=2, **options)).logits


@pytest.mark.parametrize("name", SERVED)
def test_steps_and_draft_checks_run_none_of_the_models_code(name):
    tiny, model = served(name)
    rows = tiny.rows([5, 2])
    state = fd.forward(model, fd.init(model, **tiny.batch(rows), max_new_tokens=9, eos_token_id=[]))
    with layers_called() as called:
        state = fd.forward(model, fd.append(state, [5, 6]))
        state = fd.forward_each(model, state, [[7, 8], [9, 10]])[-1]
    assert not called
    assert_close(state.logits, torch.stack([tiny.oracle(rows[0], [5, 7, 8]), tiny.oracle(rows[1], [6, 9, 10])]))


@pytest.mark.parametrize("name", SERVED)
@pytest.mark.rotates(1, name=["llama", "t5"])
def test_the_laws_hold(name):
    tiny, model = served(name)
    assert_loops_agree(tiny, model)
    Walk(tiny, 1, model).go(12)


def test_small_layers_that_keep_torchs_kernel_are_recorded_too(monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST", 2**16)
    tiny, model = served("gpt2")
    with layers_called() as called:
        logits = last_logits(model, [[3, 4, 5]])
    assert not called
    assert_close(logits[0], tiny.oracle(Row([3, 4, 5])))


def test_prompts_forks_and_scores_run_each_token_once():
    tiny, model = served("llama")
    with layers_called() as called, tokens_run(model.parts.module) as counts:
        state = fd.forward(model, fd.init(model, [[3, 4, 5], [3, 4, 6, 7]], max_new_tokens=3), chunk=4)
        state = fd.forward(model, fd.append(fd.select_rows(state, [0, 0, 0, 1]), [8, 8, 9, 8]))
        state = fd.append(fd.forward(model, fd.append(state, [2, 5, 5, 5])), [6, 6, 6, 6])
        scores = fd.token_logprobs(model, state)
    assert not called and counts == [4, 1, 3, 3, 11]
    assert_close(scores, fd.token_logprobs(tiny.model, state))


def test_calls_that_it_cannot_take_share_its_cache():
    tiny, model = served("llama")
    embeds = tiny.module.get_input_embeddings()(torch.tensor([[3, 4, 5]])).detach()
    for inputs in ({"inputs_embeds": embeds}, {"input_ids": [[3, 4, 5]], "record": ["hidden_states"]}):
        ours, expected = (greedy(each, fd.init(each, **inputs, max_new_tokens=4)) for each in (model, tiny.model))
        assert fd.completions(ours) == fd.completions(expected)
    assert_close(ours.record.hidden_states[-1], expected.record.hidden_states[-1])


def test_past_the_length_where_a_rope_rescales_the_models_own_code_runs():
    tiny, model = served("phi3")
    for length in (70, 10):
        (row,) = tiny.rows([length])
        assert_close(last_logits(model, [row.prompt])[0], tiny.oracle(row))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["llama", "bart"])
def test_a_model_in_16_bits_takes_it(name, dtype):
    tiny = build(name)
    tiny.module.to(dtype).double()
    (row,) = tiny.rows([6])
    expected, model = tiny.oracle(row, [3]), with_fast_step(fd.wrap(tiny.module.to(dtype)))
    state = fd.forward(model, fd.append(fd.forward(model, fd.init(model, **tiny.batch([row]), max_new_tokens=2)), [3]))
    torch.testing.assert_close(state.logits[0].double(), expected, atol=20 * torch.finfo(dtype).eps, rtol=0)


def test_with_amx_a_long_prompt_in_bfloat16_goes_to_torchs_matmuls(monkeypatch):
    tiny, capabilities = build("llama"), dict(torch.cpu.get_capabilities())
    model, prompts, results = fd.wrap(tiny.module.bfloat16()), [row.prompt for row in tiny.rows([100] * 3)], []
    for has_amx in (False, True):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda has=has_amx: capabilities | {"amx_bf16": has})
        snapshot = with_fast_step(model)
        with layers_called() as called:
            results.append(last_logits(snapshot, prompts))
        assert bool(called) == has_amx
    torch.testing.assert_close(*results, atol=0.15, rtol=0)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("bloom", "position_ids"), ("mamba", "recurrent"), ("own_cache", "only transformers")],
)
def test_other_models_fall_back_and_say_why_when_asked(name, reason, recwarn):
    tiny = in_float32(name)
    model = fd.optimize(tiny.model)
    assert not [each for each in recwarn if "fast step" in str(each.message)]
    with pytest.warns(UserWarning, match=f"no fast step.*{reason}"):
        assert fd.optimize(model, compile=True) is model


def test_a_users_hook_keeps_running():
    tiny = in_float32("llama")
    tiny.module.model.norm.register_forward_hook(lambda _, __, outputs: -outputs)
    with pytest.warns(UserWarning, match="hooks"):
        Walk(tiny, 0, fd.optimize(tiny.model, compile=True)).go(6)


def test_a_recording_that_disagrees_with_the_model_is_dropped():
    class ByCount(nn.SiLU):
        def forward(self, inputs):
            return inputs if inputs.shape[1] == 1 else super().forward(inputs)

    tiny = in_float32("llama")
    tiny.module.model.layers[1].mlp.act_fn = ByCount()
    with pytest.warns(UserWarning, match="other results"):
        fd.optimize(tiny.model, compile=True)


def test_recording_disturbs_no_other_thread_and_no_generator():
    seen = []

    class Looking(nn.SiLU):
        def forward(self, inputs):
            other = threading.Thread(target=lambda: seen.append((is_in_torch_dispatch_mode(), torch.is_grad_enabled())))
            other.start(), other.join()
            return super().forward(inputs)

    tiny = in_float32("llama")
    tiny.module.model.layers[0].mlp.act_fn = Looking()
    generator = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        with_fast_step(tiny.model)
    assert set(seen) == {(False, True)} and torch.equal(torch.get_rng_state(), generator)


def test_threads_share_a_snapshot_and_its_pool():
    tiny, model = served("llama")

    def decode(each, length):
        start = fd.init(each, [tiny.rows([length], length)[0].prompt] * 2, max_new_tokens=30, eos_token_id=[], seed=0)
        return fd.completions(fd.run(partial(fd.sample_step, each), start))

    lengths = range(5, 95, 10)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(partial(decode, model), lengths)) == [decode(model, length) for length in lengths]


def test_a_step_runs_again_if_another_thread_moves_the_pool_under_it(monkeypatch):
    tiny, model = served("llama")
    state = fd.forward(model, fd.init(model, [[3, 4]], max_new_tokens=3))
    kernels, others = model.parts.method.kernels, []

    def run_late(*arguments):
        monkeypatch.undo()
        others.append(last_logits(model, [tiny.rows([100])[0].prompt]))  # the pool must grow for this
        return kernels.run(*arguments)

    monkeypatch.setattr(kernels, "run", run_late)
    state = fd.forward(model, fd.append(fd.forward(model, fd.append(state, [5])), [6]))
    assert others
    assert_close(state.logits[0], tiny.oracle(Row([3, 4]), [5, 6]))


def test_past_the_distances_of_a_recorded_bias_the_models_own_code_runs(monkeypatch):
    monkeypatch.setattr(record, "_LONGEST", 8)
    (tiny, model), new = served("t5"), []
    state = fd.forward(model, fd.init(model, **tiny.batch(rows := tiny.rows([6])), max_new_tokens=9))
    for length in range(7, 11):
        with layers_called() as called:
            state = fd.forward(model, fd.append(state, [length]))
        assert bool(called) == (length > 8)
        assert_close(state.logits[0], tiny.oracle(rows[0], new := [*new, length]))


@pytest.mark.real
@pytest.mark.parametrize("name", [real.SMOLLM, real.DISTILGPT2, real.T5])
@pytest.mark.rotates(1)
def test_real_models_give_transformers_tokens(name, monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST", 2**16)
    module, tokenizer = real.load(name)
    model, inputs = (
        with_fast_step(real.optimized(name)),
        tokenizer("summarize: The sky is blue. " * 10, return_tensors="pt"),
    )
    for options in ({}, {"num_beams": 2}):
        options = {**inputs, **options, "min_new_tokens": 6, "max_new_tokens": 6}
        assert torch.equal(fd.generate(model, **options), module.generate(**options))
