"""Text as it is generated."""

import random
from functools import partial
from types import SimpleNamespace

import pytest

import fdecode as fd
from tests.support import real
from tests.support.toys import counter, streamed

pytestmark = pytest.mark.real


@pytest.mark.parametrize("name", [real.DISTILGPT2, real.SMOLLM])
@pytest.mark.parametrize("stride", [1, 3])
def test_characters_are_held_back_until_they_are_whole(name, stride):
    texts, tokenizer = ["Hi 👩‍🚀🎉 there", "日本語の文章です。", "plain"], real.tokenizer(name)
    rows = streamed(tokenizer, tokenizer(texts).input_ids, stride)
    assert ["".join(pieces) for pieces in rows] == texts
    assert sum(map(bool, rows[1])) > 2


@pytest.mark.parametrize("name", [real.DISTILGPT2, real.T5])
def test_the_pieces_of_any_tokens_join_to_the_tokenizers_text(name):
    tokenizer, generator = real.tokenizer(name), random.Random(0)
    awkward = [*tokenizer("a . b ' s do n't 🎉 é").input_ids, *tokenizer.all_special_ids[:2], *range(3, 300, 13)]
    rows = [generator.choices(awkward, k=25) for _ in range(40)]
    expected = tokenizer.batch_decode(rows, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert ["".join(pieces) for pieces in streamed(tokenizer, rows)] == expected


def test_leaving_the_loop_stops_the_work():
    steps = []

    def step(state):
        steps.append(state)
        return fd.greedy_step(counter(), state)

    next(fd.stream(step, fd.init(counter(), [[0]], max_new_tokens=9), real.tokenizer(real.DISTILGPT2)))
    assert len(steps) == 1


def test_a_step_that_revises_its_output_is_refused():
    def step(state):
        return fd.append(fd.rewind(state, state.new_length), state.new_length[:, None].expand(1, 2))

    with pytest.raises(fd.DecodeError, match="already streamed"):
        list(fd.stream(step, fd.init(counter(), [[0]], max_new_tokens=9), real.tokenizer(real.DISTILGPT2)))


@pytest.mark.parametrize(
    ("parts", "text", "is_stopped"),
    [
        (["bc", "de", "fbcg"], "bcdef", True),  # a stop string stays once a reply follows it
        (["ab", "", "c"], "a", True),
        (["a", "b", "cd"], "abcd", False),  # none begins in a reply
        (["a", "b", "c"], "abc", False),
        (["ab", "c", "d"], "abcd", False),
        (["a", "bc", "dbe"], "abcdbe", False),
    ],
)
def test_stop_strings_and_their_cut_see_only_what_follows_an_insertion(parts, text, is_stopped):
    letters = SimpleNamespace(decode=lambda ids, **_: "".join("abcdefghij"[token] for token in ids))
    before, reply, after = (["abcdefghij".index(letter) for letter in part] for part in parts)
    moves = iter(
        [
            *(partial(fd.append, tokens=[token, 9]) for token in before),
            partial(fd.insert, tokens=[reply, []]),
            *(partial(fd.append, tokens=[token, 9]) for token in after),
        ]
    )
    budget = len(before + after)
    state = fd.init(counter(), [[0], [0]], max_new_tokens=budget, stop=fd.stop_strings("bc", letters))
    streamed = ""
    for done, pieces in fd.stream(lambda state: next(moves)(state), state, letters):
        streamed += pieces[0]
        assert streamed == fd.texts(done, letters)[0]
    assert (streamed, bool(done.finish_reason[0] == fd.Finish.STOP)) == (text, is_stopped)
