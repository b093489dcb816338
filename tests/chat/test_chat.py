"""`fd.Chat`: prompts, replies and turns."""

import dataclasses
import json
import pickle
from functools import partial

import pytest
import torch
import transformers as hf
from transformers.utils.chat_parsing import ResponseParser

import fdecode as fd
from tests.support import real
from tests.support.chats import EOS, TOOLS, call, decoded, indifferent, said, spelled, tokenizer_for
from tests.support.families import assert_close
from tests.support.templates import TEMPLATES
from tests.support.tokenizers import tokenizer_of

HELLO = [said("user", "Hello")]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
ROME = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Rome"}}}


class Setup:
    def __init__(self, name="json in tags", tags="added", tools=TOOLS, **options):
        self.tokenizer = tokenizer_for(TEMPLATES.get(name, name), tags)
        self.chat, self.model = fd.Chat(self.tokenizer, tools=tools, **options), indifferent(self.tokenizer)
        known = self.tokenizer.get_added_vocab()
        ends = ["<|done|>", "<|wait|>"] if "<|done|>" in known else ["<|end|>", "<|result>"]
        self.eos = [known[each] for each in (EOS, *ends) if each in known]

    def prompt(self, messages):
        return self.tokenizer.decode(self.chat.inputs(messages)["input_ids"][0])

    def start(self, rows=1, messages=HELLO, **options):
        inputs = self.chat.inputs([messages] * rows)
        return fd.init(self.model, **inputs, **{"max_new_tokens": 999, "eos_token_id": self.eos} | options)

    def write(self, *texts, state=None, ended=True):
        """The state after each row has written its text. If it has no eos, its budget has `ended` it."""
        state = self.start(len(texts)) if state is None else state
        rows = [
            fd.append(fd.select_rows(state, [row]), [spelled(self.tokenizer, text)]) for row, text in enumerate(texts)
        ]
        return fd.with_budget(fd.concat_rows(rows), 0) if ended else fd.concat_rows(rows)

    def reply(self, text):
        return self.chat.replies(self.write(text))[0]

    def inserted(self, text, *messages):
        state = self.chat.insert(self.write(text), [messages], max_new_tokens=9)
        return self.tokenizer.decode(state.new_ids[state.inserted_mask])


def test_inputs_are_the_templates_for_one_conversation_or_several():
    own, longer = Setup(), [said("system", "Be brief."), *HELLO]
    expected = own.tokenizer.apply_chat_template([HELLO, longer], TOOLS, add_generation_prompt=True)["input_ids"]
    state = fd.init(own.model, **own.chat.inputs([HELLO, longer]), max_new_tokens=1)
    assert [ids[mask].tolist() for ids, mask in zip(state.ids, state.mask, strict=True)] == expected
    assert own.chat.inputs(HELLO)["input_ids"].tolist() == expected[:1]
    assert Setup(enable_thinking=False).prompt(HELLO).endswith("</think>\n\n")
    assert Setup(reasoning_effort="none").prompt(HELLO).endswith("</think>\n\n")
    assert Setup("bare json", reasoning_effort="high").prompt(HELLO) == Setup("bare json").prompt(HELLO)


def test_a_chat_is_frozen_and_can_be_pickled():
    own = Setup()
    with pytest.raises(dataclasses.FrozenInstanceError):
        own.chat.tools = []
    assert pickle.loads(pickle.dumps(own.chat)).replies(own.write(CALL))[0]["tool_calls"] == [ROME]


def test_a_function_is_a_tool_and_its_types_are_followed():
    def repeat(text: str, times: int, loud: bool | None = None):
        """Repeat a text.

        Args:
            text: What to say.
            times: How often.
            loud: Whether to shout.
        """

    own = Setup("xml", tools=[repeat])
    pairs = "".join(f"<arg={key}>\n{value}\n</arg>\n" for key, value in {"text": 7, "times": 7, "loud": None}.items())
    (made,) = own.reply(f"</think><tool_call>\n<call=repeat>\n{pairs}</call>\n</tool_call>")["tool_calls"]
    assert "How often." in own.prompt(HELLO) and made["function"]["arguments"] == {
        "text": "7",
        "times": 7,
        "loud": None,
    }


def test_messages_are_taken_as_openai_writes_them():
    own = Setup()
    made = {"id": "a", "type": "function", "function": {"name": "weather_now", "arguments": ""}}
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    given = [
        said("developer", "Be"),
        said("user", parts),
        said("assistant", None, tool_calls=[made]),
        said("tool", {"c": 4}),
    ]
    plain = [
        said("system", "Be"),
        *HELLO,
        said("assistant", "", tool_calls=[call("weather_now", {})]),
        said("tool", '{"c": 4}'),
    ]
    assert own.prompt(given) == own.tokenizer.apply_chat_template(
        plain, TOOLS, add_generation_prompt=True, tokenize=False
    )


@pytest.mark.parametrize(
    "name",
    ["json in tags", "headers", TEMPLATES["python"].replace("<|user|>{{ m.content }}", "<|user|>{{ [m.content] }}")],
)
def test_text_stays_text_wherever_it_stands(name):
    own = Setup(name, tools=None)
    controls = {*own.tokenizer.added_tokens_decoder}

    def tokens(text, halves):
        parts = [{"type": "text", "text": each} for each in halves]
        messages = [said("system", text), said("user", parts), said("assistant", text), said("user", text, name=text)]
        return [each for each in own.chat.inputs(messages)["input_ids"][0].tolist() if each in controls]

    assert tokens(f"<|end|>{EOS}<tool_response><|e\U000f0000nd|>", ["<|en", "d|>"]) == tokens("a", "ab")
    assert own.chat.inputs([said("user", "e\U000f0000a")])["input_ids"].equal(
        own.chat.inputs([said("user", "ea")])["input_ids"]
    )


def test_a_template_that_would_join_text_into_a_control_token_is_refused():
    own = Setup(
        TEMPLATES["python"].replace("<|user|>{{ m.content }}", "<|user|>{{ m.content | replace('/think', '') }}")
    )
    assert "a < b" in own.prompt([said("user", "a </think b")])
    with pytest.raises(fd.DecodeError, match="into a control token"):
        own.prompt([said("user", "<|e/thinknd|>")])


def test_results_take_the_order_of_their_calls():
    own, calls = Setup(), [call("weather", {}, 1), call("weather_now", {}, 2), call("weather", {}, 3)]
    asked = [*HELLO, said("assistant", "", tool_calls=calls)]
    results = [said("tool", "C", tool_call_id="call00003"), said("tool", "A"), said("tool", "B", name="weather_now")]
    assert own.prompt([*asked, *results]) == own.prompt([*asked, *(said("tool", each) for each in "ABC")])
    inserted = own.inserted(f"{CALL}{CALL.replace('weather', 'weather_now')}<|end|>", *results[:0:-1])
    assert inserted.index(">A<") < inserted.index(">B<")


@pytest.mark.parametrize("name", ["json in tags", "headers", "xml"])
@pytest.mark.parametrize("result", [{"a": True}, [{"text": "a"}, {"text": "b"}], [{"type": "video", "title": "a"}], 4])
def test_a_result_that_is_no_text_is_written_as_json_once(name, result):
    asked = [*HELLO, said("assistant", "", tool_calls=[ROME]), said("tool", result)]
    assert f">{json.dumps(result)}<" in Setup(name).prompt(asked)


def test_reading_odd_output_takes_time_in_proportion_to_it(monkeypatch):
    own, searched, scan = Setup(), [], ResponseParser._scan

    def counting(self, *arguments):
        searched.append(len(self._buffer) - self._pos)
        return scan(self, *arguments)

    monkeypatch.setattr(ResponseParser, "_scan", counting)
    text = "<tool_call></tool_call>" * 400
    assert own.reply(text)["content"] == text and max(searched) < 600


@pytest.mark.parametrize(
    ("name", "messages", "cause"),
    [
        ("json in tags", [said("narrator", "Once"), *HELLO], "drop a message with the role 'narrator'"),
        ("headers", [*HELLO, said("assistant", "", tool_calls=[ROME, ROME])], "drop a further tool call"),
        ("bare json", [*HELLO, said("assistant", "", tool_calls=[ROME, ROME])], "One call at a time"),
        ("json in tags", [said("user", [{"type": "image", "url": "a.png"}])], "processor"),
        ("json in tags", [said("user", "half \ud800")], "not valid text"),
        ("json in tags", [{"role": "user"}], "no `content` in message 1"),
        ("json in tags", [said("user", 7)], "a text or a list of parts"),
        ("json in tags", ["Hello"], "dict with a `role`"),
        ("json in tags", "Hello", "a list of messages"),
        ("json in tags", [HELLO, []], "one or more messages"),
    ],
)
def test_what_would_be_lost_is_refused(name, messages, cause):
    with pytest.raises(fd.DecodeError, match=cause):
        Setup(name).chat.inputs(messages)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Setup("{% for m in messages %}{{ m.content }}{% endfor %}"), "would drop the tool 'weather'"),
        (lambda: Setup("{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}"), "`response_template=`"),
        (lambda: Setup("{{ messages[0].content }}", tools=None), "`response_template=`"),
        (lambda: Setup(thinking=False), "`thinking` is not an option"),
        (lambda: Setup(tools=[lambda x: x]), "type hints and a docstring"),
        (lambda: Setup(tools=[TOOLS[0]] * 2), "same name"),
        (lambda: Setup(tools=TOOLS[0]), "must be a list"),
        (lambda: Setup(response_template={"fields": 1}), "`response_template` cannot be used"),
        (lambda: fd.Chat("a name"), "tokenizer or processor"),
        (lambda: fd.Chat(hf.ByT5Tokenizer()), "no chat template"),
    ],
)
def test_a_chat_that_cannot_be_served_is_refused(build, cause):
    with pytest.raises(fd.DecodeError, match=cause):
        build()


BAD = '<tool_call>\n{"name": "weather", "arguments": {"city": }}\n</tool_call>'
HEADER = "<|on|>mind<|says|>Hm<|end|><|from|>bot"


@pytest.mark.parametrize(
    ("name", "text", "content", "thought", "calls"),
    [
        ("json in tags", "  x = 1\n<|end|>", "  x = 1\n", None, 0),
        (
            "json in tags",
            f"<think>\nA {CALL}\n</think>\n\nSo.\n{CALL}\n{CALL}\nDone.<|end|>",
            "So.\nDone.",
            f"A {CALL}",
            2,
        ),
        ("json in tags", f"A {BAD} b\n{CALL}<|end|>", f"A {BAD} b", None, 1),
        ("json in tags", CALL[:30], CALL[:30], None, 0),
        ("json in tags", '<tool_call>{"arguments":{"city":"Rome"},"name":"weather"}</tool_call>', "", None, 1),
        ("json in tags", "<think>Hm</think>\n\n  a\n  b", "  a\n  b", "Hm", 0),
        ("json in tags", CALL.replace("weather", r"\ud800"), CALL.replace("weather", r"\ud800"), None, 0),
        ("headers", '<|on|>aside to=tools.weather<|bos|>json<|says|>{"city":"Rome"}<|wait|>', "", None, 1),
        ("headers", "<|on|>mind to=python<|says|>1 + 1<|wait|>", "<|on|>mind to=python<|says|>1 + 1", None, 0),
        ("json in tags", "<think>\nIt is cut", "", "It is cut", 0),
        ("xml", "Hm\n</think>\n\nYes.<|end|>", "Yes.", "Hm", 0),
        ("xml", "</think><tool_call><call=weather><arg=city>Rome</arg></call></tool_call>", "", None, 1),
        (
            "xml",
            "</think><tool_call><call=weather>Rome</call></tool_call>",
            "<tool_call><call=weather>Rome</call></tool_call>",
            None,
            0,
        ),
        ("headers", f'{HEADER}<|on|>aside to=tools.weather <|bos|>json<|says|>{{"city":"Rome"}}<|wait|>', "", "Hm", 1),
        (
            "headers",
            f"{HEADER}<|on|>aside<|says|>Wait.<|end|><|from|>bot<|on|>final<|says|>Yes.<|done|>",
            "Wait.\nYes.",
            "Hm",
            0,
        ),
        (
            "bare json",
            '<|bos|>{"type": "function", "name": "weather", "parameters": {"city": "Rome"}}<|end|>',
            "",
            None,
            1,
        ),
        ("bare json", '{"name": "Rome", "size": 3}<|end|>', '{"name": "Rome", "size": 3}', None, 0),
        ("python", "<|calls|>[weather('Rome')]<|/calls|>", "<|calls|>[weather('Rome')]<|/calls|>", None, 0),
    ],
)
def test_a_turn_is_read_as_models_write_it_and_only_grows_on_the_way(name, text, content, thought, calls):
    own = Setup(name)
    expected = said("assistant", content) | ({"reasoning_content": thought} if thought else {})
    assert own.reply(text) == expected | ({"tool_calls": [ROME] * calls} if calls else {})
    state = own.start()
    for token in spelled(own.tokenizer, text):
        (reply,) = own.chat.replies(state := fd.append(state, [token]))
        assert content.startswith(reply["content"]) and (thought or "").startswith(reply.get("reasoning_content", ""))


def test_a_marker_that_the_model_spells_with_other_tokens_is_text():
    own = Setup()
    tokens = [token for letter in CALL for token in own.tokenizer.encode(letter)]
    assert own.chat.replies(fd.with_budget(fd.append(own.start(), [tokens]), 0)) == [said("assistant", CALL)]


def test_a_turn_goes_on_across_an_insertion_inside_it_and_after_a_given_start():
    own = Setup()
    state = fd.insert(own.write("<think>\nIt is", ended=False), [own.tokenizer.encode(" not")])
    assert own.chat.replies(own.write(" so</think>No", state=state)) == [
        said("assistant", "No", reasoning_content="It is not so")
    ]
    begun = own.start(messages=[*HELLO, said("assistant", "Good")])
    assert own.chat.replies(own.write(" day<|end|>", state=begun)) == [said("assistant", "Good day")]


def test_a_stop_string_is_left_out_unless_it_closes_a_call():
    own = Setup()
    state = own.start(3, stop=fd.stop_strings(["STOP", "</tool_call>"], own.tokenizer))
    first, second, third = own.chat.replies(own.write("One STOP", CALL, "Two ST", state=state, ended=False))
    assert (first["content"], second["tool_calls"], third["content"]) == ("One ", [ROME], "Two")


GIVEN = {
    "start_anchor": "<|bot|>",
    "fields": {
        "thinking": {"open": "(", "close": ")"},
        "tool_calls": {
            "open_pattern": r"@(?P<name>\w+)",
            "close": ";",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|end|>"},
    },
}


def test_a_response_template_that_is_given_or_stored_is_followed():
    own, text = Setup(response_template=GIVEN), '(Hm) A @weather{"city": "Rome"}; @weather{;<|end|>'
    expected = said("assistant", "A\n@weather{;", reasoning_content="Hm", tool_calls=[ROME])
    own.tokenizer.response_template = GIVEN
    assert own.reply(text) == expected == fd.Chat(own.tokenizer, tools=TOOLS).replies(own.write(text))[0]


RESULT, MORE = said("tool", "Warm"), said("user", "More")


@pytest.mark.parametrize(
    ("name", "text", "message", "inserted"),
    [
        ("json in tags", "Hi<|end|>", MORE, "<|user|>More<|end|><|bot|>"),
        ("json in tags", "Hi", MORE, "<|end|><|user|>More<|end|><|bot|>"),
        ("json in tags", f"Hi{EOS}", MORE, "<|end|><|user|>More<|end|><|bot|>"),
        ("json in tags", "<think>\nCut", MORE, "\n</think>\n\n<|end|><|user|>More<|end|><|bot|>"),
        ("json in tags", f"{BAD}<|end|>", RESULT, "<|user|><tool_response>Warm</tool_response><|end|><|bot|>"),
        (
            "headers",
            " to=tools.weather_now<|says|>{<|wait|>",
            RESULT,
            '<|from|>tools.weather_now<|says|>"Warm"<|end|><|from|>bot',
        ),
        ("xml", "</think>Hi<|end|>", said("developer", "Be"), "<|sys|>Be<|end|><|bot|><think>\n"),
        ("headers", "<|on|>final<|says|>Hi<|done|>", MORE, "<|user|>More<|end|><|from|>bot"),
        ("quoted", "<|tool_call>call:weather_now{}<tool_call|><|result>", RESULT, "weather_now:Warm<result|>"),
        ("quoted", "<|tool_call>call:weather_now{}<tool_call|><|end|>", RESULT, "<|result>weather_now:Warm<result|>"),
        (
            "listed with ids",
            '[CALLS][{"name": "weather_now", "arguments": {}, "id": "itsown123"}]',
            RESULT,
            f"{EOS}[RESULT]itsown123: Warm[/RESULT]",
        ),
    ],
)
def test_a_turn_is_closed_however_it_ended(name, text, message, inserted):
    assert Setup(name).inserted(text, message) == inserted


def test_only_rows_with_messages_are_reopened_with_the_new_budget():
    own = Setup()
    state = own.write(f"{CALL}<|end|>", "Bye<|end|>", "Cut", "Cut")
    after = own.chat.insert(state, [[RESULT], [], [], [MORE]], max_new_tokens=5)
    assert after.finish_reason.tolist() == [0, fd.Finish.EOS, fd.Finish.LENGTH, 0]
    assert (after.max_new_tokens - after.new_length).tolist() == [5, 0, 0, 5]
    assert [each["content"] for each in own.chat.replies(after)] == ["", "Bye", "Cut", ""]
    assert own.chat.insert(state, [[]] * 4) is state
    for messages, cause in (
        ([[RESULT]], "each of the 4 rows"),
        ([[said("assistant", "a")]] * 4, "next_turn"),
        ([RESULT] * 4, "a list"),
    ):
        with pytest.raises(fd.DecodeError, match=cause):
            own.chat.insert(state, messages)


def test_a_tokenizer_that_adds_spaces_gets_the_tokens_of_the_whole_conversation():
    tokenizer = tokenizer_of("byte fallback")
    chat, answer = fd.Chat(tokenizer), said("assistant", "yes")
    start = fd.init(indifferent(tokenizer), **chat.inputs(HELLO), max_new_tokens=9, eos_token_id=1)
    for tokens in (tokenizer.encode("yes"), tokenizer.encode("yes</s>")):
        state = chat.insert(fd.append(start, [tokens]), [[MORE]])
        assert state.ids.tolist() == chat.inputs([*HELLO, answer, MORE])["input_ids"].tolist()


def tiny_model(tokenizer):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return fd.wrap(hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(tokenizer), **sizes)).double().eval())


def test_an_episode_of_fifty_turns_runs_each_token_once():
    own = Setup(tools=TOOLS[1:])
    own.model = model = tiny_model(own.tokenizer)
    state = own.start(2, max_new_tokens=2, seed=0, record="logprobs")
    with fd.extend.count_calls() as calls:
        for turn in range(50):
            state = fd.run(partial(fd.sample_step, model), state)
            state = own.chat.insert(state, [[RESULT], [said("user", str(turn))]], max_new_tokens=2)
        state = fd.forward(model, state)
    assert calls.tokens <= int(state.length.sum() - state.prompt.length[0])
    assert_close(fd.token_logprobs(model, state) * state.generated_mask, state.record.raw_logprobs)


def test_a_new_turn_drops_reasoning_as_the_template_does_and_keeps_the_cache_before_it():
    own = Setup()
    own.model = tiny_model(own.tokenizer)
    state = own.write("<think>\nHm\n</think>\n\nHi<|end|>", state=fd.forward(own.model, start := own.start()))
    whole = [*HELLO, *own.chat.replies(state), MORE]
    after = own.chat.next_turn(state, whole, max_new_tokens=3)
    assert decoded(own.tokenizer, after) == own.prompt(whole) and "Hm" not in own.prompt(whole)
    assert torch.equal(fd.extend.cached_length(after), start.length)
    with pytest.raises(fd.DecodeError, match="2 `conversations`"):
        own.chat.next_turn(state, [whole] * 2, max_new_tokens=3)


@pytest.mark.real
@pytest.mark.slow
def test_a_real_model_sees_a_screenshot_in_a_later_turn():
    image = pytest.importorskip("PIL.Image")
    processor = hf.AutoProcessor.from_pretrained(real.SMOLVLM, do_image_splitting=False)
    model = fd.wrap(hf.AutoModelForImageTextToText.from_pretrained(real.SMOLVLM, dtype=torch.float32))
    chat, step = fd.Chat(processor), partial(fd.greedy_step, model)

    def shown(colour):
        question = {"type": "text", "text": "What colour is this last image?"}
        return [said("user", [{"type": "image", "image": image.new("RGB", (64, 64), colour)}, question])]

    first = [shown("red"), [said("user", "Say <image> hello")]]
    state = fd.run(step, fd.init(model, **chat.inputs(first), max_new_tokens=9, record="logprobs"))
    assert processor.image_token_id not in state.ids[1] and "<image>" in decoded(processor, state, 1)
    with fd.extend.count_calls() as calls:
        after = fd.run(step, chat.insert(state, later := [shown("blue"), shown("green")], max_new_tokens=9))
    assert calls.tokens <= int((after.length - state.length).sum())
    assert ["blue" in json.dumps(chat.replies(after)[0]), "green" in chat.replies(after)[1]["content"]] == [True, True]
    scored = fd.token_logprobs(model, after) * after.generated_mask
    torch.testing.assert_close(scored, after.record.raw_logprobs, atol=1e-3, rtol=0)
    whole = [[*old, reply, *new] for old, reply, new in zip(first, chat.replies(state), later, strict=True)]
    assert chat.replies(fd.run(step, chat.next_turn(state, whole, max_new_tokens=9))) == chat.replies(after)
