"""Stops, and what `stream` shows of them."""

from functools import partial

import pytest
import torch
import transformers as hf

import fdecode as fd
from tests.support import real
from tests.support.toys import counter, scripted, streamed


def test_one_row_stops_in_a_model_with_no_eos_and_the_others_go_on():
    stop = fd.any_of(fd.stop_sequences([[2, 3], [9]]), lambda state: state.new_length == 5, None)
    state = fd.init(counter(), [[0], [2], [7]], max_new_tokens=6, stop=stop)
    state = fd.run(partial(fd.greedy_step, counter()), state)
    assert fd.completions(state) == [[1, 2, 3], [3, 4, 5, 6, 7], [8, 9]]  # the 2 of a prompt does not count
    assert (state.finish_reason == fd.Finish.STOP).all()


def test_transformers_criteria_see_each_row_without_its_padding():
    state = fd.init(counter(), [[0], [1, 2, 3]], max_new_tokens=9, stop=fd.hf.stop(hf.MaxLengthCriteria(5)))
    assert fd.run(partial(fd.greedy_step, counter()), state).new_length.tolist() == [4, 2]


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "string", "text", "kept", "shown"),
    [
        (real.DISTILGPT2, "two three", "one two three four", "one two three", "one "),
        (real.DISTILGPT2, "ell", "say hello world", "say hello", "say h"),
        (real.DISTILGPT2, "🎉!", "日本 🎉 and 🎉! more", "日本 🎉 and 🎉!", "日本 🎉 and "),
        (real.DISTILGPT2, "two three", "one two two", "one two two", "one two two"),
        (real.SMOLLM, "<|im_start|>", "a<|im_start|>b", "a<|im_start|>", "a"),
        (real.T5, " house", "the big house is", "the big house", "the big"),
    ],
)
@pytest.mark.parametrize("stride", [1, 4])
def test_a_stop_string_ends_the_row_and_is_never_streamed(name, string, text, kept, shown, stride):
    tokenizer = real.tokenizer(name)
    rows = tokenizer([text, "no such thing here, and on it goes"], add_special_tokens=False).input_ids
    stop = fd.any_of(fd.stop_strings([string, "zzz"], tokenizer))
    state = fd.run(*scripted(rows, len(tokenizer), stride, stop=stop))
    assert tokenizer.batch_decode(fd.completions(state)) == [kept, tokenizer.decode(rows[1])]
    assert "".join(streamed(tokenizer, rows, stride, stop=stop)[0]) == shown


@pytest.mark.real
def test_a_stop_string_in_or_across_the_prompt_does_not_stop():
    tokenizer = real.tokenizer(real.DISTILGPT2)
    model, stop = fd.Model(lambda *_: None, vocab_size=len(tokenizer)), fd.stop_strings("one two", tokenizer)
    state = fd.init(model, tokenizer("one two one").input_ids, max_new_tokens=9, stop=stop)
    assert not fd.append(state, torch.tensor([tokenizer(" two three").input_ids])).finished


@pytest.mark.parametrize("strings", ["", [], [3], None])
def test_stop_strings_that_are_no_text_are_refused(strings):
    with pytest.raises(fd.DecodeError, match="stop_strings"):
        fd.stop_strings(strings, None)
