"""What the cache saves and what it holds, counted in calls, tokens and bytes. That it is right is law 2."""

import gc
from functools import partial

import pytest
import torch
from torch.utils import _pytree

import fdecode as fd
from tests.support import real
from tests.support.families import ALL, assert_close, family
from tests.support.loops import greedy
from tests.support.spies import Memory, cache_bytes, calls_to, hooked_on, token_counts

PER_TOKEN = 2 * 8 * 8  # the bytes that a layer of the tiny Llama caches: a key and a value of 8 doubles


def prefilled(name, lengths=(12, 12), budget=60):
    tiny = family(name)
    state = fd.init(tiny.model, **tiny.batch(tiny.rows(lengths)), max_new_tokens=budget, eos_token_id=[])
    return tiny, fd.forward(tiny.model, state)


@pytest.mark.parametrize("name", [name for name in ALL if name != "plain"])
def test_each_token_runs_once_and_set_logits_call_nothing(name):
    tiny, state = prefilled(name)
    with calls_to(tiny.module) as calls:
        assert fd.forward(tiny.model, state) is state
        state = fd.greedy_step(tiny.model, fd.greedy_step(tiny.model, state))
        state = fd.forward(tiny.model, fd.next_turn(state, [[3, 4], [5, 6]], max_new_tokens=9))
        fd.forward_each(tiny.model, state, [[7, 8, 9, 10]] * 2)
    assert token_counts(calls) == [2, 6, 8]


@pytest.mark.parametrize("name", [name for name in ALL if name not in ("plain", "own_cache_no_axis", "bart")])
def test_a_ragged_rewind_after_forward_each_recomputes_nothing(name):
    tiny, state = prefilled(name)
    state = fd.forward_each(tiny.model, state, [[7, 8, 9, 10]] * 2)[-1]
    with calls_to(tiny.module) as calls:
        state = fd.forward(tiny.model, fd.append(fd.rewind(state, [1, 4]), [5, 6]))
    assert token_counts(calls) == [2]
    for logits, row, new in zip(state.logits, tiny.rows([12, 12]), fd.completions(state), strict=True):
        assert_close(logits, tiny.oracle(row, new))


def test_steps_rewinds_and_beam_reorderings_copy_no_cache():
    tiny, state = prefilled("llama", [60])
    state = fd.forward(tiny.model, fd.append(fd.select_rows(state, [0, 0, 0]), [3, 4, 5]))
    for edit in (lambda s: s, lambda s: fd.select_rows(s, [2, 2, 0]), lambda s: fd.rewind(s, 2)) * 2:
        with Memory() as memory:
            state = fd.forward(tiny.model, fd.append(edit(state), [6, 7, 8]))
        assert 0 < memory.live_bytes < 60 * PER_TOKEN  # less than one layer of one row


def test_a_branch_reuses_the_room_of_one_that_was_dropped():
    tiny, state = prefilled("llama", [60])
    for token in (3, 4, 5):
        with Memory() as memory:
            branch = fd.forward(tiny.model, fd.append(state, [token]))
        assert 0 < memory.live_bytes < 10 * PER_TOKEN
        del branch


@pytest.mark.parametrize(("name", "prompt"), [("llama", 1), ("llama", 30), ("mistral", 30), ("bloom", 30)])
@pytest.mark.parametrize("steps", [1, 6, 20])
def test_a_loop_holds_at_most_twice_its_tokens_and_no_graph(name, prompt, steps):
    def decode():
        tiny, state = prefilled(name, [prompt], budget=steps + 1)
        state = fd.run(partial(fd.greedy_step, tiny.model), state)
        assert not any(leaf.requires_grad for leaf in _pytree.tree_leaves(state))
        return [state]

    family(name)
    token = 2 * PER_TOKEN * (2 if name == "bloom" else 1)
    assert (
        (prompt + steps) * token <= cache_bytes(decode) <= 2 * (prompt + steps) * token + 300
    )  # the mask, and padding


def test_dropped_states_are_freed_without_the_garbage_collector():
    model = family("llama").model
    gc.disable()
    try:
        with Memory() as memory:
            state = greedy(model, fd.init(model, [[3, 4]], max_new_tokens=20, eos_token_id=[]))
        assert memory.live_bytes > 2 * 20 * PER_TOKEN
        del state
        assert memory.live_bytes == 0
    finally:
        gc.enable()


@pytest.mark.real
def test_a_cached_prompt_whose_last_token_merges_with_the_next_turn():
    module, tokenizer = real.load(real.DISTILGPT2)
    model, (old, new) = fd.wrap(module), tokenizer(["The cat sat on the mat", "The cat sat on the mattress"]).input_ids
    assert new[: len(old)] != old
    state = fd.forward(model, fd.init(model, old, max_new_tokens=1))
    with calls_to(module) as calls:
        state = greedy(model, fd.next_turn(state, new, max_new_tokens=4, whole=True))
    assert token_counts(calls)[0] == len(new) - len(old) + 1
    assert fd.completions(state) == fd.completions(greedy(model, fd.init(model, new, max_new_tokens=4)))


def test_uneven_turns_ask_for_few_logits():
    tiny, state = prefilled("llama")
    rows = tiny.rows([12, 12])
    with hooked_on(tiny.module), calls_to(tiny.module) as calls:
        state = fd.forward(tiny.model, fd.next_turn(state, [[3] * 30, [4]], max_new_tokens=1))
    assert torch.equal(calls[0]["logits_to_keep"], torch.tensor([0, 29]))
    assert_close(state.logits, torch.stack([tiny.oracle(rows[0], [3] * 30), tiny.oracle(rows[1], [4])]))


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma3", "t5", "gptj", "jamba"])
@pytest.mark.parametrize("lengths", [[100], [100, 40]])
def test_copies_of_a_long_prompt_read_it_once(name, lengths):
    tiny, state = prefilled(name, lengths, budget=9)
    picks = torch.arange(4 * len(lengths))
    rows = [tiny.rows(lengths)[pick // 4] for pick in picks]
    apart = fd.concat_rows(
        fd.forward(tiny.model, fd.init(tiny.model, **tiny.batch([row]), max_new_tokens=9)) for row in rows
    )
    state, reads = fd.select_rows(state, picks // 4), []
    for each in (state, apart):
        with Memory() as memory:
            fd.forward(tiny.model, fd.append(each, 3 + picks))
        reads.append(memory.attention_reads)
    assert reads[0] < 0.75 * reads[1]

    state = fd.sample_step(tiny.model, state, process=fd.temperature(9.0))
    state = fd.select_rows(fd.sample_step(tiny.model, state), picks ^ 1)
    state = fd.rewind(fd.forward_each(tiny.model, state, [[3, 4, 5]] * len(picks))[-1], 1)
    for row, logits, new in zip(rows, fd.forward(tiny.model, state).logits, fd.completions(state), strict=True):
        assert_close(logits, tiny.oracle(row, new))


def test_all_the_states_of_a_run_hold_its_cache_once_and_stay_good():
    tiny = family("llama")
    (row,) = tiny.rows([4])

    def decode():
        first = fd.init(tiny.model, [row.prompt], max_new_tokens=24, eos_token_id=[])
        return list(fd.iterate(partial(fd.greedy_step, tiny.model), first))

    assert cache_bytes(decode) < 2 * (2 * 28 * PER_TOKEN)
    for state in decode()[:-2:3]:
        forked = fd.forward(tiny.model, fd.append(state, [7]))
        assert_close(forked.logits[0], tiny.oracle(row, fd.completions(forked)[0]))
