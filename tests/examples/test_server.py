"""examples/server.py on a port of its own, asked by OpenAI's client."""

import contextlib
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
import uvicorn

import fdecode as fd
from examples import server
from tests.cli.support import TOKENIZER, tiny_llama
from tests.support import chats, real
from tests.support.templates import TEMPLATES

HELLO = [{"role": "user", "content": "Hello"}]


@contextlib.contextmanager
def serving(model, tokenizer, **options):
    with fd.Engine(model, **options) as engine, socket.create_server(("127.0.0.1", 0)) as listener:
        running = uvicorn.Server(uvicorn.Config(server.Server(engine, model, tokenizer).app, log_level="critical"))
        (thread := threading.Thread(target=running.run, args=([listener],))).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        try:
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=60) as client:
                yield client, engine
        finally:
            running.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def model():
    return fd.wrap(tiny_llama())


@pytest.fixture(scope="module")
def client(model):
    with serving(model, TOKENIZER) as (client, _):
        yield client


@pytest.fixture
def complete(client):
    return partial(client.completions.create, model=server.MODEL, prompt="Once upon a", max_tokens=6)


@pytest.fixture
def chat(client):
    return partial(client.chat.completions.create, model=server.MODEL, messages=HELLO, max_completion_tokens=6)


def test_a_completion_is_the_models_own(model, client, complete):
    assert [each.id for each in client.models.list()] == [server.MODEL]
    state = fd.init(model, TOKENIZER.encode("Once upon a"), max_new_tokens=6, record="logprobs")
    done, reply = fd.run(partial(fd.greedy_step, model), state), complete(temperature=0, logprobs=2, stop=None)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == (*fd.texts(done, TOKENIZER), "length")
    assert (reply.usage.completion_tokens, reply.usage.total_tokens) == (6, int(done.length))
    assert choice.logprobs.token_logprobs == pytest.approx(done.record.raw_logprobs[0].tolist(), abs=1e-4)
    assert [max(top, key=top.get) for top in choice.logprobs.top_logprobs] == choice.logprobs.tokens
    assert complete(logprobs=0).choices[0].logprobs.top_logprobs == [{}] * 6
    (stopped,) = complete(temperature=0, stop=choice.text[3]).choices
    assert (stopped.text, stopped.finish_reason) == (choice.text.partition(choice.text[3])[0], "stop")


def test_a_stream_joins_to_the_whole_answer(chat):
    options = {"n": 3, "seed": 1, "temperature": 2, "logprobs": True, "top_logprobs": 2}
    options["stop"] = chat(**options).choices[0].message.content[2:4]
    whole, parts = chat(**options).choices, [each for chunk in chat(**options, stream=True) for each in chunk.choices]
    assert len({choice.message.content for choice in whole}) == 3
    assert {choice.finish_reason for choice in whole} == {"stop", "length"}
    for choice in whole:
        own = [part for part in parts if part.index == choice.index]
        assert "".join(part.delta.content for part in own) == choice.message.content
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert [part.delta.role for part in own] == ["assistant"] + [None] * (len(own) - 1)
        entries = [entry for part in own for entry in part.logprobs.content]
        assert [entry.token for entry in entries] == [entry.token for entry in choice.logprobs.content]
        assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_a_seed_gives_the_same_text_among_other_requests(complete):
    def ask(seed):
        return complete(seed=seed, temperature=2 - seed / 8, top_p=0.95).choices[0].text

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask, range(4))) == list(map(ask, range(4)))


def test_a_schema_is_followed(chat):
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["yes", "no"]}}}
    (choice,) = chat(response_format=schema, max_completion_tokens=20, seed=0).choices
    assert json.loads(choice.message.content) in ("yes", "no") and choice.finish_reason == "stop"


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"model": "other"}, 404, "only the model"),
        ({"temperature": -1, "stream": True}, 400, "temperature"),
        ({"logit_bias": {"5": 1}}, 400, "logit_bias"),
        ({"messages": [{"role": "user"}]}, 400, "content"),
        ({"top_logprobs": 2}, 400, "with `logprobs`"),
        ({"stop": [""]}, 400, "none of them empty"),
        ({"max_completion_tokens": 5000}, 400, "4096 at most"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, 400, "schema"),
        ({"extra_body": {"prompt": "Hi"}}, 400, "A chat takes"),
        ({"messages": [{"role": "user", "content": "a" * server.MAX_BYTES}]}, 413, "bytes at most"),
    ],
)
def test_errors_have_openais_body(chat, options, status, cause):
    with pytest.raises(openai.APIStatusError) as raised:
        chat(**options)
    assert (raised.value.status_code, raised.value.type) == (status, "invalid_request_error")
    assert cause in raised.value.body["message"]


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_that_leaves_frees_its_place(model, streams, monkeypatch):
    with serving(model, TOKENIZER, max_waiting=1) as (client, _), monkeypatch.context() as patch:
        ask = partial(client.completions.create, model=server.MODEL, prompt="Hi", max_tokens=2)
        patch.setattr(fd, "sample_step", lambda model, state, process: state)  # it would never end
        if streams:
            with ask(stream=True), pytest.raises(openai.RateLimitError):
                ask()
        else:
            with pytest.raises(openai.APITimeoutError):
                ask(timeout=0.3)
        patch.undo()
        for _ in range(100):
            with contextlib.suppress(openai.RateLimitError):
                assert ask(temperature=0).usage.completion_tokens == 2
                return
            time.sleep(0.05)
        pytest.fail("The request was not cancelled.")


@pytest.mark.real
@pytest.mark.slow
def test_a_real_model_answers():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with serving(real.optimized(real.SMOLLM), real.tokenizer(real.SMOLLM)) as (client, _):
        reply = client.chat.completions.create(model=server.MODEL, messages=question, temperature=0, max_tokens=12)
    assert "Paris" in reply.choices[0].message.content


def test_neutral_values_are_taken_and_the_usage_comes_last(chat, complete):
    neutral = {"presence_penalty": 0, "frequency_penalty": 0, "logit_bias": {}, "user": "a", "reasoning_effort": "low"}
    whole = chat(seed=0, tools=[], tool_choice="none", store=False, **neutral)
    *chunks, last = chat(seed=0, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert (last.choices, last.usage, {chunk.usage for chunk in chunks}) == ([], whole.usage, {None})
    repeating = partial(complete, temperature=0, max_tokens=30, echo=False, best_of=1)
    assert repeating().choices[0].text != repeating(frequency_penalty=2).choices[0].text


def test_token_ids_are_where_vllm_has_them(chat, complete):
    asked = {"seed": 0, "extra_body": {"return_token_ids": True}}
    whole, chunks, (plain,) = chat(**asked), list(chat(**asked, stream=True)), complete(**asked).choices
    prompt = TOKENIZER.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert whole.prompt_token_ids == chunks[0].prompt_token_ids == prompt and len(whole.choices[0].token_ids) == 6
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == whole.choices[0].token_ids
    assert plain.prompt_token_ids == TOKENIZER.encode("Once upon a") and len(plain.token_ids) == 6
    assert not hasattr(chat(), "prompt_token_ids")


def test_an_agent_thinks_calls_its_tool_and_answers_in_a_schema():
    tokenizer = chats.tokenizer_for(TEMPLATES["json in tags"])
    asked = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
    model = chats.scripted(tokenizer, f"<think>\nLet me ask.\n</think>\n\n{asked}\n{asked}", "<think>Good.</think>77")
    schema = {"type": "json_schema", "json_schema": {"name": "degrees", "schema": {"type": "integer"}}}
    with serving(model, tokenizer) as (client, _):
        ask = partial(client.chat.completions.create, model=server.MODEL, tools=chats.TOOLS, temperature=0)
        (first,) = ask(messages=HELLO).choices
        calls = [(each.function.name, json.loads(each.function.arguments)) for each in first.message.tool_calls]
        assert calls == [("weather", {"city": "Rome"})] * 2 and len({each.id for each in first.message.tool_calls}) == 2
        assert (first.finish_reason, first.message.content) == ("tool_calls", None)

        with client.chat.completions.stream(
            model=server.MODEL, tools=chats.TOOLS, temperature=0, messages=HELLO
        ) as stream:
            deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
            streamed = stream.get_final_completion().choices[0].message
        thoughts = [getattr(delta, "reasoning_content", "") for delta in deltas]
        assert "".join(thoughts) == first.message.reasoning_content == "Let me ask." and len(set(thoughts)) > 3
        assert [each.function.arguments for each in streamed.tool_calls] == ['{"city": "Rome"}'] * 2

        results = [{"role": "tool", "tool_call_id": each.id, "content": "Warm"} for each in first.message.tool_calls]
        (second,) = ask(messages=[*HELLO, first.message, *results], response_format=schema).choices
        assert (second.message.content, second.message.reasoning_content, second.finish_reason) == (
            "77",
            "Good.",
            "stop",
        )
        assert len(ask(messages=HELLO, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
        assert ask(messages=HELLO, tool_choice="none").choices[0].message.tool_calls is None
