"""Read a line of one of OpenAI's batch files as our own fields, and write a result as a line of their output."""

import json
import time

from fdecode.cli.fields import FIELDS, OPENAI_NAMES, Json
from fdecode.core.base.errors import check_names
from fdecode.core.public import DecodeError

_CHAT, _COMPLETIONS = "/chat/completions", "/completions"
# These change no token.
_WITHOUT_EFFECT = (
    *("model", "user", "metadata", "store", "stream", "stream_options", "service_tier", "parallel_tool_calls"),
    *("safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
)
# Each is refused unless it has this value, with which it changes nothing.
_NEUTRAL = {"n": 1, "best_of": 1, "logprobs": False, "top_logprobs": 0, "echo": False}
_NEUTRAL |= {"suffix": "", "modalities": ["text"], "verbosity": "medium"}


def is_batch_line(record: Json) -> bool:
    return "custom_id" in record and "body" in record


def from_batch_line(record: Json) -> tuple[Json, bool]:
    """The line with its `body` as our fields, and whether its prompt is to skip the chat template."""
    body, url = record["body"], record.get("url") or _CHAT
    if not isinstance(url, str) or not url.endswith(_COMPLETIONS):
        raise DecodeError(f"`url` must be /v1{_CHAT} or /v1{_COMPLETIONS}, got {json.dumps(url):.40}.")
    if not isinstance(body, dict):
        raise DecodeError(f"`body` must be an object, got {json.dumps(body):.40}.")
    body = {name: value for name, value in body.items() if value is not None and name not in _WITHOUT_EFFECT}
    for name, neutral in _NEUTRAL.items():
        if (value := body.pop(name, neutral)) != neutral:
            raise DecodeError(f"`{name}` can only be {json.dumps(neutral)} here, got {json.dumps(value):.40}.")
    schema = _schema(body.pop("response_format", {"type": "text"}))
    if body.get("tool_choice") == "auto":
        del body["tool_choice"]
    if "reasoning_effort" in body and isinstance(options := body.get("chat_template_kwargs", {}), dict):
        body["chat_template_kwargs"] = {"reasoning_effort": body.pop("reasoning_effort")} | options
    check_names(body, [*FIELDS, *OPENAI_NAMES], "a field of `body` that is supported")
    others = {name: value for name, value in record.items() if name not in ("body", "url", "method")}
    fields = {OPENAI_NAMES.get(name) or name: value for name, value in body.items()}
    return {"id": record["custom_id"]} | others | fields | schema, not url.endswith(_CHAT)


def _schema(response_format: object) -> Json:
    match response_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json_schema": schema}
    raise DecodeError("`response_format` must be of type `text`, `json_object`, or `json_schema` with its `schema`.")


def to_batch_output(line: Json, digest: str, result: Json, prompt_tokens: int, completion_tokens: int) -> Json:
    """The `response` and `error` for a `line` of input. `result` has our own fields."""
    if "error" in result:
        return {"response": None, "error": {"code": "invalid_request", "message": result["error"]}}
    is_chat = (line.get("url") or _CHAT).endswith(_CHAT)
    reason = "length" if result["finish_reason"] == "length" else "tool_calls" if "tool_calls" in result else "stop"
    if line["body"].get("parallel_tool_calls") is False and "tool_calls" in result:
        result = result | {"tool_calls": result["tool_calls"][:1]}
    said = {"message": _message(result, digest)} if is_chat else {"text": result["text"]}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    body = {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{digest}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "model": line["body"].get("model") or "",
        "choices": [{"index": 0, **said, "logprobs": None, "finish_reason": reason}],
        "usage": usage | {"total_tokens": prompt_tokens + completion_tokens},
    }
    return {"response": {"status_code": 200, "request_id": digest, "body": body}, "error": None}


def _message(result: Json, digest: str) -> Json:
    calls = [
        {"id": f"{digest[:6]}{number:03}"}  # some templates want nine letters and digits
        | call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}}
        for number, call in enumerate(result.get("tool_calls", ()))
    ]
    content = result.get("content", result["text"])
    message = {"role": "assistant", "content": (content or None) if calls else content}
    message |= {"reasoning_content": result["reasoning_content"]} if "reasoning_content" in result else {}
    return message | {"tool_calls": calls} if calls else message
