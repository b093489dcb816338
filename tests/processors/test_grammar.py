"""Structured output."""

import json
import re
import warnings
from functools import partial

import jsonschema
import pytest
import torch

import fdecode as fd
from tests.support import real

pytestmark = pytest.mark.real

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {
            "type": "array",
            "minItems": 1,
            "maxItems": 2,
            "items": {
                "type": "object",
                "properties": {"kind": {"enum": ["cat", "dog"]}, "tame": {"type": "boolean"}},
                "required": ["kind", "tame"],
                "additionalProperties": False,
            },
        },
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}


@pytest.fixture
def tokenizer():
    return real.tokenizer(real.SMOLLM)


def monkey(tokenizer, rows=6, **options):
    """A model with no preferences and a padded vocabulary, and a state for it."""
    size = len(tokenizer) + 7
    model = fd.Model(lambda ids, *_: (torch.zeros(*ids.shape, size), ()), vocab_size=size)
    return model, fd.init(model, [[1]] * rows, **{"max_new_tokens": 40, "seed": 0, "eos_token_id": 2} | options)


def texts(tokenizer, state):
    assert (state.finish_reason == fd.Finish.EOS).all()
    return [tokenizer.decode(new[:-1]) for new in fd.completions(state)]


@pytest.mark.slow
def test_fifty_samples_of_a_real_model_fit_a_nested_schema(tokenizer):
    model = real.optimized(real.SMOLLM)
    messages = [{"role": "user", "content": "Describe a person and their pets in JSON."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    state = fd.select_rows(fd.forward(model, fd.init(model, **prompt, max_new_tokens=60, seed=0)), [0] * 50)
    state = fd.run(partial(fd.sample_step, model, process=fd.json_schema(SCHEMA, tokenizer)), state)
    ended = texts(tokenizer, fd.select_rows(state, state.finish_reason == fd.Finish.EOS))
    assert len(set(ended)) >= 40
    for text in ended:
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    ("build", "source", "pattern"),
    [
        (fd.regex, r"[a-c]{2}-[0-9]{1,3}é", r"[a-c]{2}-[0-9]{1,3}é"),
        (fd.choice, ["yes", "yes!", 'a "b" \\ 🎉\n'], 'yes|yes!|a "b" \\\\ 🎉\n'),
        (fd.lark, 'start: "x" | "(" start ")"', r"x|\(x\)|\(\(+x\)\)+"),
        (fd.json_schema, '{"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}', r"\[1, 1\]"),
    ],
)
@pytest.mark.parametrize("eos", [2, 0])  # the tokenizer's own, and another
def test_even_a_random_model_writes_only_what_is_allowed(tokenizer, build, source, pattern, eos):
    model, state = monkey(tokenizer, eos_token_id=eos)
    state = fd.run(partial(fd.sample_step, model, process=build(source, tokenizer)), state)
    assert all(re.fullmatch(pattern, text) for text in texts(tokenizer, state))


def test_a_sentencepiece_tokenizer_is_served():
    tokenizer, pattern = real.tokenizer(real.T5), "Answer: (yes|no way) [0-9]{2}"
    model, state = monkey(tokenizer, eos_token_id=tokenizer.eos_token_id)
    state = fd.run(partial(fd.sample_step, model, process=fd.regex(pattern, tokenizer)), state)
    assert all(re.fullmatch(pattern, text) for text in texts(tokenizer, state))


def test_a_grammar_follows_forks_and_rewinds(tokenizer):
    pattern = "(a[0-4]{6}A|b[5-9]{6}B)"
    (model, state), grammar = monkey(tokenizer), fd.regex(pattern, tokenizer)
    step = partial(fd.sample_step, model, process=grammar)
    state = fd.select_rows(step(step(step(state))), [5, 4, 3, 3, 1, 0])
    state = fd.reseed(fd.rewind(fd.run(step, state), [0, 1, 9, 4, 7, 8]), 1)
    done = fd.run(step, state)
    assert all(re.fullmatch(pattern, text) for text in texts(tokenizer, done))
    fresh = fd.run(partial(fd.sample_step, model, process=fd.regex(pattern, tokenizer)), state)
    assert fd.completions(done) == fd.completions(fresh)


def test_a_token_forced_in_against_the_grammar_fails_its_row_alone(tokenizer):
    model, state = monkey(tokenizer, rows=2)
    state = fd.append(state, tokenizer.convert_tokens_to_ids(["1", "x"]))
    state = fd.sample_step(model, state, process=fd.regex("[0-9]{3}", tokenizer))
    assert state.finish_reason.tolist() == [fd.Finish.NONE, fd.Finish.FAILED]


def nested(depth):
    return {} if depth == 0 else {"type": "array", "items": nested(depth - 1)}


@pytest.mark.parametrize(
    ("build", "source", "cause"),
    [
        (fd.json_schema, "{nope", "not usable JSON"),
        (fd.json_schema, [1], "JSON object"),
        (fd.json_schema, {"type": "strin"}, "strin"),
        (fd.json_schema, {"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        (fd.json_schema, {"type": "array", "uniqueItems": True}, "uniqueItems"),
        (fd.json_schema, {"$ref": "#/$defs/missing"}, "missing"),
        (fd.json_schema, nested(70), "64 levels"),
        (fd.json_schema, "[" * 100_000, "not usable JSON"),
        (fd.json_schema, {"enum": list(range(60_000))}, "200,000"),
        (fd.regex, "(a", "unclosed"),
        (fd.regex, "a(?=b)", "look-around"),
        (fd.regex, "(" * 999 + "a" + ")" * 999, "nest"),
        (fd.regex, "a" * 200_001, "200,000"),
        (fd.lark, "start: missing", "missing"),
        (fd.lark, "start: " + "(" * 9999 + '"a"' + ")" * 9999, "nest"),
        (fd.choice, [], "one or more"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)[:24]),
)
def test_a_bad_grammar_is_refused_when_built(tokenizer, build, source, cause):
    with pytest.raises(fd.DecodeError, match=cause):
        build(source, tokenizer)


def test_a_state_with_no_eos_is_refused(tokenizer):
    with pytest.raises(fd.DecodeError, match="eos_token_id"):
        fd.sample_step(*monkey(tokenizer, eos_token_id=[]), process=fd.regex("a", tokenizer))


HAS_A = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


@pytest.mark.parametrize(
    ("schema", "text", "is_valid"),
    [
        (HAS_A, '{"a": 1, "b": "x"}', True),
        (HAS_A, '{"a": 1, "\\u0061": "x"}', False),  # the grammar takes that for another key
        ({"type": "string", "pattern": "^[a-z&&[^b]]+$"}, '"ac"', True),
        ({"x-guidance": {"coerce_one_of": True}, "oneOf": [{"type": "integer"}, {"type": "number"}]}, "3", True),
    ],
)
def test_a_finished_answer_is_checked_against_the_whole_schema(tokenizer, schema, text, is_valid):
    model, state = monkey(tokenizer, rows=1)
    state = fd.append(state, [tokenizer.encode(text, add_special_tokens=False)])
    with warnings.catch_warnings(action="ignore"):
        state = fd.greedy_step(model, state, process=fd.json_schema(schema, tokenizer))
    assert int(state.finish_reason) == (fd.Finish.EOS if is_valid else fd.Finish.FAILED)


def after(tokenizer, process, *pieces, rows=4):
    """The texts of rows that go on after these pieces. One in a list is inserted."""
    model, state = monkey(tokenizer, rows)
    for piece in pieces:
        is_inserted = isinstance(piece, list)
        state = (fd.insert if is_inserted else fd.append)(state, [tokenizer.encode("".join(piece))] * rows)
        process(torch.zeros(rows, state.vocab_size), state)
    return fd.texts(fd.run(partial(fd.sample_step, model, process=process), state), tokenizer)


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (["a", ["7"]], "a7b"),
        ([["a"], ["7"]], "a7b"),
        (["a", [" (wait) "]], r"a \(wait\) \db"),
        (["a", ["7"], ["x"]], r"a7x\db"),
        (["a7b", [" or "]], r"a7b or a\db"),
        (["a7b<|im_end|>", ["a"]], r"a7baa\db"),
        (["a", ["<|im_start|>user"]], r"ausera\db"),
        (["free", ["!"]], r"free!a\db"),
    ],
)
def test_a_grammar_goes_on_across_an_insertion_unless_its_text_or_its_turn_is_over(tokenizer, pieces, expected):
    assert all(re.fullmatch(expected, text) for text in after(tokenizer, fd.regex("a[0-9]b", tokenizer), *pieces))


def test_a_marker_can_follow_in_place_of_the_eos_and_then_anything(tokenizer):
    opening, closing = tokenizer.encode("<a>"), tokenizer.encode("</answer>")
    for then in ("</answer>", closing):
        first = fd.after(opening, fd.json_schema({"type": "integer"}, tokenizer, max_digits=2, then=then))
        process = fd.chain(first, fd.after(closing, fd.choice([" Done"], tokenizer)))
        assert all(re.fullmatch(r"<a>-?\d\d?</answer> Done", text) for text in after(tokenizer, process, "<a>"))
    closed = fd.regex("a", tokenizer, then="</answer>")
    for pieces in (["a", ["</answer>."]], ["a", ["</answer>"], " b", [" c"]]):
        assert not any(
            text.endswith("</answer>") or "a</answer>" in text[2:] for text in after(tokenizer, closed, *pieces)
        )
    free = after(tokenizer, fd.choice(["yes"], tokenizer, then=""))
    assert all(text.startswith("yes") and len(text) > 20 for text in free)
    with pytest.raises(fd.DecodeError, match="`then` must be"):
        fd.regex("a", tokenizer, then=[10**6])
