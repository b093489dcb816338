"""Drafters, the schedule, and assisted decoding with the rest of the library."""

from functools import partial

import pytest
import torch
import transformers as hf

import fdecode as fd
from tests.support import real
from tests.support.families import WIDTH, assert_close, build, family
from tests.support.loops import greedy
from tests.support.toys import counter, oracle_drafter

COUNTER = counter()


def assist(model, state, drafter, process=None, **schedule):
    return fd.run(partial(fd.assisted_step, model, process=process), fd.assisted_init(state, drafter, **schedule))


def counting(request, memo):
    """Right for `COUNTER`, and blind to eos, stops and budgets."""
    return (fd.last_tokens(request.state, 1) + torch.arange(1, 10)) % 10, memo


def test_a_row_ends_exactly_at_an_eos_a_stop_or_its_budget_inside_a_draft():
    options = {"max_new_tokens": [9, 9, 2], "eos_token_id": 3, "stop": fd.stop_sequences([[6, 7]])}
    start = fd.assisted_init(fd.init(COUNTER, [[0], [4], [7]], **options), counting, draft_tokens=8)
    done = fd.assisted_step(COUNTER, start)
    assert fd.completions(done.state) == [[1, 2, 3], [5, 6, 7], [8, 9]]
    assert done.state.finish_reason.tolist() == [fd.Finish.EOS, fd.Finish.STOP, fd.Finish.LENGTH]
    assert done.accepted.tolist() == [3, 3, 1]


def test_a_draft_ends_at_its_first_id_outside_the_vocabulary():
    start = fd.assisted_init(
        fd.init(COUNTER, [[0], [0]], max_new_tokens=9), lambda *_: ([[1, 99, 3], [-1, 2, 3]], None)
    )
    assert fd.completions(fd.assisted_step(COUNTER, start).state) == [[1, 2], [1]]


def test_a_row_that_fails_inside_a_draft_fails_at_the_same_step_as_without_it():
    def process(logits, state):
        return logits.masked_fill(fd.last_tokens(state, 1) == 2, torch.nan)

    with pytest.raises(fd.DecodeError, match="row 0 at step 2") as caught:
        assist(COUNTER, fd.init(COUNTER, [[0], [3]], max_new_tokens=5), counting, process)
    assert caught.value.state.new_length.tolist() == [2, 5]


def test_lookup_copies_after_the_latest_longest_match():
    prompts = [[1, 2, 3, 4, 9, 2, 5, 1, 2], [7, 1, 7, 2, 7], [1, 2, 3]]
    request = fd.DraftRequest(COUNTER, fd.init(COUNTER, prompts, max_new_tokens=9), 4, lambda *_: None)
    assert fd.prompt_lookup()(request, None)[0].tolist() == [[3, 4, 9, 2], [2, 7, 2, -1], [-1] * 4]
    assert fd.prompt_lookup(min_ngram=2)(request, None)[0][1].tolist() == [-1] * 4


def test_lookup_reads_the_encoders_input():
    model = family("t5").model
    state = fd.append(fd.init(model, [[5, 6, 7, 8]], max_new_tokens=9), [6])
    assert fd.prompt_lookup()(fd.DraftRequest(model, state, 3, lambda *_: None), None)[0].tolist() == [[7, 8, -1]]


@pytest.mark.slow
def test_good_drafts_grow_bad_ones_become_rare_and_recover():
    state = fd.init(COUNTER, [[0]], max_new_tokens=300)
    plain = greedy(COUNTER, state)

    def steps(wrong):
        start = fd.assisted_init(state, oracle_drafter(plain, [wrong]))
        return list(fd.iterate(partial(fd.assisted_step, COUNTER), start))

    assert len(steps([])) < 300 / 20
    assert steps(range(300))[-1].drafted < 300 / 15
    assert len(steps(range(100))) < 100 + 60


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_embeddings_and_a_prefilled_state_with_a_begun_completion(name):
    tiny = family(name)
    state = fd.init(tiny.model, inputs_embeds=torch.randn(2, 5, WIDTH), max_new_tokens=9, eos_token_id=[])
    state = fd.forward(tiny.model, fd.append(state, [[3, 4], [5, 6]], mask=[[1, 1], [1, 0]]))
    done = assist(tiny.model, state, fd.draft_model(build(name).model))
    assert fd.completions(done.state) == fd.completions(greedy(tiny.model, state))
    assert (done.accepted == done.drafted).all() and (done.accepted >= 5).all()


def test_a_draft_that_cannot_read_the_embeddings_still_serves():
    tiny = family("llama")
    state = fd.init(tiny.model, inputs_embeds=torch.randn(2, 5, WIDTH), max_new_tokens=6)
    done = assist(tiny.model, state, fd.draft_model(family("plain").model))
    assert fd.completions(done.state) == fd.completions(greedy(tiny.model, state))
    assert done.drafted.all()


@pytest.mark.parametrize("draft", [{"prompt_lookup_num_tokens": 4}, {"num_assistant_tokens": 4}])
def test_generate_gives_the_same_samples_and_scores(draft):
    module = family("gpt2").module
    draft = draft | ({} if "prompt_lookup_num_tokens" in draft else {"assistant_model": family("llama").module})
    options = {"do_sample": True, "seed": 0, "num_return_sequences": 2, "top_k": 5, "max_new_tokens": 12}
    options |= {"min_new_tokens": 12, "return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    plain, assisted = (fd.generate(module, [[3, 4, 3], [5]], **options, **extra) for extra in ({}, draft))
    assert torch.equal(assisted.sequences, plain.sequences)
    assert_close(torch.stack(assisted.scores + assisted.logits), torch.stack(plain.scores + plain.logits))


@pytest.mark.parametrize(
    ("target", "options", "remedy"),
    [
        ("gpt2", {"assistant_model": counter()}, "assistant_tokenizer"),
        ("gpt2", {"assistant_model": family("t5").model}, "decoder-only draft"),
        ("t5", {"assistant_model": family("llama").model}, "prompt_lookup"),
        ("gpt2", {"prompt_lookup_num_tokens": 3, "num_beams": 2}, "greedy decoding and sampling"),
        ("gpt2", {"prompt_lookup_num_tokens": 0}, "prompt_lookup_num_tokens"),
        ("gpt2", {"prompt_lookup_num_tokens": 3, "assistant_model": counter()}, "Choose one"),
    ],
)
def test_a_draft_that_cannot_serve_is_refused_with_the_remedy(target, options, remedy):
    with pytest.raises(fd.DecodeError, match=remedy):
        fd.generate(family(target).model, [[3, 4]], **options)


@pytest.mark.real
@pytest.mark.parametrize("target", [real.GPT2, real.SMOLLM])
@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.slow
def test_real_text_models_with_the_same_and_with_another_tokenizer(target, do_sample):
    tokenizer, model, draft = real.tokenizer(target), real.optimized(target), real.DISTILGPT2
    drafter = fd.draft_model(real.optimized(draft), tokenizer=tokenizer, draft_tokenizer=real.tokenizer(draft))
    prompts = ["Monday, Tuesday, Wednesday,", "one two three four. one two three four. one two"]
    state = fd.init(model, **tokenizer(prompts), max_new_tokens=12, seed=0, stop=fd.stop_strings("urd", tokenizer))
    process = fd.chain(fd.regex("[A-Za-z,. ]+", tokenizer), fd.temperature(0.5))
    plain = list(
        fd.stream(partial(fd.sample_step if do_sample else fd.greedy_step, model, process=process), state, tokenizer)
    )
    step = partial(fd.assisted_step, model, process=process, do_sample=do_sample)
    assisted = list(fd.stream(step, fd.assisted_init(state, drafter), tokenizer))
    assert fd.completions(assisted[-1][0].state) == fd.completions(plain[-1][0])
    for row in range(2):
        assert "".join(texts[row] for _, texts in assisted) == "".join(texts[row] for _, texts in plain)
    assert assisted[-1][0].accepted.sum() >= 3


@pytest.mark.real
@pytest.mark.slow
def test_whisper_with_its_own_decoder_accepts_every_token():
    module, processor = real.load(real.WHISPER)
    features, model = real.speech_features(processor, "weather"), fd.wrap(module)
    decoder = hf.WhisperForCausalLM.from_pretrained(real.WHISPER)
    plain = fd.generate(model, features, language="en")
    assert torch.equal(fd.generate(model, features, language="en", assistant_model=decoder), plain)
    state = fd.init(model, input_features=features, decoder_input_ids=plain[:, :4], max_new_tokens=20)
    done = assist(model, state, fd.draft_model(fd.wrap(decoder)))
    assert done.accepted == done.drafted >= 15
