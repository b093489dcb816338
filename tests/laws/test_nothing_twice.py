"""Law 6: a call runs only what live rows lack, each token once, and what is shared is stored once."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map

import fdecode as fd
from tests.support.families import CORE, PACKED, Row, assert_close, build, family
from tests.support.loops import LOOPS, greedy
from tests.support.spies import Memory, cache_bytes, tokens_run

TOKEN = 2 * 2 * 8 * 8  # the bytes of a token in the tiny Llama: two layers, a key and a value of 8 doubles

packed = pytest.mark.parametrize("name", PACKED)


def words(count, seed=0):
    return family("llama").rows([count], seed)[0].prompt


def start(model, prompts, budget=20, **options):
    return fd.init(model, prompts, max_new_tokens=budget, eos_token_id=[], seed=0, **options)


def assert_logits(tiny, state):
    for logits, ids, mask, finished in zip(state.logits, state.ids, state.mask, state.finished, strict=True):
        assert_close(logits, torch.zeros_like(logits) if finished else tiny.oracle(Row(ids[mask].tolist())))


@pytest.mark.parametrize("name", CORE)
def test_steps_forks_and_turns_run_only_their_new_tokens(name):
    tiny = family(name)
    state = fd.forward(
        tiny.model, fd.init(tiny.model, **tiny.batch(tiny.rows([30])), max_new_tokens=9, eos_token_id=[])
    )
    with fd.extend.count_calls() as counts:
        state = fd.forward(tiny.model, fd.append(fd.select_rows(state, [0, 0, 0]), [3, 4, 5]))
        state = fd.forward(tiny.model, fd.append(state, [6, 7, 8]))
        state = fd.forward(tiny.model, fd.next_turn(state, [[9, 10]] * 3, max_new_tokens=1))
        fd.forward(tiny.model, state)
    assert (counts.calls, counts.tokens) == (3, 3 + 3 + 6)


@packed
def test_rows_that_begin_the_same_run_that_once_and_no_padding(name):
    tiny, common = family(name), words(40)
    prompts = [[*common, 3, 4], [5], [*common, 3, 5, 6], common, [*common, 3, 4], common[:7]]
    with tokens_run(tiny.module) as counts:
        state = fd.forward(tiny.model, start(tiny.model, prompts))
    assert counts == [40 + 2 + 1 + 2]
    assert_logits(tiny, state)


@packed
def test_finished_rows_run_nothing_and_a_long_reply_costs_the_others_nothing(name):
    tiny = family(name)
    with tokens_run(tiny.module) as counts:
        state = greedy(tiny.model, start(tiny.model, [[3, 4], [5], [6, 7, 8]], [1, 4, 2]))
        assert fd.forward(tiny.model, state).logits.count_nonzero() == 0
        state = fd.forward(tiny.model, fd.next_turn(state, [[], words(30), []], max_new_tokens=1))
    assert counts == [6, 2, 1, 1, 3 + 30]
    assert_logits(tiny, state)


@packed
def test_a_rewind_runs_the_last_token_alone_and_a_newcomer_only_its_own(name):
    tiny = family(name)
    state = fd.forward(tiny.model, fd.append(start(tiny.model, [words(9), words(20, 1)]), [words(12, 2)] * 2))
    with tokens_run(tiny.module) as counts:
        rewound = fd.forward(tiny.model, fd.select_rows(fd.rewind(state, [12, 5]), [0, 1, 1, 0]))
        joined = fd.forward(tiny.model, fd.concat_rows([fd.append(state, [3, 4]), start(tiny.model, words(6, 3))]))
    assert counts == [2, 2 + 6]
    assert_logits(tiny, rewound)
    assert_logits(tiny, joined)


@packed
def test_a_tree_of_drafts_is_checked_once(name):
    tiny = family(name)
    state = fd.select_rows(fd.forward(tiny.model, start(tiny.model, words(9))), [0] * 3)
    with tokens_run(tiny.module) as counts:
        states = fd.forward_each(tiny.model, state, [[3, 4, 5], [3, 4, 6], [3, 7, 8]])
    assert counts == [6]
    for each in states:
        assert_logits(tiny, each)


@pytest.mark.parametrize("loop", ["beams", "contrastive", "assisted"])
def test_searches_run_a_common_prompt_once_with_no_code_of_their_own(loop):
    tiny = family("llama")
    with tokens_run(tiny.module) as counts:
        LOOPS[loop](tiny.model, start(tiny.model, [[*words(60), last] for last in (3, 4, 5)], 3))
    assert 63 <= sum(counts) <= 63 + 3 * 3 * 3


def test_continuous_batching_runs_each_token_once():
    tiny = family("llama")
    prompts = [start(tiny.model, [3 + index, *words(5 * index)], 1 + index % 3) for index in range(7)]
    with tokens_run(tiny.module) as counts:
        done = dict(fd.run_continuous(partial(fd.greedy_step, tiny.model), prompts, batch_size=3))
    assert sum(counts) == sum(int(state.length) - 1 for state in done.values())


@packed
def test_a_group_is_scored_with_its_prompt_once_and_the_gradients_of_rows_alone(name):
    tiny = family(name)
    state = fd.append(start(tiny.model, [words(40)] * 4, [5, 5, 5, 2]), [[3 + row, 4, 5, 6, 7] for row in range(4)])
    with tokens_run(tiny.module) as counts:
        together = fd.token_logprobs(tiny.model, state)
    assert counts == [40 + 3 * 4 + 1]
    logits = tiny.module(state.ids).logits[:, 39:-1]
    alone = logits.log_softmax(-1).gather(2, state.new_ids[..., None])[..., 0] * state.new_mask
    assert_close(together, alone)
    gradients = [torch.autograd.grad(each.sum(), [*tiny.module.parameters()]) for each in (together, alone)]
    for ours, expected in zip(*gradients, strict=True):
        assert_close(ours, expected)


def test_a_differentiable_loop_runs_a_prompt_once():
    tiny = build("llama")
    model = fd.wrap(tiny.module, differentiable=True)
    with tokens_run(tiny.module) as counts:
        forks = fd.append(fd.forward(model, start(model, [words(30)] * 3)), [3, 4, 4])
        state = fd.forward(model, fd.concat_rows([forks, start(model, [5, 6])]))
    assert counts == [30, 2 + 2]
    weight, rows = (
        tiny.module.model.layers[0].self_attn.k_proj.weight,
        [[*words(30), 3], *[[*words(30), 4]] * 2, [5, 6]],
    )
    expected = sum(tiny.module(torch.tensor([row])).logits[0, -1, 7] for row in rows)
    assert_close(*(torch.autograd.grad(each, weight)[0] for each in (state.logits[:, 7].sum(), expected)))


def test_recorded_hidden_states_are_laid_out_by_row_whatever_ran():
    tiny, prompts = family("llama"), [words(9), words(9)[:4], [5]]
    for chunk in (None, 4):
        with tokens_run(tiny.module) as counts:
            record = fd.forward(tiny.model, start(tiny.model, prompts, record="hidden_states"), chunk=chunk).record
        assert sum(counts) == 10
        for row, prompt in enumerate(prompts):
            assert record.positions[row].tolist() == [-1] * (9 - len(prompt)) + list(range(len(prompt)))
            expected = tiny.module(torch.tensor([prompt]), output_hidden_states=True).hidden_states
            for ours, layer in zip(record.hidden_states, expected, strict=True):
                assert_close(ours[row, -len(prompt) :], layer[0])


def test_forks_rewinds_joins_turns_and_donors_copy_no_keys_or_values():
    model = family("llama").model
    first, second = (fd.forward(model, fd.append(start(model, words(100, seed)), [[3, 4]])) for seed in (0, 1))
    first, second, fresh = fd.with_logits(first, None), fd.with_logits(second, None), start(model, words(110))
    with Memory() as memory:
        state = fd.concat_rows([fd.rewind(fd.select_rows(first, [0, 0]), [1, 2]), second, fresh])
        state = fd.with_cache(fd.next_turn(state, [[5]] * 4, max_new_tokens=1), first)
    assert not any(storage.nbytes() >= 100 * TOKEN / 4 for storage in memory.storages)
    with tokens_run(family("llama").module) as counts:
        fd.forward(model, state)
    assert counts == [1 + 1 + 1 + 11]


def test_samples_hold_their_prompt_once():
    model = family("llama").model

    def sample():
        forks = fd.select_rows(fd.forward(model, start(model, words(100), 6)), [0] * 16)
        return [fd.run(partial(fd.sample_step, model, process=fd.temperature(9.0)), forks)]

    assert 100 * TOKEN < cache_bytes(sample) < 1.3 * (100 + 16 * 6) * TOKEN


def test_a_tree_holds_each_token_once_and_all_its_nodes_stay_good():
    tiny, generator = family("llama"), torch.Generator().manual_seed(0)

    def grow():
        nodes = [fd.forward(tiny.model, start(tiny.model, words(60), 60))]
        for index in range(40):
            parent = nodes[int(torch.randint(len(nodes), (), generator=generator))]
            nodes.append(fd.forward(tiny.model, fd.append(parent, [words(3, index)])))
        for node in nodes[::4]:
            assert_logits(tiny, fd.forward(tiny.model, fd.append(node, [7])))
        return nodes

    assert 180 * TOKEN < cache_bytes(grow) < 1.5 * 180 * TOKEN


def test_room_is_reused_when_its_last_state_goes_and_returned_with_the_last_of_all():
    model, held = build("llama").model, []
    with Memory() as memory:
        root = fd.forward(model, start(model, words(50), 60))
        for seed in range(30):
            branches = fd.forward(model, fd.append(fd.select_rows(root, [0, 0]), [words(20, seed), words(20, 99)]))
            kept = fd.rewind(fd.select_rows(branches, [0]), 20)  # it names none of the branches' tokens
            del branches
            held.append((max(storage.nbytes() for storage in memory.storages), fd.with_logits(kept, None)))
    assert 50 * TOKEN / 4 < held[-1][0] < 250 * TOKEN / 4  # a layer's keys
    del root, kept, held
    assert memory.live_bytes == 0


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda state: pickle.loads(pickle.dumps(state)), partial(tree_map, torch.clone)]
)
def test_a_copy_of_a_state_takes_only_its_own_tokens_and_goes_on_from_them(duplicate):
    tiny = family("llama")
    both = fd.forward(tiny.model, start(tiny.model, [words(100), words(10, 1)]))
    small = fd.append(fd.select_rows(both, [1]), [3])
    assert 10 * TOKEN <= cache_bytes(lambda: [duplicate(small)]) < 13 * TOKEN
    twin = duplicate(small)
    with tokens_run(tiny.module) as counts:
        state = fd.forward(tiny.model, fd.concat_rows([twin, fd.append(both, [4, 5])]))
    assert counts == [3]
    assert_logits(tiny, state)
