"""Where a recurrent model keeps checkpoints, and what it costs to lack one."""

import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import fdecode as fd
from fdecode.core.cache import checkpoints
from tests.laws.test_nothing_twice import assert_logits, start, words
from tests.support.families import assert_close, build, family
from tests.support.spies import Memory, hooked_on, tokens_run
from tests.support.walk import Walk

INTERVAL = 64  # for such small states
recurrent = pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h", "lfm2"])


@pytest.fixture
def room(monkeypatch):
    """Sets the cap, as a number of checkpoints."""
    monkeypatch.setattr(checkpoints, "MOST_BYTES", 0)
    return partial(monkeypatch.setattr, checkpoints, "LEAST_ROOM")


def decoded(model, prompts, budget):
    return fd.run(partial(fd.sample_step, model), start(model, prompts, budget))


def cost(tiny, state):
    with tokens_run(tiny.module) as counts:
        state = fd.forward(tiny.model, state)
    assert_logits(tiny, state)
    return counts


def held(model):
    explanation = fd.explain(model)
    assert explanation.token_bytes == 0
    return explanation.used_bytes // explanation.checkpoint_bytes


@recurrent
def test_a_far_rewind_runs_at_most_one_interval_in_one_call_and_only_once(name):
    tiny = family(name)
    state = fd.append(fd.forward(tiny.model, start(tiny.model, words(100), 200)), [words(90, 1)])
    for _ in range(10):
        state = fd.sample_step(tiny.model, state)
    assert [cost(tiny, fd.rewind(state, back)) for back in (5, 30, 30, 99)] == [[3], [170 - 2 * INTERVAL], [1], [1]]
    assert cost(tiny, fd.next_turn(state, [words(100)[:70]], whole=True, max_new_tokens=1)) == [70 - INTERVAL]


@recurrent
def test_a_donor_lends_from_its_nearest_checkpoint_and_then_has_one_where_it_was_left(name):
    tiny, common = family(name), words(90)
    donor = fd.forward(tiny.model, start(tiny.model, [*common, 3, *words(20, 1)]))
    borrowers = [fd.with_cache(start(tiny.model, [*common, first, 7, 8]), donor) for first in (4, 5)]
    assert fd.extend.cached_length(borrowers[0]).tolist() == [INTERVAL]
    assert [cost(tiny, each) for each in borrowers] == [[90 - INTERVAL + 3], [3]]


@recurrent
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_row_that_ends_before_its_batch_keeps_its_state(name, is_padded):
    tiny = build(name)
    with hooked_on(tiny.module) if is_padded else nullcontext():
        state = decoded(tiny.model, [words(20), words(9, 1)], [3, 12])
    (count,) = cost(tiny, fd.next_turn(fd.select_rows(state, [0]), [[5]], max_new_tokens=1))
    assert count == (1 if is_padded else 2)  # a padded call has run its last token


@recurrent
def test_a_fork_keeps_its_checkpoint_when_the_state_that_was_forked_has_gone(name):
    tiny = family(name)
    state = fd.forward(tiny.model, start(tiny.model, words(9)))
    for token in range(3, 8):
        state = fd.forward(tiny.model, fd.append(state, [token]))
    state = fd.append(fd.select_rows(state, [0, 0]), [3, 4])
    for _ in range(8):
        state = fd.greedy_step(tiny.model, state)
    assert cost(tiny, fd.append(fd.rewind(fd.select_rows(state, [0]), 9), [9])) == [1]


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h", "lfm2", "mamba"])
def test_a_rejected_draft_costs_nothing(name):
    tiny = family(name)
    state = fd.forward(tiny.model, start(tiny.model, [words(20), words(9, 1), [4]]))
    ahead = fd.forward_each(tiny.model, state, [words(7, row) for row in range(3)])[-1]
    del state
    assert cost(tiny, fd.append(fd.rewind(ahead, [6, 0, 3]), [3, 4, 5])) == [3]


@recurrent
def test_many_rows_of_unlike_lengths_call_a_layer_a_few_times(name):
    tiny, calls = build(name), []
    mixer = next(each for each in tiny.module.modules() if isinstance(each, torch.nn.Conv1d))
    owner = next(each for each in tiny.module.modules() if mixer in each.children())
    owner.register_forward_hook(lambda *_: calls.append(1))
    model = fd.wrap(tiny.module, tokenwise_hooks=True)
    state = fd.forward(model, start(model, [[3 + row, *words(row + 2, row)] for row in range(40)]))
    assert 0 < len(calls) <= 20
    assert_logits(tiny, state)


def test_a_loop_keeps_a_few_and_a_forks_rows_copy_none_until_they_run():
    model = build("mamba").model
    state = decoded(model, [words(9), words(5, 1)], 40)
    assert held(model) == 2 * (2 + 3)  # two at the end of each prompt, and three at the end of each row
    with Memory() as memory:
        fd.concat_rows([fd.rewind(fd.select_rows(fd.with_logits(state, None), [0] * 8), 1), state])
    assert not any(each.nbytes() >= fd.explain(model).checkpoint_bytes for each in memory.storages)


def test_one_row_of_a_batch_keeps_only_its_own_alive_and_in_a_pickle():
    model = build("mamba").model
    size = fd.explain(model).checkpoint_bytes
    with Memory() as memory:
        batch = decoded(model, [[3 + row, *words(8)] for row in range(32)], 9)
        row = fd.with_logits(fd.select_rows(batch, [7]), None)
        pickled = len(pickle.dumps(row)) - len(pickle.dumps(fd.without_cache(row)))
    del batch
    assert memory.live_bytes < 8 * size and 5 * size < pickled < 12 * size


def test_a_tree_stays_under_the_cap_and_all_its_nodes_stay_good(room):
    room(16)
    tiny, generator = build("mamba"), torch.Generator().manual_seed(0)
    nodes = [fd.forward(tiny.model, start(tiny.model, words(20), 100))]
    with tokens_run(tiny.module) as counts:
        for index in range(60):
            parent = nodes[int(torch.randint(len(nodes), (), generator=generator))]
            nodes.append(fd.forward(tiny.model, fd.append(parent, [[3 + index % 40, *words(3, index)]])))
            assert (
                len(parent.cache.kv.store.checkpoints.by_slot) <= 16 + 2 * 8
            )  # a call makes the last one of a node or two
    assert 60 * 4 < sum(counts) < 3 * 60 * 4
    for node in nodes[::6]:
        cost(tiny, fd.append(node, [7]))


def test_batches_that_take_turns_lose_no_state_however_low_the_cap(room):
    room(0)
    tiny = build("qwen3_5")
    states = [start(tiny.model, [[3 + row, 9 + batch, *words(4)] for row in range(6)]) for batch in range(3)]
    with tokens_run(tiny.module) as counts:
        for _ in range(4):
            states = [fd.greedy_step(tiny.model, state) for state in states]
    assert counts[3:] == [6] * 9


@pytest.mark.parametrize("name", ["qwen3_5", "jamba", "lfm2"])
def test_with_no_room_chunks_and_any_program_are_still_right(name, room, monkeypatch):
    room(0)
    monkeypatch.setattr(checkpoints, "_RUNNING", 2)
    tiny = build(name)
    prompts = [[*words(20), 3], words(20)[:9], [*words(20)[:5], 4, 5], [6]]
    assert_logits(tiny, fd.forward(tiny.model, start(tiny.model, prompts), chunk=3))
    Walk(tiny, 1).go(10)


def test_a_slot_that_is_used_again_has_lost_its_checkpoint(monkeypatch):
    monkeypatch.setattr(checkpoints.Checkpoints, "tidy", lambda *_: None)  # which mostly gets there first
    tiny = build("lfm2")
    root = fd.forward(tiny.model, start(tiny.model, words(30), 12))
    for seed in range(40):
        state = fd.forward(tiny.model, fd.append(root, [words(3 + seed % 5, seed)]))
        assert_logits(tiny, fd.forward(tiny.model, fd.append(fd.rewind(state, seed % 3), [5])))


def test_checkpoints_follow_their_tokens_when_the_pool_shrinks():
    tiny = build("qwen3_5")
    big = fd.forward(tiny.model, start(tiny.model, words(900, 1)))
    small = fd.forward(tiny.model, start(tiny.model, words(20)))
    before = fd.explain(tiny.model).held_bytes
    del big
    assert fd.explain(tiny.model).held_bytes < before / 4
    assert cost(tiny, fd.append(small, [3])) == [1]


def test_tokens_that_run_again_are_not_in_the_record():
    tiny = family("qwen3_5")
    state = fd.forward(tiny.model, fd.append(start(tiny.model, words(9), record="hidden_states"), [words(12, 1)]))
    record = fd.forward(tiny.model, fd.rewind(state, 6)).record
    assert record.positions.tolist() == [[14]]
    assert_close(record.hidden_states[-1][0, 0], state.record.hidden_states[-1][0, 14])


def in_parts(tiny, state, limit):
    """The tokens that `forward_all` runs. Other calls come between its own."""
    total, other = 0, start(tiny.model, [3])
    for _ in range(40):
        with tokens_run(tiny.module) as counts:
            (state,) = fd.forward_all(tiny.model, [state], max_tokens=limit)
        total += sum(counts)
        if state.logits is not None:
            assert_logits(tiny, state)
            return total
        for _ in range(3):
            fd.forward(tiny.model, other)
    pytest.fail("it makes no progress")


def test_a_rewind_that_runs_more_than_the_limit_of_a_call_is_finished_in_several():
    tiny = family("lfm2")
    assert in_parts(tiny, fd.rewind(decoded(tiny.model, words(9), 40), 10), 8) == 30


def test_a_prefill_of_more_rows_than_the_cap_has_room_for_runs_each_token_once(room):
    room(2)
    tiny = build("lfm2")
    assert in_parts(tiny, start(tiny.model, [[3 + row, *words(11)] for row in range(10)]), 10) == 10 * 12


def test_a_scan_that_cannot_resume_takes_whole_rows_in_a_prefill_and_in_a_training_pass():
    tiny, lengths = build("jamba"), []
    tiny.module.model.layers[0].mamba.register_forward_hook(lambda _, __, output: lengths.append(output.shape[1]))
    model, prompts = fd.wrap(tiny.module, tokenwise_hooks=True), [[1, 3 + row, *words(20 + row)] for row in range(12)]
    state = fd.forward(model, start(model, prompts))
    assert sorted(lengths) == list(map(len, prompts))
    assert_logits(tiny, state)
    lengths.clear()
    assert_close(fd.token_logprobs(model, fd.append(state, [5] * 12))[:, 0], state.logits.log_softmax(-1)[:, 5])
    assert sorted(lengths) == [24, 28, 32, 40]


def test_large_checkpoints_that_rest_in_pages_of_their_own_stay_good(monkeypatch):
    monkeypatch.setattr("fdecode.core.base.memory.WORTH_MAPPING", 1)
    tiny = build("qwen3_5")
    state = decoded(tiny.model, words(9), 12)
    resting = [each for each in state.cache.kv.store.checkpoints.by_slot.values() if each.is_copied_out]
    assert resting and not any(own.untyped_storage().resizable() for each in resting for own in each.place[0].values())
    assert cost(tiny, fd.append(fd.rewind(pickle.loads(pickle.dumps(state)), 12), [3])) == [1]
