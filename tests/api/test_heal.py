"""Token healing."""

from functools import partial

import pytest
import torch

import fdecode as fd
from tests.support import real
from tests.support.chats import indifferent
from tests.support.tokenizers import SORTS, tokenizer_of

PROMPTS = ["Go to http:", "The sky is bl", "Hi<|endoftext|>", "A"]


@pytest.mark.parametrize("sort", SORTS)
def test_every_completion_begins_with_the_text_that_was_taken_back(sort):
    tokenizer = tokenizer_of(sort)
    model, prompts = indifferent(tokenizer), ["The sky i", "yes s", "no <"]
    start = fd.init(model, tokenizer(prompts).input_ids, max_new_tokens=2, seed=0, eos_token_id=[])
    state, process = fd.heal(start, tokenizer)
    assert (start.length - state.length).tolist() == [1, 1, 1]
    step = partial(fd.sample_step, model, process=process)
    state = step(fd.select_rows(state, [0, 1, 2] * 20))
    assert all(
        map(
            str.startswith,
            tokenizer.batch_decode([ids[mask] for ids, mask in zip(state.ids, state.mask, strict=True)]),
            prompts * 20,
        )
    )
    assert {*state.new_ids.flatten().tolist()}.isdisjoint(tokenizer.added_tokens_decoder)
    for later in (state, fd.next_turn(state, [[9]] * 60, max_new_tokens=1)):
        assert process(torch.zeros(60, len(tokenizer)), later).isfinite().all()


@pytest.mark.real
def test_a_real_model_chooses_the_longer_token_and_other_rows_are_left_alone():
    model, tokenizer = real.optimized(real.DISTILGPT2), real.tokenizer(real.DISTILGPT2)
    start = fd.forward(model, fd.init(model, tokenizer(PROMPTS).input_ids, max_new_tokens=1))
    state, process = fd.heal(start, tokenizer)
    assert (start.length - state.length).tolist() == [1, 1, 0, 0]
    texts = fd.texts(fd.greedy_step(model, state, process=process), tokenizer)
    stopping = fd.with_stop(start, fd.stop_strings(":", tokenizer))
    assert (stopping.length - fd.heal(stopping, tokenizer)[0].length).tolist() == [0, 1, 0, 0]
    assert texts == ["://", " blue", *fd.texts(fd.greedy_step(model, start), tokenizer)[2:]]


@pytest.mark.real
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True, "seed": 1}])
@pytest.mark.parametrize("side", ["left", "right"])
def test_generate_goes_on_from_the_healed_prompts(options, side):
    model, tokenizer = real.optimized(real.DISTILGPT2), real.tokenizer(real.DISTILGPT2)
    encode = partial(tokenizer, padding=True, padding_side=side, return_tensors="pt")
    generate = partial(fd.generate, model, max_new_tokens=3, **options)
    expected = generate(**encode(["Go to http://", "The sky is blue", *PROMPTS[2:]]))
    assert torch.equal(generate(**encode(PROMPTS), token_healing=True, tokenizer=tokenizer), expected)


def test_mistakes_are_refused():
    tokenizer = tokenizer_of("byte level")
    state = fd.init(model := indifferent(tokenizer), [[20, 21]], max_new_tokens=2)
    for mistake, cause in {
        (lambda: fd.heal(fd.append(state, [22]), tokenizer)): "no new tokens yet",
        (lambda: fd.heal(state, None)): "transformers tokenizer",
        (lambda: fd.greedy_step(model, state, process=fd.heal(state, tokenizer)[1])): "that `fd.heal` returned",
        (lambda: fd.generate(model, [[20, 21]], token_healing=True)): "needs the model's `tokenizer`",
    }.items():
        with pytest.raises(fd.DecodeError, match=cause):
            mistake()
