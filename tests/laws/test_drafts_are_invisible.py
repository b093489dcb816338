"""Law 4: assisted decoding gives the tokens of plain decoding. A broken draft would too, so acceptance is counted."""

import itertools
from functools import partial

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

import fdecode as fd
from tests.support.families import ALL, CORE, SUBJECTS, VOCAB, assert_close, build, family, sensitive
from tests.support.spies import calls_to, token_counts
from tests.support.toys import oracle_drafter

PROCESS = fd.chain(fd.repetition_penalty(1.3), fd.temperature("heat"), fd.mirostat(4.0))
few = settings(max_examples=settings().max_examples // 2)


def begin(tiny, lengths, seed, **options):
    options = {"max_new_tokens": 9, "eos_token_id": [], "seed": seed, "record": "logprobs"} | options
    state = fd.init(tiny.model, **tiny.batch(tiny.rows(lengths, seed)), **options)
    return fd.with_extras(state, heat=[1.0, 2.0, 0.0][: len(lengths)])


def plainly(model, state, do_sample):
    return fd.run(partial(fd.sample_step if do_sample else fd.greedy_step, model, process=PROCESS), state)


def assist(model, state, drafter, do_sample, plain, **schedule):
    start = fd.assisted_init(state, drafter, **schedule or {"draft_tokens": 3, "adaptive": False})
    done = fd.run(partial(fd.assisted_step, model, process=PROCESS, do_sample=do_sample), start)
    assert fd.completions(done.state) == fd.completions(plain)
    assert torch.equal(done.state.finish_reason, plain.finish_reason)
    assert_close(done.state.record.raw_logprobs, plain.record.raw_logprobs)
    assert_close(done.state.record.processed_logprobs, plain.record.processed_logprobs)
    return done


@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.rotates(2, name=CORE, do_sample=[True])
@pytest.mark.parametrize("do_sample", [False, True])
@few
@given(seed=st.integers(0, 2**16))
def test_scripted_drafts_that_are_right_wrong_and_wrong_in_one_place(name, do_sample, seed):
    tiny = family(name)
    # Of 9 tokens in drafts of 3: RRR+ RRR+ +, or + nine times, or R+ RRR+ RR+ where the second is wrong.
    for lengths, wrong, accepted in (([4], [[1]], [6]), ([2, 6, 4], [[], range(9), [1]], [6, 0, 6])):
        state = begin(tiny, lengths, seed)
        plain = plainly(tiny.model, state, do_sample)
        done = assist(tiny.model, state, oracle_drafter(plain, wrong), do_sample, plain)
        assert done.accepted.tolist() == accepted
        assert done.drafted[0] == (8 if len(lengths) == 1 else 6)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.rotates(3)
@pytest.mark.parametrize("do_sample", [False, True])
@few
@given(seed=st.integers(0, 2**16))
def test_a_draft_model_of_the_same_family(name, do_sample, seed):
    tiny, state = family(name), begin(family(name), [2, 6], seed, max_new_tokens=[9, 7])
    plain = plainly(tiny.model, state, do_sample)
    twin = assist(tiny.model, state, fd.draft_model(build(name).model), do_sample, plain)
    assert twin.accepted.tolist() == twin.drafted.tolist() == [6, 5]
    stranger = assist(tiny.model, state, fd.draft_model(family(name, 1).model), do_sample, plain, adaptive=True)
    assert (stranger.accepted < stranger.drafted).any()


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("lengths", [[3], [1, 5, 2]])
@pytest.mark.parametrize(("name", "kind"), [("whisper", hf.WhisperForCausalLM), ("bart", hf.BartForCausalLM)])
def test_a_decoder_that_reads_the_targets_encoder(name, kind, lengths, do_sample):
    tiny, state = family(name), begin(family(name), lengths, 0)
    decoder = sensitive(kind(kind.config_class(**tiny.module.config.to_dict())))
    decoder.load_state_dict(tiny.module.state_dict(), strict=False)
    done = assist(tiny.model, state, fd.draft_model(fd.wrap(decoder)), do_sample, plainly(tiny.model, state, do_sample))
    assert done.accepted.tolist() == done.drafted.tolist() == [6] * len(lengths)


@pytest.mark.parametrize("name", [name for name in ALL if name not in ("plain", "bart")])
@pytest.mark.rotates(4)
def test_rejections_cost_linearly_many_tokens(name):
    tiny, state = family(name), begin(family(name), [3, 5], 0, max_new_tokens=48)
    plain = plainly(tiny.model, state, False)
    drafter = oracle_drafter(plain, [range(0, 48, 3), range(1, 48, 5)])
    schedule = {"adaptive": True} if name == "own_cache_no_axis" else {}  # it recomputes, so drafts must become rare
    with calls_to(tiny.module) as calls:
        assist(tiny.model, state, drafter, False, plain, **schedule)
    assert sum(token_counts(calls)) < (4 if schedule else 2) * 2 * 48


@pytest.mark.parametrize("name", ["mamba", "jamba", "mistral"])
def test_a_draft_model_that_cannot_rewind_far_costs_linearly_too(name):
    tiny, state, draft = family(name), begin(family(name), [3, 5], 0, max_new_tokens=24), family(name, 1)
    with calls_to(draft.module) as calls:
        assist(tiny.model, state, fd.draft_model(draft.model), False, plainly(tiny.model, state, False))
    assert max(token_counts(calls)[1:]) <= 2 * 4


@pytest.mark.parametrize("extra", [8, -4])
def test_a_draft_with_a_larger_or_smaller_vocabulary_and_a_shorter_context(extra):
    tiny, state = family("own_cache"), begin(family("own_cache"), [2, 6, 12], 0)

    def resized(*inputs):
        assert inputs[1].max() < 10
        logits, cache = tiny.module(*inputs)
        return torch.constant_pad_nd(logits, (0, extra), 99), cache

    draft = fd.Model(resized, vocab_size=VOCAB + extra, max_positions=10, cache_length_axis=1)
    done = assist(tiny.model, state, fd.draft_model(draft), True, plainly(tiny.model, state, True))
    assert (done.accepted > 0).tolist() == [True, True, False]


def reads_hidden_states(logits, state):
    last = state.record.hidden_states[1][range(state.batch_size), state.record.positions.argmax(1)]
    return logits + 3 * last.repeat(1, 3)


def guides(logits, state):
    """Both rows take the tokens that the first likes more than the second does."""
    return (logits[0] - logits[1] / 2).expand_as(logits)


def swapped(process):
    return lambda ids, scores: process(scores, None)


def counting():
    calls = itertools.count()
    return lambda logits, state: logits.roll(next(calls), dims=1)


@pytest.mark.parametrize(
    "make", [lambda: reads_hidden_states, lambda: guides, counting, lambda: fd.hf.processor(swapped(counting()))]
)
@pytest.mark.parametrize("drafts", ["right in one row", "a model's"])
def test_a_processor_that_reads_hidden_states_another_row_or_its_own_memory(make, drafts):
    tiny = family("llama")
    state = begin(tiny, [2, 6], 0, record="hidden_states" if make() is reads_hidden_states else ())
    plain = fd.run(partial(fd.greedy_step, tiny.model, process=make()), state)
    drafter = fd.draft_model(tiny.model) if drafts == "a model's" else oracle_drafter(plain, [[], [2, 6]])
    done = fd.run(partial(fd.assisted_step, tiny.model, process=make()), fd.assisted_init(state, drafter))
    assert fd.completions(done.state) == fd.completions(plain)
    assert done.drafted.all() and (drafts == "a model's" or done.accepted.all())
