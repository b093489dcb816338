"""`chat.grammar`."""

import json
from functools import partial

import pytest
import torch

import fdecode as fd
from tests.chat.test_chat import BAD, CALL, GIVEN, HEADER, HELLO, MORE, RESULT, Setup
from tests.support.chats import TOOLS, allows, said, tool

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"], "additionalProperties": False}
NOW = '<tool_call>\n{"name": "weather_now", "arguments": {}}\n</tool_call>'
NAMED = {"tool_choice": {"type": "function", "function": {"name": "weather_now"}}}
BARE = '{"name": "weather_now", "parameters": {}}'


@pytest.mark.parametrize("tags", ["added", "special", "text"])
@pytest.mark.parametrize(
    ("name", "options", "allowed", "banned"),
    [
        (
            "json in tags",
            {},
            ["Hi <b>", f"So.\n{CALL}\n{NOW}", f"<think>\n{'9' * 30}</think>Hi"],
            [BAD, f"A {BAD}", CALL[:-1], CALL.replace("city", "town"), "<think>Hm"],
        ),
        ("json in tags", {"tool_choice": "none"}, ["Hi"], [CALL]),
        ("json in tags", {"tool_choice": "required"}, [CALL, f"<think>Hm</think>\n\n{NOW}"], ["Hi", ""]),
        ("json in tags", NAMED, [NOW], [CALL, f"{NOW}\n{NOW}"]),
        ("json in tags", {"parallel_tool_calls": False}, [CALL], [f"{CALL}\n{NOW}"]),
        (
            "json in tags",
            {"json_schema": SCHEMA},
            ['{"a": 1}', '<think>Say "</think>\n\n{"a": 1}', CALL],
            ["Hi", "{}", f'{{"a": {"9" * 21}}}'],
        ),
        ("json in tags", {"json_schema": SCHEMA, "may_think": False}, ['{"a": 1}'], ['<think></think>{"a": 1}']),
        (
            "headers",
            {},
            ['<|on|>aside<|says|>Wait.<|end|><|from|>bot<|on|>aside to=tools.weather <|bos|>json<|says|>{"city":"P"}'],
            [],
        ),
        ("json in tags", {"regex": "a/[0-9]"}, ["<think>Hm</think>a/1"], ["a/b"]),
        (
            "xml",
            {"json_schema": SCHEMA, "may_think": False},
            ['Hm {}\n</think>\n\n{"a": 1}'],
            ['{"a": 1}', "</think>Hi"],
        ),
        ("bare json", {}, [BARE, "Hi {}"], [BARE.replace("now", "then"), " " + BARE.replace("now", "then")]),
        ("bare json", {"json_schema": SCHEMA}, [BARE, '{"a": 1}'], ['{"b": 1}']),
        (
            "headers",
            {"json_schema": SCHEMA},
            [f'{HEADER}<|on|>final<|says|>{{"a": 1}}', f"{HEADER}<|on|>aside to=tools.weather_now json<|says|>{{}}"],
            ['{"a": 1}'],
        ),
    ],
)
@pytest.mark.rotates(6, tags=["added"])
def test_what_a_turn_may_be(name, tags, options, allowed, banned):
    own = Setup(name, tags)
    process, start = own.chat.grammar(**options), own.start()
    banned = [text for text in banned if tags != "text" or text != "<think>Hm"]  # there it is an answer too
    verdicts = [allows(process, start, [*own.tokenizer.encode(text), own.eos[-1]]) for text in allowed + banned]
    assert verdicts == [True] * len(allowed) + [False] * len(banned)


def test_none_is_allowed_wherever_a_functions_types_allow_it():
    def plot(points: list[int | None], names: list[str]):
        """Plot.

        Args:
            points: With gaps.
            names: Without.
        """

    own = Setup(tools=[plot])

    def is_allowed(**arguments):
        text = f"<tool_call>\n{json.dumps({'name': 'plot', 'arguments': arguments})}\n</tool_call>"
        return allows(own.chat.grammar(), own.start(), [*own.tokenizer.encode(text), own.eos[-1]])

    assert is_allowed(points=[1, None], names=["a"]) and not is_allowed(points=[1], names=[None])


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_an_answer_that_the_prompt_has_begun_goes_on(tools):
    own = Setup(tools=tools)
    process = own.chat.grammar(json_schema=SCHEMA)
    for begun, rest in {'{"a": ': "1}", "Here: ": '{"a": 1}'}.items():
        start = own.start(messages=[*HELLO, said("assistant", begun)])
        assert allows(process, start, [*own.tokenizer.encode(rest), own.eos[-1]])
        assert not allows(process, start, own.tokenizer.encode('{"a' if rest == "1}" else "1"))


def test_where_the_answer_is_all_of_the_turn_it_may_spell_a_marker():
    own = Setup(tools=None)
    process = own.chat.grammar(regex="<think>a</think>b", may_think=False)
    assert allows(process, own.start(), [*own.tokenizer.encode("<think>a</think>b"), own.eos[-1]])


def test_a_given_response_template_does_not_change_what_is_allowed():
    own = Setup(response_template=GIVEN)
    assert allows(own.chat.grammar(tool_choice="required"), own.start(), [*own.tokenizer.encode(CALL), own.eos[-1]])


def test_each_row_is_at_its_own_place_in_its_own_turn():
    own = Setup("xml")
    state = own.write("Hm</think>Hi<|end|>", "Hm</think>", "Hm", ended=False)
    state = own.chat.insert(state, [[MORE], [], []])
    state = fd.insert(state, [[], own.tokenizer.encode('{"a"'), own.tokenizer.encode(" wait")])
    is_allowed = own.chat.grammar(json_schema=SCHEMA)(torch.zeros(3, state.vocab_size), state).isfinite()
    letter, colon = own.tokenizer.convert_tokens_to_ids(["x", ":"])
    assert is_allowed[:, [letter, colon]].tolist() == [[True, True], [False, True], [True, True]]
    quiet = Setup(enable_thinking=False)
    rows = fd.concat_rows([quiet.start(), Setup().start()])
    think = quiet.tokenizer.convert_tokens_to_ids("<think>")
    assert quiet.chat.grammar()(torch.zeros(2, rows.vocab_size), rows)[:, think].tolist() == [-torch.inf, 0]


@pytest.mark.parametrize("name", ["json in tags", "xml"])
def test_a_call_that_breaks_what_no_grammar_can_follow_fails_its_row(name):
    twice = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    own = Setup(name, tools=[tool("pick", {"two": twice}, ["two"])])
    with pytest.raises(fd.DecodeError, match="lenient=True"):
        own.chat.grammar()
    process = own.chat.grammar(tool_choice="required", lenient=True, may_think=False, parallel_tool_calls=False)
    start = own.write("</think>", ended=False) if name == "xml" else own.start()
    with pytest.raises(fd.DecodeError, match="non-unique"):
        fd.run(partial(fd.greedy_step, own.model, process=process), start)


def test_it_is_a_lawful_processor_under_drafts_and_over_turns():
    own = Setup(tools=[tool("pick", {"n": {"enum": [1, 2]}}, ["n"])])
    process = own.chat.grammar(tool_choice="required", may_think=False, parallel_tool_calls=False)
    step, state = partial(fd.sample_step, own.model, process=process), own.start(4, seed=0)
    for _ in range(2):
        drafted = fd.run(
            partial(fd.assisted_step, own.model, process=process, do_sample=True),
            fd.assisted_init(state, fd.prompt_lookup()),
        )
        state = fd.run(step, state)
        assert fd.completions(state) == fd.completions(drafted.state)
        picks = {json.dumps(reply["tool_calls"][0]["function"]["arguments"]) for reply in own.chat.replies(state)}
        assert picks <= {'{"n": 1}', '{"n": 2}'}
        state = own.chat.insert(state, [[RESULT]] * 4)


@pytest.mark.parametrize(
    ("tools", "options", "cause"),
    [
        (None, {"tool_choice": "required"}, "but the tools are"),
        ([tool("f", {})], NAMED, "but the tools are"),
        ([tool("f", {})], {"tool_choice": "any"}, "`tool_choice` must be"),
        (None, {"json_schema": {}, "regex": "a"}, "not both"),
        (None, {"json_schema": {"type": "word"}}, "`json_schema` cannot be used"),
    ],
)
def test_bad_arguments_are_refused(tools, options, cause):
    with pytest.raises(fd.DecodeError, match=cause):
        Setup(tools=tools).chat.grammar(**options)
