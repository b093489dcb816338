"""Replacing a state's stop, logits, cache or record."""

from functools import partial

import pytest
import torch

import fdecode as fd
from tests.support.families import assert_close, family
from tests.support.loops import greedy
from tests.support.spies import calls_to
from tests.support.toys import counter


def test_a_new_stop_spares_finished_rows_and_earlier_tokens():
    model = counter()
    state = fd.init(model, [[0], [0]], max_new_tokens=6, stop=fd.stop_sequences([[1]]))
    state = fd.append(state, [1, 5])
    assert fd.completions(greedy(model, fd.with_stop(state, fd.stop_sequences([[5], [7]])))) == [[1], [5, 6, 7]]
    assert fd.completions(greedy(model, fd.with_stop(state, None))) == [[1], [5, 6, 7, 8, 9, 0]]
    assert fd.completions(greedy(model, state))[1] == [5, 6, 7, 8, 9, 0]
    assert fd.with_stop(state, None).stop is None is not state.stop


@pytest.mark.parametrize("name", ["llama", "t5", "mamba"])
def test_given_logits_are_sampled_and_recorded_without_a_call_and_decoding_goes_on(name):
    tiny, logits = family(name), torch.eye(48)[[7, 9]].bfloat16()
    rows = tiny.rows([3, 5])
    state = fd.init(tiny.model, **tiny.batch(rows), max_new_tokens=[3, 0], record="logprobs")
    state = fd.with_logits(fd.forward(tiny.model, state), logits)
    expected = logits[0].float().log_softmax(0)[7]
    logits.zero_()
    assert state.logits.dtype == torch.float32
    assert not state.logits[1].any()
    with calls_to(tiny.module) as calls:
        state = fd.greedy_step(tiny.model, state)
    assert (calls, fd.completions(state)) == ([], [[7], []])
    assert_close(state.record.raw_logprobs[0, 0], expected)
    assert_close(fd.forward(tiny.model, state).logits[0], tiny.oracle(rows[0], [7]))


@pytest.mark.parametrize("name", ["llama", "t5", "mamba", "llava"])
def test_dropped_logits_and_caches_are_computed_again_even_under_other_weights(name):
    tiny, other = family(name), family(name, 1)
    (row,) = tiny.rows([4])
    state = fd.forward(tiny.model, fd.append(fd.init(tiny.model, **tiny.batch([row]), max_new_tokens=3), [5]))
    assert_close(fd.forward(tiny.model, fd.with_logits(state, None)).logits, state.logits)
    bare = fd.without_cache(state)
    assert bare.cache is None is not state.cache
    assert torch.equal(bare.logits, state.logits)
    assert_close(fd.forward(other.model, fd.with_logits(bare, None)).logits[0], other.oracle(row, [5]))


def test_gradients_flow_through_given_logits():
    logits = torch.zeros(1, 10, requires_grad=True)
    state = fd.with_logits(fd.init(counter(), [[0]], max_new_tokens=1, record="logprobs"), logits)
    fd.append(state, [3]).record.raw_logprobs.sum().backward()
    assert_close(logits.grad[0], torch.eye(10)[3] - 0.1)


def test_a_record_is_switched_on_and_off():
    tiny = family("gpt2")
    state = fd.append(fd.init(tiny.model, [[3, 4], [5, 6]], max_new_tokens=3), [7, 8], mask=[True, False])
    state = fd.greedy_step(tiny.model, fd.extend.with_record(tiny.model, state, ["logprobs", "hidden_states"]))
    assert state.generated_mask.tolist() == (state.record.raw_logprobs < 0).tolist() == [[False, True], [True, False]]
    assert len(state.record.hidden_states) == 3
    record = fd.extend.with_record(tiny.model, state, "logprobs").record
    assert (record.kinds, record.hidden_states, record.positions) == ({"logprobs"}, None, None)
    assert torch.equal(record.raw_logprobs, state.record.raw_logprobs)
    with pytest.raises(fd.DecodeError, match="takes no `output_hidden_states`"):
        fd.extend.with_record(counter(), state, "hidden_states")


def test_given_logits_count_in_any_batch_and_under_contrastive_search():
    model = family("gpt2").model
    fresh = fd.init(model, [[3, 4]], max_new_tokens=1)
    forced = fd.with_logits(fresh, 99 * torch.eye(model.vocab_size)[[7]])
    results = dict(fd.run_continuous(partial(fd.greedy_step, model), [fresh, forced], batch_size=2))
    assert fd.completions(results[0]) != fd.completions(results[1]) == [[7]]
    assert fd.completions(fd.contrastive_step(model, fd.contrastive_init(forced, penalty_alpha=0.1)).state) == [[7]]


@pytest.mark.parametrize("name", ["t5", "llava"])
@pytest.mark.parametrize("run", [fd.forward, fd.token_logprobs])
def test_no_model_runs_a_state_that_has_lost_its_other_inputs(name, run):
    tiny = family(name)
    state = fd.init(tiny.model, **tiny.batch(tiny.rows([3])), max_new_tokens=2)
    with pytest.raises(fd.DecodeError, match="tokens_only"):
        run(tiny.model, fd.extend.tokens_only(state))


@pytest.mark.parametrize("name", ["trim", "tokens_only", "completion_of", "eos_mask", "encoder_tokens", "rewind_limit"])
def test_a_search_in_place_of_its_state_is_named(name):
    with pytest.raises(fd.DecodeError, match=r"Pass its `\.state`"):
        getattr(fd.extend, name)(fd.contrastive_init(fd.init(counter(), [[1]], max_new_tokens=1)))
