"""A grammar matches the text of a completion, on each sort of tokenizer."""

import copy
import gc
import json
import re
import weakref
from functools import partial

import pytest
import torch

import fdecode as fd
from fdecode.text.vocabulary import vocabulary_of
from tests.support.tokenizers import SORTS, tokenizer_of

every_sort = pytest.mark.parametrize("sort", SORTS[:3])  # llguidance cannot read WordPiece


def decoded(tokenizer, process, *, likes=(), prompts=("", "The sky"), copies=4, budget=60):
    """What a model says that has no preferences, but for the tokens that it `likes`, in that order."""
    logits = torch.zeros(len(tokenizer) + 3)
    logits[tokenizer.convert_tokens_to_ids(list(likes))] = 30.0 * torch.arange(len(likes), 0, -1)
    model = fd.Model(lambda ids, *_: (logits.expand(*ids.shape, -1), ()), vocab_size=len(logits))
    rows = [[3, *tokenizer.encode(prompt)] for prompt in prompts] * copies
    state = fd.init(model, rows, max_new_tokens=budget, seed=0, eos_token_id=1)
    return fd.run(partial(fd.sample_step, model, process=process), state)


@every_sort
@pytest.mark.parametrize("pattern", ["(yes|no) [.,]", " (yes|no)", " ?[a-c] ", "a<t>b", r"<s>\[tool\]</s>", ".{3}"])
def test_the_text_matches_the_grammar(sort, pattern):
    tokenizer = tokenizer_of(sort)
    state = decoded(tokenizer, fd.regex(pattern, tokenizer))
    assert (state.finish_reason == fd.Finish.EOS).all()
    assert [text for text in fd.texts(state, tokenizer) if not re.fullmatch(pattern, text)] == []


def test_an_added_token_is_the_text_that_it_decodes_to():
    tokenizer = copy.deepcopy(tokenizer_of("byte level"))
    tokenizer.add_tokens(["café"])  # a byte-level decoder garbles it
    assert set(fd.texts(decoded(tokenizer, fd.regex("café", tokenizer), likes=["café"]), tokenizer)) == {"café"}


def test_a_vocabulary_goes_with_its_tokenizer():
    tokenizer = copy.deepcopy(tokenizer_of("t5"))
    vocabulary = weakref.ref(vocabulary_of(tokenizer))
    fd.json_schema({}, tokenizer)
    assert vocabulary() is vocabulary_of(tokenizer)
    del tokenizer
    gc.collect()
    assert vocabulary() is None


def test_a_text_may_start_with_the_token_that_the_model_would_choose():
    tokenizer = tokenizer_of("t5")
    state = decoded(tokenizer, fd.choice(["yes", "no"], tokenizer), likes=["▁yes"], prompts=[""], copies=1)
    assert tokenizer.convert_ids_to_tokens(fd.completions(state)[0]) == ["▁yes", "</s>"]


@pytest.mark.parametrize(
    "grammar", ['start: "a" <t> "b"', 'start: "a<t>b"', 'start: /a[<t>]*/ <t> "b"', "start: /a[<t>]{3}b/"]
)
def test_an_ordinary_added_token_can_be_named_or_spelled(grammar):
    tokenizer = tokenizer_of("byte level")
    state = decoded(tokenizer, fd.lark(grammar, tokenizer), likes=["<t>"], copies=1)
    assert fd.completions(state) == [[*tokenizer.encode("a<t>b"), 1]] * 2


@every_sort
@pytest.mark.parametrize(
    ("schema", "options", "pattern"),
    [
        ({"type": "number", "maximum": 10}, {}, r"0\.0{20}"),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, {"max_digits": 2}, r"0\.00[1-9]+"),
        ({"type": "integer", "minimum": 1000}, {"max_digits": 2}, "[1-9][0-9]{3,6}"),
        ({"type": "integer", "minimum": 1, "multipleOf": 7}, {"max_digits": 2}, "[1-9][0-9]{0,4}"),
        ({"type": "string", "pattern": '^"0{9}$'}, {"max_digits": 2}, r'"\\"0{9}"'),
    ],
)
def test_digits_are_bounded_where_the_schema_allows(sort, schema, options, pattern):
    tokenizer = tokenizer_of(sort)
    grammar = fd.json_schema(schema, tokenizer, **options)
    state = decoded(tokenizer, grammar, likes=["0", ".", "</s>"], prompts=["a"], copies=2)
    assert (state.finish_reason == fd.Finish.EOS).all()
    assert [text for text in fd.texts(state, tokenizer) if not re.fullmatch(pattern, text)] == []


@pytest.mark.parametrize("asked", [{"lenient": True}, {}])
def test_what_a_lenient_grammar_ends_is_valid(asked):
    tokenizer = tokenizer_of("byte level")
    schema = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    with pytest.raises(fd.DecodeError, match="`lenient=True`"):
        fd.json_schema(schema, tokenizer)
    grammar = fd.json_schema(schema if asked else schema | {"x-guidance": {"lenient": True}}, tokenizer, **asked)
    with pytest.raises(fd.DecodeError, match="non-unique") as caught:
        decoded(tokenizer, grammar, copies=8)
    state = caught.value.state
    ended = fd.texts(fd.select_rows(state, state.finish_reason == fd.Finish.EOS), tokenizer)
    assert {tuple(json.loads(text)) for text in ended} == {(1, 2), (2, 1)}


def test_llguidances_reason_for_giving_up_is_passed_on():
    tokenizer = tokenizer_of("byte level")
    ways, ends = zip(*((f'"a" x y{n}', f'y{n}: "b{n}"?') for n in range(400)), strict=True)
    grammar = fd.lark("\n".join(["start: x", " | ".join(['x: "a"', *ways]), *ends]), tokenizer)
    with pytest.raises(fd.DecodeError, match=r"llguidance gave up.*items") as caught:
        decoded(tokenizer, grammar, likes=["a"], prompts=["a"], copies=1)
    with pytest.warns(UserWarning, match="llguidance gave up"):  # in a user's own loop
        state, ending = caught.value.state, {"max_new_tokens": 99, "eos_token_id": 1}
        again = fd.append(fd.init(fd.Model(lambda *_: None, vocab_size=335), [[3]], **ending), state.new_ids[:, :-1])
        grammar(torch.zeros(1, state.vocab_size), again)


def test_text_that_the_tokenizer_cannot_spell_is_named():
    tokenizer = tokenizer_of("t5")
    with pytest.raises(fd.DecodeError, match="needs 'ß' next"):
        decoded(tokenizer, fd.regex("aß", tokenizer))
