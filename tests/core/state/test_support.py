"""`record="support"`: a training pass gives the log-probabilities that were sampled from."""

from functools import partial

import pytest
import torch

import fdecode as fd
from tests.support import families, toys
from tests.support.families import assert_close, family
from tests.support.loops import LOOPS, run_together


def banned(model, state):
    return fd.map_tokens(lambda tokens: tokens.logits.isneginf(), state, model)


def assert_replays(model, state, **options):
    assert_close(fd.token_logprobs(model, state, **options) * state.generated_mask, state.record.processed_logprobs)


@pytest.mark.parametrize("vocab", [10, 64, 1000])
def test_any_set_of_ids_comes_back_and_few_allowed_or_few_banned_take_little_room(vocab):
    model, counts = toys.flat(vocab), [0, 1, 3, vocab // 32, vocab // 2, vocab // 2 + 1, vocab - 3, vocab - 1]
    bans = (
        torch.rand(3, len(counts), vocab).argsort(2) < torch.tensor(counts)[torch.rand(3, len(counts)).argsort(1), None]
    )
    scores, start = torch.zeros(bans.shape).masked_fill(bans, -torch.inf), fd.init(model, [[0]] * 3, max_new_tokens=9)
    state = start = fd.extend.with_record(model, start, "support")
    for column in scores.unbind(1):
        state = fd.append(state, fd.greedy(column), logits=column)
    assert torch.equal(banned(model, state), bans)
    assert torch.equal(banned(model, fd.append(start, scores.argmax(2), logits=scores)), bans)
    assert not fd.map_tokens(lambda tokens: tokens.logits.isneginf(), state, model, replay=False).any()
    assert fd.extend.completion_of(state)["support"].shape[1] <= 8 + 4 * -(-vocab // 32)


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "optimized llama", "t5", "own_cache"])
def test_under_top_p_the_ratio_is_one_only_with_replay(name):
    tiny = family(name)
    step = partial(fd.sample_step, tiny.model, process=fd.chain(fd.top_p(0.8), fd.temperature(0.7)))
    state = fd.run(
        step, fd.init(tiny.model, **tiny.batch(tiny.rows([4, 1])), max_new_tokens=5, seed=0, record="support")
    )
    assert_replays(tiny.model, state, temperature=0.7)
    plain = fd.token_logprobs(tiny.model, state, temperature=0.7, replay=False)
    assert (plain < state.record.processed_logprobs - 1e-3)[state.new_mask].any()


def test_the_gradient_of_an_entropy_is_that_over_the_allowed_ids():
    tiny = families.build("llama")
    step = partial(fd.sample_step, tiny.model, process=fd.top_k(3))
    state = fd.run(step, fd.init(tiny.model, [[3, 4]], max_new_tokens=4, seed=0, record="support", eos_token_id=[]))
    ours = fd.map_tokens(lambda tokens: fd.entropy(tokens.logits), state, tiny.model)
    expected = fd.entropy(tiny.module(state.ids).logits[0, 1:-1].topk(3).values)
    assert_close(*(torch.autograd.grad(100 * each.sum(), tiny.module.lm_head.weight)[0] for each in (ours, expected)))


def test_it_follows_forks_rewinds_insertions_joins_and_turns():
    model = family("llama").model

    def stepped(state, *cuts):
        for cut in cuts:
            state = fd.sample_step(model, state, process=fd.top_k(cut))
        return state

    root = stepped(
        fd.init(model, [[3, 4], [5]], max_new_tokens=[9, 3], seed=0, record="support", eos_token_id=[]), 1, 9
    )
    forks = stepped(fd.rewind(stepped(fd.select_rows(root, [0, 1, 0]), 47, 2), [3, 0, 1]), 30)
    turn = stepped(fd.next_turn(root, [[6], [7]], max_new_tokens=4), 5)
    joined = stepped(fd.concat_rows([fd.insert(forks, [[8, 9], [], []]), turn]), 4)
    allowed = (~banned(model, joined)).sum(2) * joined.new_mask
    assert [row[row > 0].tolist() for row in allowed] == [
        [1, 30, 48, 48, 4],
        [1, 9, 47],
        [1, 9, 47, 30, 4],
        [5, 4],
        [5, 4],
    ]
    for state in (root, joined, fd.extend.completion_from(joined, [1, 0, 3, 2, 1])):
        assert_replays(model, state)


@pytest.mark.parametrize("loop", LOOPS)
def test_every_search_keeps_it(loop):
    model, process = family("llama").model, fd.top_p(0.9)
    state = fd.init(
        model, [[3, 4, 3, 4, 3], [5]], max_new_tokens=[7, 4], seed=0, record="support", eos_token_id=[10, 11]
    )
    if "beams" in loop:
        beams = (fd.beam_init if loop == "beams" else fd.beam_sample_init)(state, num_beams=3, num_return_sequences=2)
        done = fd.run(partial(fd.beam_step, model, process=process), beams).state
    elif loop == "assisted":
        start = fd.assisted_init(state, fd.draft_model(family("qwen3").model), adaptive=False)
        done = fd.run(partial(fd.assisted_step, model, process=process, do_sample=True), start).state
    elif loop == "contrastive":
        done = fd.run(partial(fd.contrastive_step, model, process=process), fd.contrastive_init(state)).state
    else:
        done = LOOPS[loop](model, state)
        assert fd.token_logprobs(model, done).isfinite().all()
        assert banned(model, done).any() == (loop == "sampled")
        return
    assert_replays(model, done)


def test_the_engine_joins_requests_that_record_it():
    model = family("llama").model
    states = [
        fd.init(model, [[3 + n]], max_new_tokens=2 + n, seed=n, record="support", eos_token_id=[]) for n in range(4)
    ]
    results, stats = run_together(model, states, [partial(fd.sample_step, model, process=fd.top_p(0.7))] * 4)
    assert stats.calls == 5
    for result in results:
        assert_replays(model, result)


def test_a_teacher_with_a_wider_vocabulary_gets_the_same_support():
    model = toys.flat(10)
    state = fd.greedy_step(
        model, fd.init(model, [[0]], max_new_tokens=2, record="support"), process=fd.suppress_tokens([3])
    )
    assert banned(toys.flat(12), state)[0, 0].nonzero()[:, 0].tolist() == [3, 10, 11]


def test_a_long_rollout_copies_few_of_its_words_at_each_step_and_can_be_rewound_anywhere():
    model, bans = toys.flat(2048), torch.rand(2, 200, 2048) < torch.rand(2, 200, 1) ** 3
    scores = torch.zeros(bans.shape).masked_fill(bans, -torch.inf)

    def appended(state, columns):
        copied = 0
        for column in columns.unbind(1):
            before, state = state.record.support, fd.append(state, fd.greedy(column), logits=column)
            after = state.record.support
            copied += after.newer.numel() + after.older.numel() * (after.older is not before.older)
        return state, copied

    state, copied = appended(fd.init(model, [[0]] * 2, max_new_tokens=200, record="support"), scores)
    assert copied < 20 * fd.extend.completion_of(state)["support"].numel()  # it would be 100 times
    again = appended(fd.rewind(state, [150, 3]), scores[:, :3])[0]
    assert torch.equal(banned(model, state), bans)
    assert torch.equal(banned(model, again)[0, :53], torch.cat([bans[0, :50], bans[0, :3]]))
    assert torch.equal(banned(model, again)[1], torch.cat([bans[1, :197], bans[1, :3]]))


def test_a_temperature_has_a_gradient():
    model, heat = family("llama").model, torch.ones(1, requires_grad=True)
    state = fd.sample_step(
        model, fd.init(model, [[3]], max_new_tokens=1, seed=0, record="support"), process=fd.top_k(3)
    )
    fd.token_logprobs(model, state, temperature=heat).backward()
    assert heat.grad.isfinite() and heat.grad
