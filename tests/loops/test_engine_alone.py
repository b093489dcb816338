"""Whatever its step does, a request gets what it would get alone."""

import multiprocessing
import os
import signal
import threading
from functools import partial, wraps
from unittest import mock

import numpy as np
import pytest
import torch

import fdecode as fd
from tests.support import toys
from tests.support.families import LLAMA, build, causal, family
from tests.support.loops import run_together

PROMPTS = [[3, 4, 5, 6, 7, 8], [3, 4, 5, 6, 9], [10, 11]]


def starts(model, **options):
    return [fd.init(model, [prompt], max_new_tokens=5, eos_token_id=[], seed=0, **options) for prompt in PROMPTS]


def assert_as_alone(model, step, states):
    served, _ = run_together(model, states, [step] * len(states))
    expected = [fd.completions(fd.run(step, state)) for state in states]
    assert list(map(fd.completions, served)) == expected
    assert expected != [fd.completions(fd.run(partial(fd.greedy_step, model), state)) for state in starts(model)]
    return expected


def steer(layer, inputs, output):
    return output + torch.linspace(-2, 2, output.shape[-1])


@pytest.mark.parametrize("mark", [lambda step: step, fd.rowwise])
def test_a_step_that_steers_the_model(mark):
    tiny = build("llama")

    def step(state):
        with tiny.module.model.layers[0].mlp.register_forward_hook(steer):
            return fd.greedy_step(tiny.model, state)

    assert_as_alone(tiny.model, mark(step), starts(tiny.model))


@pytest.mark.parametrize("name", ["llama", "plain", "t5"])
def test_a_step_that_is_bound_to_another_model(name):
    model = family(name).model
    assert_as_alone(model, partial(fd.greedy_step, family(name, 1).model), starts(model))


@pytest.mark.parametrize("mark", [lambda step: step, fd.rowwise])
def test_a_step_that_changes_what_nothing_could_notice(mark):
    model = family("llama").model

    def step(state):
        with mock.patch.object(torch.nn.functional, "silu", lambda hidden, inplace=False: -hidden):
            return fd.greedy_step(model, state)

    assert_as_alone(model, mark(step), starts(model))


def test_a_stop_that_a_step_gives_its_rows_later_sees_no_other_request():
    model = family("llama").model

    def long_enough(state):
        return (state.length[0] > 7).expand(state.batch_size)

    @fd.rowwise
    def step(state):
        return fd.with_stop(fd.greedy_step(model, state), long_enough)

    assert_as_alone(model, step, starts(model))


def test_a_cache_that_a_request_brings_is_not_lent():
    tiny = build("llama", builder=causal("llama", **LLAMA | {"intermediate_size": 512}))
    step, fresh = partial(fd.greedy_step, tiny.model), starts(tiny.model, record="logprobs")[0]
    stale = fd.append(fd.forward(tiny.model, fresh), [[7, 8]])
    tiny.module.model.layers[0].mlp.down_proj.weight.data[2, 5] = 3  # which no spot check reads
    with fd.Engine(tiny.model) as engine:
        engine.submit(step, stale).result()
        served = engine.submit(step, fresh).result()
    torch.testing.assert_close(served.record.raw_logprobs, fd.run(step, fresh).record.raw_logprobs)


def test_a_processor_a_stop_and_a_track_that_were_written_for_one_row():
    model = family("llama").model

    def repeat_the_first_token(logits, state):
        return logits.index_fill(1, state.ids[0, -1:], 99)

    step = partial(fd.greedy_step, model, process=fd.chain(fd.temperature(2.0), repeat_the_first_token))
    expected = assert_as_alone(model, step, starts(model))
    assert [fd.completions(row) for _, row in sorted(fd.run_continuous(step, starts(model)))] == expected

    greedy = partial(fd.greedy_step, model)
    assert_as_alone(model, greedy, starts(model, stop=lambda state: (state.length[0] > 6).expand(state.batch_size)))
    track = {"best": lambda logits, state: logits[0].max().expand(len(logits))}
    for served, state in zip(
        run_together(model, starts(model, track=track))[0], starts(model, track=track), strict=True
    ):
        torch.testing.assert_close(served.tracks, fd.run(greedy, state).tracks)


@pytest.mark.parametrize(("mark", "largest"), [(lambda process: process, 1), (fd.rowwise, 3)])
def test_an_unmarked_processor_sees_one_request_which_still_shares_the_models_calls(mark, largest):
    model, sizes = family("llama").model, []
    process = mark(lambda logits, state: sizes.append(state.batch_size) or logits)
    _, stats = run_together(model, starts(model), [partial(fd.greedy_step, model, process=process)] * 3)
    assert (max(sizes), stats.calls) == (largest, 5)


def test_the_mark_does_not_pass_to_a_wrapper_or_past_an_unmarked_argument():
    model, is_rowwise = toys.counter(), fd.extend.is_rowwise
    assert is_rowwise(partial(fd.sample_step, model, process=fd.after([3], fd.chain(fd.top_k(2), fd.dry()))))
    assert not is_rowwise(partial(fd.sample_step, model, process=fd.after([3], lambda logits, _: logits)))
    assert not is_rowwise(wraps(fd.greedy_step)(lambda *arguments: fd.greedy_step(*arguments)))
    with pytest.raises(fd.DecodeError, match="marks a function"):
        fd.rowwise(3)


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_fresh_request_takes_no_prefix_that_an_unnoticed_edit_has_made_stale(is_hooked):
    tiny = build("llama", builder=causal("llama", **LLAMA | {"intermediate_size": 512}))  # a spot check reads little
    layer, step = tiny.module.model.layers[0].mlp, partial(fd.greedy_step, tiny.model)
    edited = np.zeros(1) if is_hooked else layer.down_proj.weight.data[2, 5:6]
    if is_hooked:
        layer.register_forward_hook(lambda layer, inputs, output: output + edited[0])
    state = starts(tiny.model, record="logprobs")[0]
    with fd.Engine(tiny.model) as engine:
        for strength in (0.0, 3.0, -3.0):
            edited[0] = strength
            served = engine.submit(step, state).result()
            torch.testing.assert_close(served.record.raw_logprobs, fd.run(step, state).record.raw_logprobs)


def test_a_step_that_waits_for_its_own_engine_is_refused():
    model = toys.counter()
    greedy, state = partial(fd.greedy_step, model), fd.init(model, [[1]], max_new_tokens=2)
    with fd.Engine(model) as engine:
        waiting = engine.submit(lambda state: engine.submit(greedy, state).result(), state)
        with pytest.raises(fd.DecodeError, match="its own `Engine`"):
            waiting.result(10)
        assert fd.completions(engine.submit(greedy, state).result()) == [[2, 3]]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_by_the_engine_and_decodes_by_itself(monkeypatch):
    tiny, is_inside, may_go_on = build("llama"), threading.Event(), threading.Event()
    step, state = partial(fd.greedy_step, tiny.model), starts(tiny.model)[0]
    expected, call = fd.completions(fd.run(step, state)), torch.nn.Module.__call__

    def held_in_a_model_call(layer, *args, **kwargs):
        if threading.current_thread().name == "fdecode engine":
            is_inside.set()
            may_go_on.wait(30)
        return call(layer, *args, **kwargs)

    def as_child():
        signal.alarm(10)
        torch.set_num_threads(1)  # OpenMP's threads are not copied either
        with pytest.raises(fd.DecodeError, match="parent process"):
            engine.submit(step, state)
        assert fd.completions(fd.run(step, state)) == expected

    monkeypatch.setattr(torch.nn.Module, "__call__", held_in_a_model_call)
    with fd.Engine(tiny.model) as engine:
        running = engine.submit(step, state)
        assert is_inside.wait(30)
        (child := multiprocessing.get_context("fork").Process(target=as_child)).start()
        child.join()
        may_go_on.set()
        assert (child.exitcode, fd.completions(running.result())) == (0, expected)
