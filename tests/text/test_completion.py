"""One text for a completion, whoever reads it, on each sort of tokenizer."""

import random
import re
from types import SimpleNamespace

import pytest
import torch
import transformers as hf

import fdecode as fd
from tests.support.tokenizers import ORDINARY, SORTS, SPECIAL, tokenizer_of

WORDS = ["The", " sky", " .", " ,", " 's", "é", "🎉", " 日本語", "  ", "\n", "\ufffd", *ORDINARY, *SPECIAL[4:]]
ANY = fd.Model(lambda *_: None, vocab_size=400)  # more ids than the tokenizers have

every_sort = pytest.mark.parametrize("sort", SORTS)


def drawn(tokenizer, generator, *, valid):
    """A prompt and a completion, cut anywhere: the tokens of a text, or those with any others among them."""
    tokens = [3, *tokenizer.encode("".join(generator.choices(WORDS, k=generator.randint(3, 24))) + "a.")]
    if not valid:
        noise = generator.choice([range(1, 400), range(130, 200), [4, 399]])
        tokens = [generator.choice(noise) if generator.random() < 0.4 else token for token in tokens]
    cut = generator.randint(1, len(tokens) // 2)
    return tokens[:cut], tokens[cut:]


def started(prompt, completion, stop=None):
    return fd.init(ANY, [prompt], max_new_tokens=len(completion), stop=stop)


def streamed(tokenizer, state, completion, stride, **options):
    """The last state, after checking at each step that the pieces so far are its `texts`."""
    columns, text = iter(torch.tensor([completion]).split(stride, dim=1)), ""
    for state, (piece,) in fd.stream(lambda now: fd.append(now, next(columns)), state, tokenizer, **options):  # noqa: B020
        text += piece
        assert fd.texts(state, tokenizer, **options) == [text]
    return state, text


@pytest.mark.parametrize("sort", SORTS)
@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.rotates(4)
def test_the_prompts_text_and_the_completions_are_that_of_the_whole(sort, skip):
    tokenizer, generator = tokenizer_of(sort), random.Random(0)
    options = {"skip_special_tokens": skip, "clean_up_tokenization_spaces": False}
    for _ in range(25):
        prompt, completion = drawn(tokenizer, generator, valid=True)
        stride = generator.choice([1, 3])
        _, text = streamed(tokenizer, started(prompt, completion), completion, stride, skip_special_tokens=skip)
        whole = tokenizer.decode(prompt + completion, **options)
        starts = (tokenizer.decode(prompt[:end], **options) for end in range(len(prompt), -1, -1))
        before = next(start for start in starts if whole.startswith(start))  # less a character that the cut has split
        assert whole.endswith(text) and len(before) <= len(whole) - len(text) <= len(before) + 3
        assert before + text == whole or tokenizer.decode(prompt).endswith("\ufffd")


@pytest.mark.parametrize("sort", SORTS)
@pytest.mark.parametrize("valid", [True, False])
@pytest.mark.rotates(2)
def test_a_stop_string_ends_the_row_where_the_text_is_cut(sort, valid):
    tokenizer, generator, spelled = tokenizer_of(sort), random.Random(1), {"skip_special_tokens": False}
    for _ in range(20):
        prompt, completion = drawn(tokenizer, generator, valid=valid)
        prompt = [*tokenizer.encode("a"), *prompt]
        _, whole = streamed(tokenizer, started(prompt, completion), completion, 2, **spelled)
        start = generator.randrange(len(whole) + 1)
        string = whole[start : start + generator.choice([1, 2, 5, 30])].rstrip("\ufffd") or "absent"
        first = started(prompt, completion, fd.stop_strings([string, string + "?"], tokenizer))
        state, text = streamed(tokenizer, first, completion, generator.choice([1, 4]), **spelled)
        assert text == whole.partition(string)[0]
        assert (state.finish_reason == fd.Finish.STOP) == (string in whole)
        before = fd.with_stop(fd.rewind(state, 1), None)
        assert string not in fd.texts(before, tokenizer, **spelled)[0]
        _, plain = streamed(tokenizer, first, completion, 1)
        if valid and not any(text.endswith(name[:end]) for name in SPECIAL for end in range(1, len(name))):
            assert plain.replace(" ", "") == re.sub("|".join(map(re.escape, [*SPECIAL, " "])), "", text)


@every_sort
def test_the_first_word_keeps_its_space_after_a_prompt_that_has_text(sort):
    tokenizer = tokenizer_of(sort)
    prompt = tokenizer.encode("The sky")
    completion = tokenizer.encode("The sky is blue .")[len(prompt) :]
    state = fd.init(ANY, [prompt, [*prompt, *[4] * 300], [3]], max_new_tokens=len(completion))
    texts = fd.texts(fd.append(state, [completion] * 3), tokenizer)
    assert texts[:2] == [" is blue." if sort == "wordpiece" else " is blue ."] * 2  # its decoder joins punctuation
    assert texts[2] == tokenizer.backend_tokenizer.decode(completion)


@every_sort
def test_a_stop_that_comes_later_ignores_what_was_said_before(sort):
    tokenizer = tokenizer_of(sort)
    early, late = tokenizer.encode("is!a"), tokenizer.encode("sky!")
    state = fd.append(fd.init(ANY, [[3]], max_new_tokens=99), [early])
    state = fd.append(fd.with_stop(state, fd.stop_strings("!", tokenizer)), [late * 2])
    assert fd.completions(state) == [early + late]
    assert fd.texts(state, tokenizer)[0].replace(" ", "") == "is!asky"


def test_a_tokenizer_that_gives_no_text_for_part_of_a_character():
    tokenizer, text = hf.ByT5Tokenizer(), "日本語のテキストです。Как дела 🦊🦊 сегодня"
    completion = tokenizer.encode(text)
    assert streamed(tokenizer, started([0], completion), completion, 1)[1] == text
    stopped = started([0], completion, fd.stop_strings("дела 🦊", tokenizer))
    assert streamed(tokenizer, stopped, completion, 1)[1] == text.partition("дела")[0]


@pytest.mark.parametrize("sort", SORTS[:2])
def test_bad_bytes_spoil_no_whole_character(sort):
    tokenizer = tokenizer_of(sort)
    names = "ð Ł ¦ Ĭ" if sort == "byte level" else "<0xF0> <0x9F> <0xA6> <0x8A>"
    one, two, three, four = tokenizer.convert_tokens_to_ids(names.split())
    fox, bare = [one, two, three, four], SimpleNamespace(decode=tokenizer.decode)
    completion = [*fox, four, *fox, *[one] * 40, *fox, one, two]
    assert streamed(tokenizer, started([3], completion), completion, 1)[1] == f"🦊\ufffd🦊{chr(0xFFFD) * 40}🦊\ufffd"
    assert streamed(bare, started([3], fox * 12), fox * 12, 1)[1] == "🦊" * 12
