"""A request that fails or is cancelled harms no other, and leaves nothing behind."""

import asyncio
import concurrent.futures
import gc
import signal
import threading
import time
import weakref
from functools import partial

import pytest
import torch

import fdecode as fd
from tests.support import families, tokenizers, toys
from tests.support.loops import run_together

PROMPT = list(range(3, 20))


def start(model, prompt, budget=4, **options):
    return fd.init(model, prompt, max_new_tokens=budget, **{"eos_token_id": [], "seed": 0} | options)


def have_ended():
    threads = [thread for thread in threading.enumerate() if thread.name == "fdecode engine"]
    return not any(thread.join(60) or thread.is_alive() for thread in threads)


@pytest.mark.parametrize("error", [ValueError, SystemExit, StopIteration])
def test_a_step_that_raises_for_one_row_fails_only_that_request(error):
    model, sizes = toys.counter(), []

    @fd.rowwise
    def step(state):
        sizes.append(state.batch_size)
        if (fd.last_tokens(state, 1) == 9).any():
            raise error
        return fd.greedy_step(model, state)

    with fd.Engine(model) as engine:
        gate = threading.Barrier(2)  # holds the engine in a step, so that the three begin together
        engine.submit(lambda state: (gate.wait(), gate.wait()) and step(state), start(model, [0], 1))
        gate.wait()
        futures = [engine.submit(step, start(model, [token])) for token in (0, 8, 1)]
        gate.wait()
        assert isinstance(futures[1].exception(60), RuntimeError if error is StopIteration else error)
        assert [fd.completions(future.result()) for future in futures[::2]] == [[[1, 2, 3, 4]], [[2, 3, 4, 5]]]
    assert sizes[-1] == 2  # the others have joined again


def test_a_model_that_raises_for_one_row_fails_only_that_request():
    def fn(ids, positions, mask, cache):
        if (ids == 9).any():
            raise RuntimeError("nine")
        return torch.eye(10)[ids + 1], ()

    model = fd.Model(fn, vocab_size=10)
    (good, bad), _ = run_together(model, [start(model, [0]), start(model, [8])])
    assert (fd.completions(good), str(bad)) == ([[1, 2, 3, 4]], "nine")


def test_a_failed_row_raises_its_own_reason():
    tokenizer = tokenizers.tokenizer_of("byte level")
    model = toys.flat(len(tokenizer))
    step = partial(fd.greedy_step, model, process=fd.regex("ab", tokenizer))
    good = start(model, tokenizer.encode("x"), eos_token_id=tokenizer.eos_token_id)
    bad = fd.append(good, tokenizer.encode("b", add_special_tokens=False))
    with pytest.raises(fd.DecodeError) as alone:
        fd.run(step, bad)
    (result, error), _ = run_together(model, [good, bad], [step] * 2)
    assert (fd.texts(result, tokenizer), str(error), error.state.batch_size) == (["ab"], str(alone.value), 1)


def test_a_marked_step_that_cannot_take_a_batch_runs_singly():
    model, sizes = toys.counter(), []

    @fd.rowwise
    def step(state):
        sizes.append(state.batch_size)
        return fd.append(state, [int(state.new_length)])

    results, _ = run_together(model, [start(model, [0], 3)] * 2, [step] * 2)
    assert [fd.completions(result) for result in results] == [[[0, 1, 2]]] * 2
    assert sizes == [2] + [1] * 6


@pytest.mark.parametrize("change", ["update", "hook"])
def test_after_the_weights_change_only_a_stale_state_is_refused(change):
    tiny = families.build("llama")
    step, fresh = partial(fd.greedy_step, tiny.model), start(tiny.model, PROMPT)

    async def main():
        async with fd.Engine(tiny.model) as engine:
            stale = fd.greedy_step(tiny.model, await engine.forward(fresh))
            if change == "update":
                with torch.no_grad():
                    tiny.module.model.layers[0].mlp.up_proj.weight.neg_()
            else:
                tiny.module.model.layers[0].mlp.register_forward_hook(lambda layer, inputs, output: -output)
            return await asyncio.gather(engine.run(step, fresh), engine.run(step, stale), return_exceptions=True)

    result, error = asyncio.run(main())
    assert fd.completions(result) == fd.completions(fd.run(step, fresh))
    assert isinstance(error, fd.DecodeError) and "other weights" in str(error)


def test_stale_prefixes_are_dropped_and_new_ones_kept():
    tiny, runs = families.build("llama"), []
    with fd.Engine(tiny.model) as engine:
        for updates in (False, True, False):
            if updates:
                with torch.no_grad():
                    tiny.module.model.norm.weight.neg_()
            engine.submit(partial(fd.greedy_step, tiny.model), start(tiny.model, PROMPT, 1)).result(60)
            runs.append(engine.stats.tokens_run - sum(runs))
    assert runs == [len(PROMPT), len(PROMPT), 1]


@pytest.mark.parametrize("how", ["cancel", "break"])
def test_cancelling_or_leaving_the_loop_frees_its_rows(how):
    model = toys.counter()
    step, endless = partial(fd.greedy_step, model), start(model, [0], 10**6)

    async def main():
        async with fd.Engine(model, max_rows=1) as engine:
            if how == "cancel":
                task = asyncio.create_task(engine.run(step, endless))
                while not engine.stats.calls:
                    await asyncio.sleep(0)
                task.cancel()
            else:
                async for _ in engine.iterate(step, endless):
                    break
            await asyncio.sleep(0)
            before = engine.stats.calls
            await engine.run(step, start(model, [0]))
            return engine.stats.calls - before

    assert asyncio.run(main()) <= 4 + 2


def test_leaving_the_block_cancels_what_remains_and_ends_the_thread():
    model = toys.counter()
    step, endless = partial(fd.greedy_step, model), start(model, [0], 10**6)

    async def read(states):
        return [state async for state in states]

    async def main():
        async with fd.Engine(model, max_rows=2) as engine:
            tasks = list(map(asyncio.create_task, [engine.run(step, endless), read(engine.iterate(step, endless))]))
            futures = [engine.submit(step, endless) for _ in range(3)]
            await asyncio.sleep(0)
        await asyncio.wait(tasks)
        return [*tasks, *concurrent.futures.wait(futures, 60).done]

    assert [each.cancelled() for each in asyncio.run(main())] == [True] * 5
    assert have_ended()


def test_ended_requests_leave_nothing_even_to_the_garbage_collector():
    class Stop:
        def __call__(self, state):
            return state.finished

    model, stops = families.family("llama").model, weakref.WeakSet()

    def request(budget):
        stops.add(stop := Stop())
        return start(model, PROMPT, budget, stop=stop)

    step = partial(fd.greedy_step, model)
    gc.disable()
    try:
        with fd.Engine(model, max_rows=3) as engine:
            futures = [engine.submit(lambda state: state, request(4)) for _ in range(2)]
            error = engine.submit(lambda state: fd.rewind(state, 99), start(model, PROMPT)).exception(60)
            engine.submit(step, request(2)).result(60)
            futures += [engine.submit(step, request(99)) for _ in range(3)]
            assert [future.cancel() for future in futures] == [True] * 5
            engine.submit(step, start(model, [3], 1)).result(60)
            assert isinstance(error, fd.DecodeError) and not stops
    finally:
        gc.enable()


def test_an_idle_engine_runs_no_code():
    model, events = toys.counter(), []
    threading.setprofile(lambda *_: events.append(None))
    try:
        with fd.Engine(model) as engine:
            engine.submit(partial(fd.greedy_step, model), start(model, [0])).result(60)
            counts = []
            while len(counts) < 20 and (len(counts) < 3 or len(set(counts[-3:])) > 1):
                time.sleep(0.12)
                counts.append(len(events))
    finally:
        threading.setprofile(None)
    assert counts[-1] == counts[-3] > 0


def test_ctrl_c_ends_it_even_inside_a_step_that_goes_on_and_on(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    model, outlasted = toys.counter(), []

    def stuck(state):
        time.sleep(0.1)  # for the main thread to be waiting
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        for _ in range(3000):
            time.sleep(0.01)
        outlasted.append(state)

    with pytest.raises(KeyboardInterrupt), fd.Engine(model) as engine:
        engine.submit(stuck, start(model, [0])).result()
    assert have_ended() and not outlasted


def test_a_cancelled_block_neither_waits_for_a_long_step_nor_interrupts_it():
    model, entered, release, ended = toys.counter(), threading.Event(), threading.Event(), []

    def stuck(state):
        entered.set()
        while not release.wait(0.01):
            pass
        ended.append(state)
        return state

    async def job():
        async with fd.Engine(model) as engine:
            await engine.run(stuck, start(model, [0]))

    async def main():
        task = asyncio.create_task(job())
        await asyncio.to_thread(entered.wait)
        task.cancel()
        await asyncio.wait([task], timeout=30)
        return task.cancelled()

    was_cancelled = asyncio.run(main())
    release.set()
    assert was_cancelled and have_ended() and len(ended) == 1


def test_a_paused_stream_counts_as_a_request_and_resumes_without_waiting_for_room():
    model = toys.counter()
    step = partial(fd.greedy_step, model)

    async def main():
        async with fd.Engine(model, max_rows=1, max_waiting=2) as engine:
            states = engine.iterate(step, start(model, [0], 12))
            await anext(states)
            await engine.run(step, start(model, [0]))  # which gets the row only once the stream has paused
            engine.submit(step, start(model, [0], 10**6))
            with pytest.raises(fd.DecodeError, match="max_waiting"):
                engine.submit(step, start(model, [0]))
            before = engine.stats.calls
            return len([state async for state in states]), engine.stats.calls - before

    count, calls = asyncio.run(main())
    assert count == 11 and calls < 100
