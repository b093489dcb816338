"""What the cache saves, and what it holds. That it is right is law 2."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch.utils import _pytree

import fdecode as fd
from fdecode.core import shared_prefix
from tests.support import real
from tests.support.families import ALL, assert_close, family
from tests.support.loops import greedy
from tests.support.spies import calls_to, fed


def prefilled(name, lengths=(12, 12), budget=60):
    tiny = family(name)
    state = fd.init(tiny.model, **tiny.batch(tiny.rows(lengths)), max_new_tokens=budget, eos_token_id=[])
    return tiny, fd.forward(tiny.model, state)


def buffers(state):
    """The addresses of the keys and values, looked at without claiming them."""
    return [view.data_ptr() for view in state.cache.memory.attention.views.values()]


@pytest.mark.parametrize("name", [name for name in ALL if name != "plain"])
def test_each_token_runs_once_and_set_logits_call_nothing(name):
    tiny, state = prefilled(name)
    with calls_to(tiny.module) as calls:
        assert fd.forward(tiny.model, state) is state
        state = fd.greedy_step(tiny.model, fd.greedy_step(tiny.model, state))
        state = fd.forward(tiny.model, fd.next_turn(state, [[3, 4], [5, 6]], max_new_tokens=9))
        fd.forward_each(tiny.model, state, [[7, 8, 9, 10]] * 2)
    assert fed(calls) == [1, 3, 4]


@pytest.mark.parametrize("name", [name for name in ALL if name not in ("plain", "own_cache_no_axis", "bart")])
def test_a_ragged_rewind_after_forward_each_recomputes_nothing(name):
    tiny, state = prefilled(name)
    state = fd.forward_each(tiny.model, state, [[7, 8, 9, 10]] * 2)[-1]
    with calls_to(tiny.module) as calls:
        state = fd.forward(tiny.model, fd.append(fd.rewind(state, [1, 4]), [5, 6]))
    assert fed(calls) == [1]
    for logits, row, new in zip(state.logits, tiny.rows([12, 12]), fd.completions(state), strict=True):
        assert_close(logits, tiny.oracle(row, new))


def test_steps_rewinds_and_beam_reorderings_write_in_place():
    tiny, state = prefilled("llama", [40])
    state = fd.forward(tiny.model, fd.append(fd.select_rows(state, [0, 0, 0]), [3, 4, 5]))
    addresses = buffers(state)
    for edit in (lambda s: s, lambda s: fd.select_rows(s, [2, 2, 0]), lambda s: fd.rewind(s, 2)) * 2:
        state = fd.forward(tiny.model, fd.append(edit(state), [6, 7, 8]))
        assert buffers(state) == addresses


def test_a_second_branch_copies_only_while_the_first_is_alive():
    tiny, state = prefilled("llama")
    first = fd.forward(tiny.model, fd.append(state, [3, 4]))
    assert buffers(first) == buffers(state) != buffers(fd.forward(tiny.model, fd.append(state, [5, 6])))
    del first
    assert buffers(fd.forward(tiny.model, fd.append(state, [5, 6]))) == buffers(state)


@pytest.mark.parametrize(("name", "prompt"), [("llama", 1), ("llama", 30), ("mistral", 30), ("gemma3", 30)])
def test_a_loop_holds_at_most_twice_what_attention_can_read_and_no_graph(name, prompt):
    tiny, state = prefilled(name, [prompt])
    windows = {"llama": [10**6] * 2, "mistral": [4, 4], "gemma3": [4, 10**6]}[name]
    for _ in range(40):
        state = fd.forward(tiny.model, fd.greedy_step(tiny.model, state))
        readable = sum(min(int(state.length), window) for window in windows) * 2 * 8 * 8  # keys and values, 8 doubles
        held = state.cache.memory.attention.views.values()
        assert sum(leaf.untyped_storage().nbytes() for leaf in held) <= 2 * readable
    assert not any(leaf.requires_grad for leaf in _pytree.tree_leaves(state))


def test_dropped_states_are_freed_without_the_garbage_collector():
    tiny, state = prefilled("llama")
    gc.collect()
    gc.disable()
    try:
        for _ in range(20):
            state = fd.greedy_step(tiny.model, state)
        assert len(state.cache.memory.attention.lease.holders) == 1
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
    assert fed(calls)[0] == len(new) - len(old) + 1
    assert fd.completions(state) == fd.completions(greedy(model, fd.init(model, new, max_new_tokens=4)))


def test_uneven_turns_ask_for_few_logits():
    tiny, state = prefilled("llama")
    rows = tiny.rows([12, 12])
    with calls_to(tiny.module) as calls:
        state = fd.forward(tiny.model, fd.next_turn(state, [[3] * 30, [4]], max_new_tokens=1))
    assert torch.equal(calls[0]["logits_to_keep"], torch.tensor([0, 29]))
    assert_close(state.logits, torch.stack([tiny.oracle(rows[0], [3] * 30), tiny.oracle(rows[1], [4])]))


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma3", "t5", "gptj", "jamba"])
@pytest.mark.parametrize("lengths", [[100], [100, 40]])
def test_copies_of_a_long_prompt_read_it_once(name, lengths, monkeypatch):
    tiny, state = prefilled(name, lengths, budget=9)
    attend, shared = shared_prefix._attend, []
    monkeypatch.setattr(shared_prefix, "_attend", lambda *args, **kwargs: shared.append(1) or attend(*args, **kwargs))
    picks = torch.arange(4 * len(lengths))
    state = fd.sample_step(tiny.model, fd.select_rows(state, picks // 4), process=fd.temperature(9.0))
    state = fd.select_rows(fd.sample_step(tiny.model, state), picks ^ 1)
    state = fd.rewind(fd.forward_each(tiny.model, state, [[3, 4, 5]] * len(picks))[-1], 1)
    for pick, (logits, new) in enumerate(zip(fd.forward(tiny.model, state).logits, fd.completions(state), strict=True)):
        assert_close(logits, tiny.oracle(tiny.rows(lengths)[pick // 4], new))
    assert shared


def test_a_growing_cache_lets_go_of_each_full_buffer_though_old_states_live():
    tiny = family("llama")
    (row,) = tiny.rows([4])
    first = fd.forward(tiny.model, fd.init(tiny.model, [row.prompt], max_new_tokens=12, eos_token_id=[]))
    buffers = [weakref.ref(buffer.untyped_storage()) for buffer in first.cache.memory.attention.buffers.values()]
    states = list(fd.iterate(partial(fd.greedy_step, tiny.model), first))
    assert not any(buffer() for buffer in buffers)
    for state in (first, *states[:-2]):
        forked = fd.forward(tiny.model, fd.append(state, [7]))
        assert_close(forked.logits[0], tiny.oracle(row, fd.completions(forked)[0]))
