"""Continuous batching."""

import itertools
from functools import partial

import pytest
import torch

import fdecode as fd
from tests.support import families, spies, toys

LENGTHS, BUDGETS = [3, 7, 1, 5, 2, 4], [6, 2, 1, 7, 0, 4]


@pytest.mark.parametrize("name", ["gpt2", "gemma3", "jamba", "t5", "bart", "whisper", "llava", "plain", "own_cache"])
def test_a_result_does_not_depend_on_its_neighbours(name):
    family = families.family(name)
    step = partial(fd.sample_step, family.model, process=fd.chain(fd.repetition_penalty(1.3), fd.temperature("heat")))
    prompts = [
        fd.with_extras(fd.init(family.model, **family.batch([row]), max_new_tokens=n, seed=n), heat=[0.3 * n])
        for row, n in zip(family.rows(LENGTHS), BUDGETS, strict=True)
    ]
    results = {index: fd.completions(state) for index, state in fd.run_continuous(step, prompts, batch_size=3)}
    assert results == {index: fd.completions(fd.run(step, state)) for index, state in enumerate(prompts)}
    assert list(results) != sorted(results)


def test_no_token_runs_twice_and_no_finished_row_runs():
    family = families.family("llama")
    state = fd.init(
        family.model, [[5 + row, 6, 7] for row in range(5)], max_new_tokens=[9, 2, 3, 2, 4], eos_token_id=[]
    )
    with spies.calls_to(family.module) as calls:
        assert len(list(fd.run_continuous(partial(fd.greedy_step, family.model), [state], batch_size=2))) == 5
    assert sum(call["input_ids"].numel() for call in calls) == 5 * 2 + 20
    assert len(calls) < 20
    with spies.hooked_on(family.module), spies.calls_to(family.module) as padded:  # whose rows can be counted
        list(fd.run_continuous(partial(fd.greedy_step, family.model), [state], batch_size=2))
    assert max(len(call["input_ids"]) for call in padded) == 2


def test_memory_is_bounded_and_prompts_are_read_as_needed():
    tiny, widths, read = families.family("own_cache"), [], itertools.count()
    model = tiny.model

    @fd.rowwise
    def step(state):
        state = fd.greedy_step(model, state)
        widths.append(state.ids.shape[1])
        return state

    endless = (fd.init(model, [3] * (1 + n % 3), max_new_tokens=2 + n % 5, eos_token_id=[]) for n in read)
    with spies.calls_to(tiny.module) as calls:
        results = list(itertools.islice(fd.run_continuous(step, endless, batch_size=3), 40))
    rows, positions = (max(call[2].shape[axis] for call in calls) for axis in (0, 1))  # of the attention mask
    assert (rows, max(widths), positions) == (3, 9, 8)  # the longest row has 3 + 6 tokens, and its last never runs
    assert next(read) <= 40 + 3
    assert all(state.cache is None and state.new_mask.all() for _, state in results)


def test_unlike_prompts_are_stepped_apart_and_equal_stops_together():
    model, sizes = toys.counter(), []

    @fd.rowwise
    def step(state):
        sizes.append(state.batch_size)
        return fd.greedy_step(model, state)

    prompts = [fd.init(model, [0], max_new_tokens=9, stop=fd.stop_sequences([[last]])) for last in (2, 1, 2)]
    assert [(index, int(row.new_length)) for index, row in fd.run_continuous(step, prompts)] == [(1, 1), (0, 2), (2, 2)]
    assert sizes == [2, 1, 2]


def test_a_failed_row_does_not_stop_the_others():
    model = toys.markov([[0.0, 1.0, 0.0], [0.0, 1.0, 0.0], [torch.nan] * 3])
    prompts = [fd.init(model, [token], max_new_tokens=2) for token in (2, 0)]
    results = dict(fd.run_continuous(partial(fd.greedy_step, model), prompts, batch_size=1))
    assert fd.completions(results[1]) == [[1, 1]]
    with pytest.raises(fd.DecodeError, match="failed"):
        fd.completions(results[0])


def test_bad_arguments_are_refused():
    model = toys.counter()
    step, state = partial(fd.greedy_step, model), fd.init(model, [1], max_new_tokens=2)
    assert list(fd.run_continuous(step, [])) == []
    with pytest.raises(fd.DecodeError, match="batch_size"):
        fd.run_continuous(step, [state], batch_size=0)
    with pytest.raises(fd.DecodeError, match="State"):
        list(fd.run_continuous(step, [[1, 2]]))
    with pytest.raises(fd.DecodeError, match="`step`"):
        list(fd.run_continuous(lambda state: fd.select_rows(state, [0, 0]), [state]))
