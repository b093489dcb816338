"""Tokens that the model did not choose."""

from functools import partial

import pytest
import torch

import fdecode as fd
from tests.support.families import KINDS, assert_close, family
from tests.support.loops import LOOPS, greedy, serves
from tests.support.spies import tokens_run
from tests.support.toys import counter


def reasons(state):
    return [fd.Finish(reason).name for reason in state.finish_reason.tolist()]


def test_it_reopens_an_eos_and_a_stop_and_leaves_the_others():
    options = {"max_new_tokens": [3, 3, 3, 1, 3, 3], "eos_token_id": 1, "stop": fd.stop_sequences([[2]])}
    state = fd.append(fd.init(counter(), [[0]] * 6, **options), [1, 2, -1, 1, 3, 1])
    after = fd.insert(state, [[1, 2], [2], [5], [5], [1], []])
    assert reasons(after) == ["NONE", "NONE", "FAILED", "LENGTH", "NONE", "EOS"]
    assert after.new_length.tolist() == [3, 2, 0, 2, 2, 1]
    assert after.max_new_tokens.tolist() == [5, 4, 3, 2, 4, 3]
    assert after.generated_mask.tolist() == [[row != 2, False, False] for row in range(6)]


def test_a_reply_to_a_row_with_no_budget_left_is_kept_for_the_next_turn():
    model = counter()
    state = fd.insert(greedy(model, fd.init(model, [[0]], max_new_tokens=1, eos_token_id=1)), [[5, 6]])
    assert greedy(model, fd.next_turn(state, [[]], max_new_tokens=1)).ids.tolist() == [[0, 1, 5, 6, 7]]


def test_a_mask_picks_the_tokens_and_no_tokens_change_nothing():
    model = counter()
    state = fd.forward(model, fd.init(model, [[0], [0]], max_new_tokens=2))
    assert fd.completions(fd.insert(state, [[-1, 5], [6, 7]], mask=[[0, 1], [1, 1]])) == [[5], [6, 7]]
    assert fd.insert(state, [[], []]).logits is state.logits
    assert fd.insert(fd.select_rows(state, []), []).batch_size == 0
    assert fd.insert(fd.select_rows(state, [0]), [4, 5]).new_ids.tolist() == [[4, 5]]


def test_the_budget_follows_rewinds_joins_and_turns():
    model = counter()
    start = fd.init(model, [[0]], max_new_tokens=3)
    state = fd.greedy_step(model, fd.insert(fd.greedy_step(model, start), [[5, 6, 7]]))
    assert [int(fd.rewind(state, n).max_new_tokens) for n in range(6)] == [6, 6, 5, 4, 3, 3]
    done = greedy(model, fd.concat_rows([start, state, fd.rewind(state, 2)]))
    assert fd.completions(done) == [[1, 2, 3], [1, 5, 6, 7, 8, 9], [1, 5, 6, 7, 8]]
    assert done.generated_mask.sum(1).tolist() == [3, 3, 3]
    assert greedy(model, fd.next_turn(done, [[]] * 3, max_new_tokens=2)).generated_mask.all()
    restored = fd.extend.with_completion(start, fd.extend.completion_of(state))
    assert (int(restored.max_new_tokens), restored.generated_mask.tolist()) == (6, state.generated_mask.tolist())
    assert int(fd.extend.with_completion(state, fd.extend.completion_of(start)).max_new_tokens) == 3


def test_an_endless_budget_does_not_overflow():
    state = fd.insert(fd.init(counter(), [[0]], max_new_tokens=2**63 - 1), [[5]])
    assert not fd.append(state, [6]).finished


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [
        ([[1] * 4, []], "room for 3 inserted tokens"),
        ([[10], []], "vocabulary"),
        ([1, 2], "a list for each"),
        (["a reply", "another"], "Tokenize"),
        ([[0.5], []], "integers"),
    ],
)
def test_bad_tokens_are_refused(tokens, cause):
    state = fd.init(counter(max_positions=8), [[0], [0]], max_new_tokens=4)
    with pytest.raises(fd.DecodeError, match=cause):
        fd.insert(state, tokens)
    assert fd.insert(state, [[1] * 3, []]).length.tolist() == [4, 1]


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.rotates(10)
def test_recorded_logprobs_equal_token_logprobs_on_generated_tokens_under_every_search(name, loop):
    tiny = family(name)
    loop = loop if serves(loop, tiny) else "beams"
    state = fd.init(tiny.model, **tiny.batch(tiny.rows([4, 2, 3])), max_new_tokens=5, seed=0, record="logprobs")
    for reply in ([[5, 6, 7], [], [8]], [[9], [10, 11], []]):
        state = fd.insert(fd.sample_step(tiny.model, state, process=fd.min_new_tokens(9)), reply)
    done = LOOPS[loop](tiny.model, state)
    own = done.generated_mask
    assert set((done.new_mask & ~own).sum(1).tolist()) == {4, 2, 1} and own.sum(1).max() == 5
    assert_close(done.record.raw_logprobs, fd.token_logprobs(tiny.model, done) * own)
    assert (done.record.processed_logprobs[~own] == 0).all()


def test_only_the_reply_and_the_last_token_run():
    tiny = family("llama")
    state = fd.greedy_step(tiny.model, fd.init(tiny.model, [[3, 4, 5], [6]], max_new_tokens=4, eos_token_id=[]))
    with tokens_run(tiny.module) as counts:
        fd.forward(tiny.model, fd.insert(state, [[7] * 9, []]))
    assert counts == [9 + 2]


def test_a_stop_sequence_cannot_begin_before_the_end_of_an_insertion():
    state = fd.init(counter(), [[0]] * 3, max_new_tokens=4, stop=fd.stop_sequences([[2, 3]]))
    done = greedy(counter(), fd.insert(state, [[2], [1], [2, 3]]))
    assert fd.completions(done) == [[2, 3, 4, 5, 6], [1, 2, 3], [2, 3, 4, 5, 6, 7]]


def test_mirostat_learns_nothing_from_inserted_tokens():
    model, logits = counter(), torch.linspace(0, 9, 10)[None]
    state = fd.greedy_step(model, fd.init(model, [[0]], max_new_tokens=3, record="logprobs"))
    process = partial(fd.mirostat(2.0, 1.0), logits)
    assert torch.equal(process(fd.insert(state, [[5] * 9])), process(state))
