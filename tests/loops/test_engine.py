"""What the engine's requests get, and what its model calls hold."""

import asyncio
from functools import partial

import pytest
import torch

import fdecode as fd
from tests.support import families, spies, tokenizers, toys
from tests.support.loops import run_together

LENGTHS, BUDGETS = [3, 17, 1, 5, 2, 9], [6, 2, 1, 7, 0, 4]
SYSTEM = [3 + place % 40 for place in range(30)]


def start(model, prompt, budget=4, **options):
    return fd.init(model, prompt, max_new_tokens=budget, **{"eos_token_id": [], "seed": 0} | options)


async def own_loop(engine, state):
    while not state.finished.all():
        state = await engine.forward(state)
        state = fd.append(state, fd.sample(state.logits, state))
    return state


@pytest.mark.parametrize("name", families.SUBJECTS)
@pytest.mark.rotates(2, name=families.CORE)
def test_each_request_gets_what_it_gets_alone(name):
    family = families.family(name)
    model, rows = family.model, family.rows(LENGTHS)
    step = partial(fd.sample_step, model)
    states = [
        fd.init(model, **family.batch([row]), max_new_tokens=n, seed=n, record="logprobs")
        for row, n in zip(rows, BUDGETS, strict=True)
    ]
    states += [fd.reseed(states[1], 9), fd.init(model, **family.batch(rows[:2]), max_new_tokens=[3, 2], seed=0)]

    async def main():
        async with fd.Engine(model, max_rows=3, max_tokens=8) as engine:
            runs = [engine.run(step, state) for state in states]
            return await asyncio.gather(*runs, *(own_loop(engine, state) for state in states[:2]))

    for result, state in zip(asyncio.run(main()), [*states, *states[:2]], strict=True):
        alone = fd.run(step, state)
        assert torch.equal(result.ids, alone.ids) and torch.equal(result.finish_reason, alone.finish_reason)
        if state.record.kinds:
            families.assert_close(result.record.raw_logprobs, alone.record.raw_logprobs)


def test_calls_are_bounded_counted_and_run_nothing_twice():
    tiny = families.family("llama")
    states = [start(tiny.model, [*SYSTEM, 3 + index, 4], 2 + index % 3) for index in range(8)]
    with spies.tokens_run(tiny.module) as counts:
        results, stats = run_together(tiny.model, states, max_rows=4, max_tokens=16)
    assert max(counts) == 16 and len(counts) < 14
    assert sum(counts) == 30 + sum(1 + int(result.new_length) for result in results)
    assert (stats.requests, stats.calls, stats.tokens_run, stats.tokens_reused) == (8, len(counts), sum(counts), 7 * 30)
    assert [fd.extend.cached_length(result) for result in results] == [result.length - 1 for result in results]


def test_a_long_prompt_does_not_stall_the_others():
    tiny = families.family("llama")
    with spies.tokens_run(tiny.module) as counts:
        run_together(tiny.model, [start(tiny.model, [40], 6), start(tiny.model, SYSTEM, 1)], max_tokens=8)
    assert counts == [8, 8, 8, 8, 3, 1]


def test_loops_of_the_users_own_share_their_calls():
    tiny = families.family("llama")

    async def main():
        async with fd.Engine(tiny.model) as engine:
            loops = (own_loop(engine, start(tiny.model, [3 + index])) for index in range(5))
            await asyncio.gather(*(asyncio.wait_for(each, 60) for each in loops))

    with spies.tokens_run(tiny.module) as counts:
        asyncio.run(main())
    assert counts == [5] * 4


def test_equal_steps_and_stops_that_were_built_twice_share_a_batch():
    model, tokenizer, sizes = toys.counter(), tokenizers.tokenizer_of("byte level"), []

    @fd.rowwise
    def step(model, state):
        sizes.append(state.batch_size)
        return fd.greedy_step(model, state)

    def request(index):
        stop = fd.any_of(fd.stop_strings("zz", tokenizer), fd.stop_sequences([[9, 9]]))
        return partial(step, model), start(model, [index], 3, stop=stop)

    run_together(model, *zip(*(request(index)[::-1] for index in range(4)), strict=True))
    assert sizes == [4, 4, 4]


def test_unlike_states_keep_their_own_settings():
    model = toys.counter()
    states = [
        start(model, [0], 9, eos_token_id=2),
        start(model, [0], 9, eos_token_id=3),
        start(model, [0], 9, eos_token_id=3),
        start(model, [0], 9, stop=fd.stop_sequences([[4]])),
        start(model, [0], 1, track={"own": lambda logits, state: logits.amax(1)}),
        start(model, [0], 1, track={"own": lambda logits, state: logits.amin(1)}),
    ]
    results, _ = run_together(model, states)
    assert [int(result.new_length) for result in results] == [2, 3, 3, 4, 1, 1]
    assert [result.tracks["own"].item() for result in results[4:]] == [5, 0]


def test_searches_are_served_in_their_turn():
    model = families.family("llama").model
    state = start(model, [3, 4, 3, 4, 5])
    states = [fd.beam_init(state, num_beams=3), state, fd.assisted_init(state, fd.prompt_lookup())]
    steps = [partial(step, model) for step in (fd.beam_step, fd.greedy_step, fd.assisted_step)]
    results, _ = run_together(model, states, steps, max_rows=2)
    alone = map(fd.run, steps, states)
    assert [fd.completions(each.state) for each in results] == [fd.completions(each.state) for each in alone]


def test_a_record_has_the_whole_prompt():
    model = families.family("llama").model
    state = start(model, SYSTEM, record="hidden_states")

    async def main():
        async with fd.Engine(model, max_tokens=8) as engine:
            await engine.forward(start(model, SYSTEM))
            return await asyncio.gather(engine.forward(state), engine.forward(start(model, [3])))

    families.assert_close(
        asyncio.run(main())[0].record.hidden_states[1], fd.forward(model, state).record.hidden_states[1]
    )


@pytest.mark.parametrize(("keep_tokens", "reused"), [(0, [0, 0, 0]), (40, [0, 0, 0]), (70, [0, 0, 29])])
def test_it_keeps_so_many_tokens_of_ended_requests(keep_tokens, reused):
    model, totals = families.family("llama").model, []
    with fd.Engine(model, keep_tokens=keep_tokens) as engine:
        for prompt in (SYSTEM, SYSTEM[::-1], SYSTEM):
            engine.submit(partial(fd.greedy_step, model), start(model, prompt, 2)).result()
            totals.append(engine.stats.tokens_reused)
    assert totals == reused


def test_a_recurrent_model_goes_on_from_a_donors_checkpoints():
    tiny = families.family("mamba")
    with fd.Engine(tiny.model, max_tokens=8) as engine, spies.tokens_run(tiny.module) as counts:
        for prompt in (SYSTEM[:12], SYSTEM[:12], SYSTEM[:13]):
            engine.submit(partial(fd.greedy_step, tiny.model), start(tiny.model, prompt, 1)).result(60)
    assert (max(counts), sum(counts), engine.stats.tokens_reused) == (8, 12 + 1 + 1, 11 + 12)


def test_a_result_holds_no_cache_but_its_own():
    model = families.family("own_cache").model
    states = [start(model, [3 + index] * 4) for index in range(8)]
    results, _ = run_together(model, states)
    alone = fd.run(partial(fd.greedy_step, model), states[0])
    assert spies.bytes_in(results[0]) == spies.bytes_in(alone)


def test_iterate_gives_every_state_to_quick_and_slow_readers():
    model = families.family("llama").model
    step, states = partial(fd.sample_step, model), [start(model, [3 + index], 20, seed=index) for index in range(3)]

    async def read(engine, state, pause):
        seen = []
        async for each in engine.iterate(step, state):
            seen.append(fd.completions(each))
            if pause and len(seen) == 1:
                await engine.run(step, states[0])  # which needs the rows that this loop had
        return seen

    async def main():
        async with fd.Engine(model, max_rows=2) as engine:
            seen = await asyncio.gather(*(read(engine, state, index) for index, state in enumerate(states)))
            assert [each async for each in engine.iterate(step, fd.run(step, states[0]))] == []
            return seen, engine.stats.requests

    assert asyncio.run(main()) == ([list(map(fd.completions, fd.iterate(step, state))) for state in states], 6)


def test_a_stream_gives_the_pieces_of_fd_stream():
    tokenizer = tokenizers.tokenizer_of("byte level")
    model = toys.flat(len(tokenizer))
    step, state = partial(fd.sample_step, model), start(model, [[20], [21]], 12)

    async def main():
        async with fd.Engine(model) as engine:
            return [pieces async for _, pieces in engine.stream(step, state, tokenizer)]

    assert asyncio.run(main()) == [pieces for _, pieces in fd.stream(step, state, tokenizer)]


def test_each_request_on_a_differentiable_model_has_its_own_graph():
    module = families.build("llama").module
    model = fd.wrap(module, differentiable=True)
    states = [start(model, [3, 4, last], 2, record="logprobs") for last in (5, 6)]
    for result, state in zip(run_together(model, states)[0], states, strict=True):
        both = result, fd.run(partial(fd.greedy_step, model), state)
        gradients = (torch.autograd.grad(each.record.raw_logprobs.sum(), module.model.norm.weight)[0] for each in both)
        families.assert_close(*gradients)


def test_nobody_starves_behind_requests_that_never_end():
    model = toys.counter()
    step, endless = partial(fd.greedy_step, model), start(model, [0])

    async def main():
        async with fd.Engine(model, max_rows=1) as engine:
            hog = engine.submit(lambda state: state, endless)
            await asyncio.wait_for(own_loop(engine, start(model, [0])), 60)
            return await asyncio.wait_for(engine.run(step, start(model, [0])), 60), hog.done()

    result, has_ended = asyncio.run(main())
    assert (fd.completions(result), has_ended) == ([[1, 2, 3, 4]], False)


def test_an_image_that_cannot_be_cut_does_not_starve_beside_decode_steps():
    family = families.family("llava")
    step, state = (
        partial(fd.greedy_step, family.model),
        fd.init(family.model, **family.batch(family.rows([2])), max_new_tokens=2),
    )
    with fd.Engine(family.model, max_tokens=3) as engine:
        engine.submit(lambda each: fd.rewind(step(each), 1), start(family.model, [3]))
        assert fd.completions(engine.submit(step, state).result(60)) == fd.completions(fd.run(step, state))


def test_steps_run_in_the_modes_in_which_the_block_began():
    model, modes = toys.counter(), []

    def step(state):
        modes.append((torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
        return fd.greedy_step(model, state)

    run_together(model, [start(model, [0], 1)], [step])
    with torch.no_grad(), torch.autocast("cpu"):
        run_together(model, [start(model, [0], 1)], [step])
    assert modes == [(True, False), (False, True)]


def test_bad_use_is_refused():
    model = toys.counter()
    step, state = partial(fd.greedy_step, model), start(model, [0])
    for name in ("max_rows", "max_tokens", "keep_tokens", "max_waiting"):
        with pytest.raises(fd.DecodeError, match=name):
            fd.Engine(model, **{name: -1})
    with pytest.raises(fd.DecodeError, match="inside its block"):
        fd.Engine(model).submit(step, state)
    with fd.Engine(model, max_rows=2, max_waiting=1) as engine:
        for arguments, cause in [
            ((state, step), "plain function"),
            ((own_loop, state), "plain function"),
            ((step, [[0]]), "needs a state"),
            ((step, start(model, [[0]] * 3)), "has 3 rows"),
        ]:
            with pytest.raises(fd.DecodeError, match=cause):
                engine.submit(*arguments)
        engine.submit(lambda state: state, state)
        with pytest.raises(fd.DecodeError, match="max_waiting"):
            engine.submit(step, state)
    with pytest.raises(fd.DecodeError, match="closed"):
        engine.submit(step, state)
    with pytest.raises(fd.DecodeError, match="one `with` block"), engine:
        pass
