"""Weights that change while the engine has requests."""

import asyncio
import threading
import time
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import fdecode as fd
from tests.support import toys
from tests.support.families import VOCAB, build, sensitive


def start(model, prompt, budget=8):
    return fd.init(model, [prompt], max_new_tokens=budget, seed=0, eos_token_id=[])


def after(steps, step, state):
    for _ in range(steps):
        state = step(state)
    return state


def across_a_pause(model, step, states, change, keep_cache, at=3):
    """The results, if `change` runs after the first request's third step. Also the steps that each had taken then."""
    counts, reached, asked = [0] * len(states), threading.Event(), threading.Event()

    def counted(index, state):
        counts[index] += 1
        if index == 0 and counts[0] == at:
            reached.set()
            asked.wait(10)
            time.sleep(0.05)
        return step(state)

    with fd.Engine(model, max_rows=2) as engine:
        futures = [engine.submit(partial(counted, index), state) for index, state in enumerate(states)]
        assert reached.wait(10)
        asked.set()
        with engine.paused(keep_cache=keep_cache):
            taken, calls = list(counts), engine.stats.calls
            change()
            time.sleep(0.02)
            assert (counts, engine.stats.calls) == (taken, calls)
        return [future.result(10) for future in futures], taken


@pytest.mark.parametrize("keep_cache", [False, True])
@pytest.mark.parametrize(("name", "live"), [("llama", False), ("llama", True), ("qwen3_5", False)])
def test_requests_go_on_under_the_new_weights(name, live, keep_cache):
    module = build(name).module.float()
    model = fd.optimize(fd.wrap(module), live=True) if live else fd.wrap(module)
    states = [start(model, [*range(3, 20), 20 + n]) for n in range(3)]
    step = partial(fd.sample_step, model)

    def update(seed):
        module.load_state_dict(sensitive(build(name).module, seed).state_dict())

    results, taken = across_a_pause(model, step, states, partial(update, 1), keep_cache)
    assert 0 < taken[0] < 8 and not taken[2]
    update(0)
    halfway = [after(count, step, state) for count, state in zip(taken, states, strict=True)]
    update(1)
    carry = partial(fd.keep_cache, model) if keep_cache else fd.without_cache
    assert [*map(fd.completions, results)] == [fd.completions(fd.run(step, carry(each))) for each in halfway]


@pytest.mark.parametrize("keep_cache", [False, True])
@pytest.mark.parametrize("search", ["beams", "drafts"])
def test_searches_go_on_too(search, keep_cache):
    tiny = build("llama")
    model, state = tiny.model, start(tiny.model, [3, 4, 5], 20)
    begun = fd.beam_init(state, num_beams=2) if search == "beams" else fd.assisted_init(state, fd.draft_model(model))
    step = partial(fd.beam_step if search == "beams" else fd.assisted_step, model)
    (result,), taken = across_a_pause(model, step, [begun], partial(sensitive, tiny.module, 1), keep_cache, at=1)
    assert taken[0] < 4 and result.state.new_length.tolist() == [20]


def test_a_change_that_does_not_show_is_recomputed_too():
    tiny = build("llama")
    weight, step = tiny.module.model.embed_tokens.weight, partial(fd.greedy_step, tiny.model)
    state = fd.init(tiny.model, [[3, 4, 5]], max_new_tokens=8, eos_token_id=[], record="logprobs")
    (result,), (taken,) = across_a_pause(tiny.model, step, [state], lambda: weight.data[3, 1].add_(5), False)
    gap = (fd.token_logprobs(tiny.model, result) - result.record.raw_logprobs).abs()[0]
    assert gap[:taken].max() > 1e-3 > gap[taken:].max()


@pytest.mark.parametrize("keep_cache", [False, True])
def test_an_agent_that_was_away_during_the_pause_goes_on_and_no_old_cache_is_lent(keep_cache):
    tiny = build("llama")
    model, step, prompt = tiny.model, partial(fd.greedy_step, tiny.model), [*range(3, 20)]

    async def main():
        async with fd.Engine(model) as engine:
            away = fd.with_budget(await engine.run(step, start(model, prompt, 2)), 6)
            async with engine.paused(keep_cache=keep_cache), engine.paused(keep_cache=True):
                sensitive(tiny.module, seed=1)
                during = asyncio.create_task(engine.run(step, away))
                await asyncio.sleep(0.02)
                assert not during.done()
            return away, await during, await engine.run(step, away), await engine.run(step, start(model, prompt))

    away, during, later, fresh = asyncio.run(main())
    expected = fd.run(step, fd.keep_cache(model, away) if keep_cache else fd.without_cache(away))
    assert fd.completions(during) == fd.completions(later) == fd.completions(expected)
    assert fd.completions(fresh) == fd.completions(fd.run(step, start(model, prompt)))


@pytest.mark.parametrize("changes", [[False, True], [True, None], [True, None, True], [True, True]])
def test_a_late_states_cache_is_kept_only_if_every_change_since_was_in_a_pause_that_keeps(changes):
    tiny = build("llama")
    step = partial(fd.greedy_step, tiny.model)
    with fd.Engine(tiny.model) as engine:
        away = fd.with_budget(engine.submit(step, start(tiny.model, [*range(3, 20)], 2)).result(10), 6)
        for seed, keep_cache in enumerate(changes, 1):
            with nullcontext() if keep_cache is None else engine.paused(keep_cache=keep_cache):
                sensitive(tiny.module, seed)
        ours = fd.completions(engine.submit(step, away).result(10))
    kept, fresh = (
        fd.completions(fd.run(step, each)) for each in (fd.keep_cache(tiny.model, away), fd.without_cache(away))
    )
    assert kept != fresh and ours == (kept if all(changes) else fresh)


@pytest.mark.parametrize("keep_cache", [False, True])
def test_a_cache_that_was_held_is_not_lent_though_no_change_shows_and_given_logits_stay(keep_cache):
    model = build("llama").model
    step, state = partial(fd.greedy_step, model), fd.forward(model, start(model, [3, 4, 5], 2))
    with fd.Engine(model) as engine:
        with engine.paused(keep_cache=keep_cache):
            future = engine.submit(step, fd.with_logits(state, torch.eye(VOCAB)[[7]]))
        result = future.result(10)
    assert result.new_ids[0, 0] == 7
    assert (fd.with_cache(start(model, [3, 4, 5, 6]), result).cache is None) == keep_cache


def test_a_stream_whose_reader_has_fallen_behind_goes_on():
    tiny = build("llama")

    async def main():
        async with fd.Engine(tiny.model) as engine:
            states = engine.iterate(partial(fd.greedy_step, tiny.model), start(tiny.model, [3, 4], 12))
            await anext(states)
            while engine.stats.calls < 8:  # as far as it may be ahead
                await asyncio.sleep(0.01)
            async with engine.paused():
                sensitive(tiny.module, seed=1)
            return [int(state.new_length) async for state in states]

    assert asyncio.run(asyncio.wait_for(main(), 20)) == [*range(2, 13)]


def test_a_wait_that_could_never_end_is_refused_and_an_error_ends_the_pause():
    model = toys.counter()
    step, state = partial(fd.greedy_step, model), start(model, [0], 2)

    async def main(engine):
        async with engine.paused():
            await engine.run(step, state)

    with pytest.raises(fd.DecodeError, match="inside its block"):
        fd.Engine(model).paused()
    with fd.Engine(model) as engine:
        with pytest.raises(fd.DecodeError, match="No request goes on"), engine.paused():
            (future := engine.submit(step, state)).result()
        assert fd.completions(future.result(10)) == [[1, 2]]
        with pytest.raises(fd.DecodeError, match="No request goes on"):
            asyncio.run(main(engine))
        with pytest.raises(fd.DecodeError, match="its own `Engine`"):
            engine.submit(lambda _: engine.paused().__enter__(), state).result(10)
        with pytest.raises(fd.DecodeError, match="True or False"):
            engine.paused(keep_cache="no")
        engine.paused().__enter__()
        left = engine.submit(step, state)
    assert left.cancelled()
    with pytest.raises(fd.DecodeError, match="closed"), engine.paused():
        pass
