"""The engine checks the drafts of many requests in one call."""

import asyncio
from functools import partial

import pytest

import fdecode as fd
from tests.support import spies
from tests.support.drafters import Reader, branching
from tests.support.families import family
from tests.support.loops import greedy, run_together
from tests.support.toys import oracle_drafter

SYSTEM = [3 + place % 40 for place in range(30)]


def requests(model, count, guess=oracle_drafter):
    states = [fd.init(model, [*SYSTEM, 3 + index], max_new_tokens=12, eos_token_id=[]) for index in range(count)]
    plain = [greedy(model, state) for state in states]
    drafters = [guess(each, [[index]]) for index, each in enumerate(plain)]
    return states, [fd.completions(each) for each in plain], drafters


def test_prompts_are_shared_and_cut_and_one_call_checks_all_drafts():
    tiny = family("llama")
    states, expected, drafters = requests(tiny.model, 6)
    searches = [fd.assisted_init(*each, adaptive=False) for each in zip(states, drafters, strict=True)]
    with spies.tokens_run(tiny.module) as counts:
        results, stats = run_together(tiny.model, searches, [partial(fd.assisted_step, tiny.model)] * 6, max_tokens=24)
    assert [fd.completions(each.state) for each in results] == expected
    assert max(counts) == 24 and stats.calls <= 8 and stats.tokens_reused == 5 * 30


@pytest.mark.parametrize("name", ["llama", "optimized llama", "bloom"])
@pytest.mark.rotates(1)
def test_trees_heads_and_plain_requests_beside_each_other_within_the_limit(name):
    tiny = family(name)
    states, expected, drafters = requests(tiny.model, 4, branching)
    drafters[1:3] = Reader(drafters[1], (1,)), Reader(drafters[2], (-1, 0))
    searches = [*map(fd.assisted_init, states[:3], drafters), states[3]]
    steps = [partial(fd.assisted_step, tiny.model)] * 3 + [partial(fd.greedy_step, tiny.model)]
    results, _ = run_together(tiny.model, searches, steps, max_tokens=40)
    assert [fd.completions(each.state) for each in results] == expected
    for reader, done in zip(drafters[1:3], results[1:3], strict=True):
        reader.check(tiny.module, done)
        assert done.accepted >= 5


def test_a_drafter_or_a_check_that_fails_ends_only_its_own_request():
    model = family("llama").model
    states, expected, drafters = requests(model, 3)
    step = partial(fd.assisted_step, model)
    other = family("llama", 1).model
    searches = [
        fd.assisted_init(states[0], drafters[0]),
        fd.assisted_init(states[1], lambda *_: 1 / 0),
        fd.assisted_init(fd.forward(other, states[2]), drafters[2]),
    ]

    async def main():
        async with fd.Engine(model) as engine:
            return await asyncio.gather(*(engine.run(step, each) for each in searches), return_exceptions=True)

    done, broken, stale = asyncio.run(main())
    assert fd.completions(done.state) == expected[0] and isinstance(broken, ZeroDivisionError)
    assert "other weights" in str(stale)


def test_a_marked_step_and_a_tree_that_is_too_wide_for_the_call():
    model = family("llama").model
    states = [fd.init(model, [3 + index], max_new_tokens=12, eos_token_id=[]) for index in range(3)]
    plain = [greedy(model, state) for state in states]

    def wide(done):
        return lambda *given: (oracle_drafter(done, [[]])(*given)[0][:, None].expand(-1, 9, -1), None)

    searches = [fd.assisted_init(state, wide(done)) for state, done in zip(states, plain, strict=True)]
    with spies.tokens_run(family("llama").module) as counts:
        results, _ = run_together(model, searches, [fd.rowwise(partial(fd.assisted_step, model))] * 3, max_tokens=12)
    assert max(counts) == 12
    assert [fd.completions(each.state) for each in results] == [*map(fd.completions, plain)]
    assert all(each.accepted >= 6 for each in results)
