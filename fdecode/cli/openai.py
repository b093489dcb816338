"""Read a line of one of OpenAI's batch files as our own fields."""

import json

from fdecode.cli.fields import FIELDS, OPENAI_NAMES, Json
from fdecode.core.base.errors import check_names
from fdecode.core.public import DecodeError

_CHAT, _COMPLETIONS = "/chat/completions", "/completions"
_WITHOUT_EFFECT = ("model", "user", "metadata", "store", "stream", "service_tier", "parallel_tool_calls")
# Each is refused unless it has this value, with which it changes nothing.
_NEUTRAL = {"n": 1, "best_of": 1, "logprobs": False, "top_logprobs": 0, "echo": False, "tool_choice": "auto"}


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
