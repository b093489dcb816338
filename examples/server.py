"""An OpenAI-compatible server on the engine. It needs `pip install fastapi uvicorn`, and listens on localhost."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, Literal

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import AliasChoices, BaseModel, Field, TypeAdapter, conint, conlist, create_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import fdecode as fd

MODEL, MAX_BYTES, MAX_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2**18, 4096
SAMPLING = fd.chain(fd.temperature("temperature"), fd.top_p("top_p"))  # by row, so that requests share one step
REASONS = {fd.Finish.LENGTH: "length", fd.Finish.STOP: "stop", fd.Finish.EOS: "stop"}
TEMPLATE = {"add_generation_prompt": True, "sanitize_control_tokens": True, "return_dict": False}
Json = dict[str, Any]
Message = create_model("Message", role=Literal["system", "user", "assistant"], content=str)


class Body(BaseModel, extra="forbid"):
    model: str
    prompt: str | None = None
    messages: conlist(Message, min_length=1) | None = None
    max_tokens: int = Field(256, ge=1, validation_alias=AliasChoices("max_tokens", "max_completion_tokens"))
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    n: int = Field(1, ge=1, le=16)
    seed: int | None = None
    stop: str | conlist(str, max_length=4) = []
    logprobs: bool | conint(ge=0, le=20) = False  # a switch in a chat, and a count in a completion
    top_logprobs: int = Field(0, ge=0, le=20)
    response_format: Json = {"type": "text"}
    stream: bool = False
    stream_options: dict[Literal["include_usage"], bool] = {}  # every chunk has the usage so far


def error(status: int, cause: object) -> JSONResponse:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return JSONResponse({"error": {"message": str(cause)[:1000], "type": kind, "param": None, "code": None}}, status)


class Server:
    def __init__(self, engine: fd.Engine, model: fd.Model, tokenizer: PreTrainedTokenizerBase) -> None:
        self.engine, self.model, self.tokenizer, self.app = engine, model, tokenizer, FastAPI(openapi_url=None)
        card = {"id": MODEL, "object": "model", "created": int(time.time()), "owned_by": "fdecode"}
        self.app.get("/v1/models")(lambda: {"object": "list", "data": [card]})
        self.app.post("/v1/completions")(self.app.post("/v1/chat/completions")(self.complete))
        assert hasattr(tokenizer, "sanitize_control_tokens"), "Keeping users' text as text needs transformers 5.20."
        for status in (404, 405, 500):
            self.app.add_exception_handler(status, lambda _, cause, status=status: error(status, cause))

    async def complete(self, request: Request) -> Response:
        data, is_chat = b"", "/chat/" in request.url.path
        async for part in request.stream():
            if len(data := data + part) > MAX_BYTES:
                return error(413, f"A request may have {MAX_BYTES} bytes at most.")
        try:
            fields = TypeAdapter(Json).validate_json(data)
            body = Body.model_validate({name: value for name, value in fields.items() if value is not None})
            if (body.messages is not None, body.prompt is None) != (is_chat, is_chat):
                return error(400, "A chat takes `messages`, and a completion takes a `prompt`.")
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

    def start(self, body: Body) -> fd.State:
        chat = [message.model_dump() for message in body.messages or ()]
        ids = self.tokenizer.apply_chat_template(chat, **TEMPLATE) if chat else self.tokenizer.encode(body.prompt)
        if len(ids) + body.max_tokens > MAX_TOKENS:
            raise ValueError(f"The prompt's {len(ids)} tokens and `max_tokens` may come to {MAX_TOKENS} at most.")
        options = {"stop": fd.stop_strings(body.stop, self.tokenizer) if body.stop else None, "seed": body.seed}
        options |= {} if body.logprobs is False else {"record": "logprobs", "track": {"top": fd.top_logprobs(20)}}
        state = fd.init(self.model, ids, [1] * len(ids), max_new_tokens=body.max_tokens, **options)
        return fd.select_rows(fd.with_extras(state, temperature=[body.temperature], top_p=[body.top_p]), [0] * body.n)

    def grammar(self, body: Body) -> fd.Processor | None:
        match body.response_format:
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return fd.json_schema(schema, self.tokenizer)
            case {"type": "text" | "json_object" as kind}:
                return None if kind == "text" else fd.json_schema({"type": "object"}, self.tokenizer)
        raise ValueError("`response_format` must be `text`, `json_object`, or `json_schema` with its `schema`.")

    async def replies(self, body: Body) -> AsyncIterator[Json]:
        """The whole answer, or in a stream a part of it for each step."""
        kind = "chat.completion" + ".chunk" * body.stream if body.messages else "text_completion"
        head = {"id": f"cmpl-{time.time_ns()}", "object": kind, "created": int(time.time()), "model": MODEL}
        step = partial(fd.sample_step, self.model, process=fd.chain(self.grammar(body), SAMPLING))
        sent, texts = self.start(body), [""] * body.n
        async for state, pieces in self.engine.stream(step, sent, self.tokenizer):
            texts = [text + piece for text, piece in zip(texts, pieces, strict=True)]
            if body.stream or state.finished.all():
                count = sum(map(len, fd.completions(state)))  # raises if a row has failed
                used = {"prompt_tokens": int((state.length - state.new_length)[0]), "completion_tokens": count}
                rows = (row for row in range(body.n) if not sent.finished[row])
                choices = [self.choice(body, sent, state, row, texts[row]) for row in rows]
                yield head | {"choices": choices, "usage": used | {"total_tokens": sum(used.values())}}
                sent, texts = state, [""] * body.n

    def choice(self, body: Body, sent: fd.State, state: fd.State, row: int, text: str) -> Json:
        new = slice(int(sent.new_length[row]), int(state.new_length[row]))
        message = {"content": text} if new.start else {"role": "assistant", "content": text}
        said = {"delta" if body.stream else "message": message} if body.messages else {"text": text}
        logprobs = None if body.logprobs is False else self.logprobs(body, state, (row, new))
        return said | {"index": row, "finish_reason": REASONS.get(int(state.finish_reason[row])), "logprobs": logprobs}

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
    with fd.Engine(model, max_waiting=256) as engine:
        uvicorn.run(Server(engine, model, AutoTokenizer.from_pretrained(MODEL)).app, host="127.0.0.1")
