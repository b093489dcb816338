"""`torch.compile(step, fullgraph=True)`: the eager results, from few graphs."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import fdecode as fd
from tests.support.families import LLAMA, assert_close, causal, family

slow = partial(pytest.param, marks=pytest.mark.slow)
CHUNKED = causal("llama4_text", **LLAMA, attention_chunk_size=4, intermediate_size_mlp=24, moe_layers=[])


@pytest.fixture(autouse=True)
def _forget_earlier_graphs():
    torch.compiler.reset()


def numeric(heat):
    history = fd.repetition_penalty(1.2), fd.no_repeat_ngram_size(3), fd.min_new_tokens(40), fd.suppress_tokens([4])
    return fd.chain(*history, fd.temperature(heat), fd.top_k(20), fd.top_p(0.95), fd.min_p(0.01))


def start(tiny, lengths=(3, 5), steps=40, **options):
    return fd.init(tiny.model, **tiny.batch(tiny.rows(lengths)), max_new_tokens=steps, **{"seed": 0} | options)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        *[(name, step) for step in (fd.sample_step, fd.beam_step) for name in ("gpt2", "llama", "t5")],
        ("qwen3", fd.greedy_step),
    ],
)
@pytest.mark.slow
def test_forty_steps_take_three_graphs_and_new_settings_none(name, step):
    tiny, counter = family(name), CompileCounter()
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for heat, options in (
        (1.5, {}),
        (0.7, {"seed": 1, "eos_token_id": [5], "steps": 9}),
        (2.0, {"steps": 9, "eos_token_id": 7}),
    ):
        state = start(tiny, **options)
        state = fd.beam_init(state, 3) if step is fd.beam_step else state
        ours, eager = (fd.run(partial(each, tiny.model, process=numeric(heat)), state) for each in (compiled, step))
        assert fd.completions(ours.state) == fd.completions(eager.state)
        assert counter.frame_count <= 3


@pytest.mark.parametrize(
    ("name", "beams"), [slow("llama", False), slow("t5", False), slow("gpt2", True), slow("chunked", False)]
)
def test_new_batch_sizes_and_prompt_lengths_stay_within_the_recompile_limit(name, beams):
    tiny, step = family(name, builder=CHUNKED if name == "chunked" else None), fd.beam_step if beams else fd.sample_step
    compiled = torch.compile(step, fullgraph=True, backend="eager")
    for lengths in ([3, 6], [7], [8, 2, 7], [1], [2, 2], [1, 1], [12], [6] * 5):
        prompts = [[3] * (length + (name == "t5")) for length in lengths]  # a source has at least its eos too
        state = fd.init(tiny.model, prompts, max_new_tokens=5, eos_token_id=[], seed=0)
        state = fd.beam_init(state, 3) if beams else state
        ours, eager = (fd.run(partial(each, tiny.model, process=fd.top_p(0.9)), state) for each in (compiled, step))
        assert fd.completions(ours.state) == fd.completions(eager.state)


@pytest.mark.slow
def test_tracks_insertions_markers_and_two_models_compile():
    model = fd.combine(torch.add, family("llama").model, family("gpt2").model)
    process = fd.chain(fd.thinking_budget(2, [5, 6]), fd.after([5, 6], fd.presence_penalty(3.0)))
    state = fd.init(model, [[3, 4], [7]], max_new_tokens=12, seed=0, track={"entropy": fd.entropy})
    state = fd.append(fd.insert(state, [[9], [8, 8]]), [4, 4], embeds=torch.ones(2, 16))
    compiled = torch.compile(fd.sample_step, fullgraph=True, backend="eager")
    ours, eager = (fd.run(partial(each, model, process=process), state) for each in (compiled, fd.sample_step))
    assert fd.completions(ours) == fd.completions(eager)
    assert_close(ours.tracks["entropy"], eager.tracks["entropy"])


@pytest.mark.slow
def test_inductor_samples_the_eager_tokens_and_old_states_stay_good():
    tiny = family("gpt2")
    step = partial(fd.sample_step, tiny.model, process=fd.chain(fd.temperature(1.5), fd.top_p(0.9)))
    compiled, state = torch.compile(step, fullgraph=True), start(tiny, steps=9, record="logprobs", eos_token_id=[])
    states, eager = list(fd.iterate(compiled, state)), fd.run(step, state)
    assert_close(states[-1].record.processed_logprobs, eager.record.processed_logprobs)
    for done in (states[-1], fd.run(compiled, states[3]), fd.run(step, states[3])):
        assert fd.completions(done) == fd.completions(eager)


@pytest.mark.parametrize("name", ["lfm2", slow("qwen3_5"), slow("mamba")])
def test_a_step_of_recurrent_layers_compiles_whole_and_eager_steps_go_on_from_it(name):
    tiny = family(name)
    state = expected = start(tiny, steps=4, eos_token_id=[])
    for step in [torch.compile(fd.sample_step, fullgraph=True, backend="eager")] * 2:
        state = step(tiny.model, state)
    with fd.extend.count_calls() as counts:
        state = fd.run(partial(fd.sample_step, tiny.model), state)
    assert fd.completions(state) == fd.completions(fd.run(partial(fd.sample_step, tiny.model), expected))
    assert counts.tokens == 2 * 2
