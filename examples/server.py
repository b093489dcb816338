"""An OpenAI-compatible server on the engine. It needs `pip install fastapi uvicorn`, and listens on localhost."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import AliasChoices, BaseModel, Field, TypeAdapter, conint, conlist
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import fdecode as fd

MODEL, MAX_BYTES, MAX_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2**18, 4096
# These are read from each row's `extras`, so that requests share one step.
BY_ROW = {"presence_penalty": fd.presence_penalty, "frequency_penalty": fd.frequency_penalty}
BY_ROW |= {"temperature": fd.temperature, "top_p": fd.top_p}
SAMPLING = fd.chain(*(build(name) for name, build in BY_ROW.items()))
REASONS = {fd.Finish.LENGTH: "length", fd.Finish.STOP: "stop", fd.Finish.EOS: "stop"}
IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
NEUTRAL = {"logit_bias": {}, "best_of": 1, "echo": False, "suffix": "", "modalities": ["text"]}
Json = dict[str, Any]


class Message(BaseModel, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool"]


class Body(BaseModel, extra="forbid"):
    model: str
    prompt: str | None = None
    messages: conlist(Message, min_length=1) | None = None
    max_tokens: int = Field(256, ge=1, validation_alias=AliasChoices("max_tokens", "max_completion_tokens"))
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    n: int = Field(1, ge=1, le=16)
    seed: int | None = None
    stop: str | conlist(str, max_length=4) = []
    logprobs: bool | conint(ge=0, le=20) = False  # a switch in a chat, and a count in a completion
    top_logprobs: int = Field(0, ge=0, le=20)
    response_format: Json = {"type": "text"}
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    return_token_ids: bool = False
    stream: bool = False
    stream_options: dict[Literal["include_usage"], bool] = {}

    def answer_schema(self) -> Json | None:
        match self.response_format:
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return schema
            case {"type": "text" | "json_object" as kind}:
                return None if kind == "text" else {"type": "object"}
        raise ValueError("`response_format` must be `text`, `json_object`, or `json_schema` with its `schema`.")


def error(status: int, cause: object) -> JSONResponse:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return JSONResponse({"error": {"message": str(cause)[:1000], "type": kind, "param": None, "code": None}}, status)


class Server:
    def __init__(self, engine: fd.Engine, model: fd.Model, tokenizer: PreTrainedTokenizerBase) -> None:
        self.engine, self.model, self.tokenizer, self.app = engine, model, tokenizer, FastAPI(openapi_url=None)
        card = {"id": MODEL, "object": "model", "created": int(time.time()), "owned_by": "fdecode"}
        self.app.get("/v1/models")(lambda: {"object": "list", "data": [card]})
        self.app.post("/v1/completions")(self.app.post("/v1/chat/completions")(self.complete))
        for status in (404, 405, 500):
            self.app.add_exception_handler(status, lambda _, cause, status=status: error(status, cause))

    async def complete(self, request: Request) -> Response:
        data, is_chat = b"", "/chat/" in request.url.path
        async for part in request.stream():
            if len(data := data + part) > MAX_BYTES:
                return error(413, f"A request may have {MAX_BYTES} bytes at most.")
        try:
            fields = TypeAdapter(Json).validate_json(data).items()
            given = {name: own for name, own in fields if name not in IGNORED and own not in (None, NEUTRAL.get(name))}
            body = Body.model_validate(given)
            if (body.messages is not None, body.prompt is None) != (is_chat, is_chat) or (body.tools and not is_chat):
                return error(400, "A chat takes `messages` and `tools`, and a completion takes a `prompt`.")
            if body.top_logprobs and not (is_chat and body.logprobs):
                return error(400, "`top_logprobs` is for a chat with `logprobs`.")
            if body.model != MODEL:
                return error(404, f"This server has only the model {MODEL}.")
            first = asyncio.create_task(anext(replies := self.replies(body)))
            (gone := asyncio.create_task(request.receive())).add_done_callback(lambda _: first.cancel())
            await asyncio.wait([first])  # for the first reply, or until the client has left
            gone.cancel()
            reply = {} if first.cancelled() else first.result()
        except ValueError as cause:  # as pydantic's errors and fdecode's are
            return error(429 if "`max_waiting`" in str(cause) else 400, cause)
        if body.stream:
            return StreamingResponse(events(reply, replies), media_type="text/event-stream")
        return JSONResponse(reply)

    def start(self, body: Body) -> tuple[fd.Chat | None, fd.Processor, fd.State]:
        if body.messages:
            effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
            chat = fd.Chat(self.tokenizer, tools=body.tools, **effort)
            choices = body.model_dump(include={"tool_choice", "parallel_tool_calls"})
            grammar = chat.grammar(json_schema=body.answer_schema(), lenient=bool(body.tools), **choices)
            ids = chat.inputs(body.model_dump()["messages"])["input_ids"][0]
        else:
            chat, schema, ids = None, body.answer_schema(), self.tokenizer.encode(body.prompt)
            grammar = fd.chain() if schema is None else fd.json_schema(schema, self.tokenizer)
        if len(ids) + body.max_tokens > MAX_TOKENS:
            raise ValueError(f"The prompt's {len(ids)} tokens and `max_tokens` may come to {MAX_TOKENS} at most.")
        options = {"stop": fd.stop_strings(body.stop, self.tokenizer) if body.stop else None, "seed": body.seed}
        options |= {} if body.logprobs is False else {"record": "logprobs", "track": {"top": fd.top_logprobs(20)}}
        state = fd.init(self.model, ids, [1] * len(ids), max_new_tokens=body.max_tokens, **options)
        state = fd.with_extras(state, **{name: [getattr(body, name)] for name in BY_ROW})
        return chat, fd.chain(grammar, SAMPLING), fd.select_rows(state, [0] * body.n)

    async def replies(self, body: Body) -> AsyncIterator[Json]:
        """The whole answer, or in a stream a part of it for each step."""
        kind = "chat.completion" + ".chunk" * body.stream if body.messages else "text_completion"
        head = {"id": f"cmpl-{time.time_ns()}", "object": kind, "created": int(time.time()), "model": MODEL}
        chat, process, sent = self.start(body)
        read = chat.replies if chat else lambda state: [{"content": text} for text in fd.texts(state, self.tokenizer)]
        before, prompt = read(sent), sent.ids[0].tolist()
        ids = {"prompt_token_ids": prompt} if body.return_token_ids else {}  # where vLLM has them
        async for state in self.engine.iterate(partial(fd.sample_step, self.model, process=process), sent):
            if body.stream or state.finished.all():
                now, used = (
                    read(state),
                    {"prompt_tokens": len(prompt), "completion_tokens": int(state.new_length.sum())},
                )
                usage = {"usage": used | {"total_tokens": sum(used.values())}}
                rows = (row for row in range(body.n) if not sent.finished[row])
                choices = [
                    self.choice(body, sent, state, row, before[row], now[row]) | ({} if chat else ids) for row in rows
                ]
                is_apart = body.stream and body.stream_options.get("include_usage")
                yield head | {"choices": choices} | ({"usage": None} if is_apart else usage) | (ids if chat else {})
                if is_apart and state.finished.all():
                    yield head | {"choices": []} | usage
                sent, before, ids = state, now, {}

    def choice(self, body: Body, sent: fd.State, state: fd.State, row: int, before: Json, now: Json) -> Json:
        """What a row has added since `sent`."""
        new = slice(int(sent.new_length[row]), int(state.new_length[row]))
        message = {
            name: now[name][len(before.get(name, "")) :] for name in now.keys() & {"content", "reasoning_content"}
        }
        if calls := list(enumerate(now.get("tool_calls", [])))[len(before.get("tool_calls", [])) :]:
            message |= {"content": message["content"] or None, "tool_calls": [as_sent(*each) for each in calls]}
        message |= {} if new.start else {"role": "assistant"}
        said = {"delta" if body.stream else "message": message} if body.messages else {"text": message["content"]}
        said |= {"token_ids": state.new_ids[row, new].tolist()} if body.return_token_ids else {}
        reason = REASONS.get(int(state.finish_reason[row]))
        reason = "tool_calls" if reason == "stop" and "tool_calls" in now else reason
        logprobs = None if body.logprobs is False else self.logprobs(body, state, (row, new))
        return said | {"index": row, "finish_reason": reason, "logprobs": logprobs}

    def logprobs(self, body: Body, state: fd.State, span: tuple[int, slice]) -> Json:
        count, spell = body.top_logprobs if body.messages else body.logprobs, self.tokenizer.batch_decode
        tokens, values = spell(state.new_ids[span][:, None]), state.record.raw_logprobs[span].tolist()
        top = zip(*(each[span][:, :count] for each in state.tracks["top"]), strict=True)
        tops = [list(zip(spell(ids[:, None]), logprobs.tolist(), strict=False)) for ids, logprobs in top]
        if not body.messages:  # of tokens with the same text, the likeliest counts
            return {"tokens": tokens, "token_logprobs": values, "top_logprobs": [dict(top[::-1]) for top in tops]}
        tops = [[{"token": token, "logprob": value, "bytes": None} for token, value in top] for top in tops]
        entries = zip(tokens, values, tops, strict=True)
        return {"content": [{"token": t, "logprob": v, "bytes": None, "top_logprobs": top} for t, v, top in entries]}


def as_sent(index: int, call: Json) -> Json:
    function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
    return {"index": index, "id": secrets.token_hex(5)[:9]} | call | {"function": function}


async def events(first: Json, others: AsyncIterator[Json]) -> AsyncIterator[str]:
    yield f"data: {json.dumps(first)}\n\n"
    try:
        async for reply in others:
            yield f"data: {json.dumps(reply)}\n\n"
    except Exception as cause:
        yield f"data: {error(500, cause).body.decode()}\n\n"
    yield "data: [DONE]\n\n"


if __name__ == "__main__":
    model = fd.optimize(fd.wrap(AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")))
    tokenizer, for_tools = AutoTokenizer.from_pretrained(MODEL), Path(__file__).with_name("tools.jinja").read_text()
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": for_tools}
    with fd.Engine(model, max_waiting=256) as engine:
        uvicorn.run(Server(engine, model, tokenizer).app, host="127.0.0.1")
