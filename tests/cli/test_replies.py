"""The commands give reasoning, content and calls apart."""

import io
import json

import openai
import pytest

from fdecode.cli.loading import Loaded
from tests.cli.support import read, status_of
from tests.support import chats
from tests.support.chats import TOOLS, said
from tests.support.templates import TEMPLATES

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
ROME = {"name": "weather", "arguments": {"city": "Rome"}}


@pytest.fixture
def options(folder):
    return ["--model", folder, "--max-new-tokens", 200]


@pytest.fixture
def says(monkeypatch):
    def load(text, name="json in tags"):
        tokenizer = chats.tokenizer_for(TEMPLATES[name])
        if name == "xml":  # its prompt opens the thought
            text = "<think>\n" + text
        loaded = Loaded(chats.scripted(tokenizer, text, "Warm."), tokenizer, {}, [tokenizer.eos_token_id], [], None)
        for command in ("batch", "generate", "chat"):
            monkeypatch.setattr(f"fdecode.cli.{command}.load_model", lambda *_: loaded)

    return load


def test_a_result_has_the_parts_of_its_text(says, batch, output):
    says(text := f"<think>\nHm\n</think>\n\nWait.\n{CALL}")
    lines = [{"prompt": "a", "tools": TOOLS, "content": "mine"}, {"prompt": "a", "tools": TOOLS, "tool_choice": "none"}]
    assert batch(lines)[0] == 0
    called, told_not_to = read(output)
    assert (called["text"], called["content"], called["reasoning_content"]) == (text, "Wait.", "Hm")
    assert [each["function"] for each in called["tool_calls"]] == [ROME] and called["input_content"] == "mine"
    assert "tool_calls" not in told_not_to


def test_a_schema_is_for_the_answer_after_a_thought_that_the_template_opens(says, batch, generate, output, tmp_path):
    says("Say 5.\n</think>\n\n77", "xml")
    (schema := tmp_path / "schema.json").write_text('{"type": "integer"}')
    batch([{"prompt": "a"}], "--json-schema", schema)
    (result,) = read(output)
    assert (result["text"], result["content"], result["reasoning_content"]) == ("77", "77", "Say 5.")
    assert generate("a", "--json-schema", schema) == "77"


def test_under_a_schema_a_model_begins_a_thought_only_if_it_is_asked_to(says, generate):
    says("<think>Hm</think>77")
    assert generate("a", "--regex", "[0-9]{2}", "--template-option", "enable_thinking=true") == "77"
    assert generate("a", "--regex", "[0-9]{2}") == "00"


def openai_lines():
    made = {"id": "a", "type": "function", "function": {"name": "weather_now", "arguments": ""}}
    earlier = [said("user", "a"), said("assistant", None, tool_calls=[made]), said("tool", "4", tool_call_id="a")]
    bodies = [
        {"messages": earlier[:1], "tools": TOOLS, "reasoning_effort": "low", "parallel_tool_calls": False},
        {"messages": earlier, "tools": TOOLS, "max_tokens": 3, "presence_penalty": 0},
        {"messages": earlier[:1], "n": 2},
    ]
    lines = [{"url": "/v1/chat/completions", "body": {"model": "m", **body}} for body in bodies]
    lines.append({"url": "/v1/completions", "body": {"model": "m", "prompt": "a"}})
    return [{"custom_id": f"r{number}", "method": "POST", **line} for number, line in enumerate(lines)]


def test_openais_batch_input_gives_openais_batch_output(says, batch, output):
    says(f"<think>\nHm\n</think>\n\n{CALL}\n{CALL}")
    for _ in range(2):  # a second run adds nothing
        assert batch(openai_lines())[0] == 1
    called, cut, bad, plain = results = read(output)
    assert [each["custom_id"] for each in results] == ["r0", "r1", "r2", "r3"]
    assert (bad["response"], called["error"], called["response"]["status_code"]) == (None, None, 200)
    first, second = (
        openai.types.chat.ChatCompletion.model_validate(each["response"]["body"]) for each in (called, cut)
    )
    (choice,) = first.choices
    assert (choice.finish_reason, choice.message.content, choice.message.reasoning_content) == (
        "tool_calls",
        None,
        "Hm",
    )
    assert [json.loads(each.function.arguments) for each in choice.message.tool_calls] == [ROME["arguments"]]
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("War", "length")
    assert (second.usage.completion_tokens, second.model) == (3, "m") and "can only be 1" in bad["error"]["message"]
    assert openai.types.Completion.model_validate(plain["response"]["body"]).choices[0].finish_reason == "stop"


def test_a_saved_chat_keeps_reasoning_apart(says, options, monkeypatch, tmp_path):
    says("<think>\nHm\n</think>\n\nYes.")
    monkeypatch.setattr("sys.stdin", io.StringIO(f"a\n/save {tmp_path / 'chat.json'}\n"))
    assert status_of("chat", *options) == 0
    assert json.loads((tmp_path / "chat.json").read_text())["messages"][1] == said(
        "assistant", "Yes.", reasoning_content="Hm"
    )
