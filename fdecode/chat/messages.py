"""Check messages and tools, as OpenAI's clients and transformers' users write them, and give each one form."""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import count, groupby, product
from typing import Any, TypeAlias

from fdecode.core.base.errors import describe
from fdecode.core.public import DecodeError

Json: TypeAlias = dict[str, Any]
Message: TypeAlias = Json
"""`role` and `content`, and perhaps `reasoning_content`, `tool_calls`, `tool_call_id` and `name`."""

Tool: TypeAlias = Mapping[str, object] | Callable[..., object]
"""A schema, or a function with type hints and a docstring."""

REASONING = ("reasoning_content", "reasoning", "thinking")  # templates and servers use all three names
RESULT = "fdecode_result"  # beside its JSON text, what a tool returned if that is no text
_SOURCES = {"image", "image_url", "video", "audio", "url", "path", "base64"}
_ROLES = ("system", "developer", "user", "assistant", "tool")


def as_schemas(tools: Sequence[Tool] | None) -> list[Json]:
    from fdecode.hf.chat import schema_of

    if not isinstance(tools, list | tuple | None):
        raise DecodeError(f"`tools` must be a list of schemas or functions, got {describe(tools)}.")
    schemas = [schema_of(tool) if callable(tool) else _copied(tool, "`tools`") for tool in tools or ()]
    for number, schema in enumerate(schemas, 1):
        own = function_of(schema) if isinstance(schema, dict) else None
        if not isinstance(own, dict) or not isinstance(own.get("name"), str) or not own["name"]:
            raise DecodeError(f"Tool {number} must be a function, or a schema with its `name`; got {schema!r:.80}.")
        if not isinstance(own.get("parameters"), dict | None):
            raise DecodeError(f"The `parameters` of the tool {own['name']!r:.60} must be a JSON schema of an object.")
    if len(parameters_of(schemas)) < len(schemas):
        raise DecodeError("Two of the `tools` have the same name.")
    return schemas


def function_of(entry: Json) -> Json:
    """Of a tool or a call, which may or may not have OpenAI's wrapper."""
    return entry.get("function", entry)


def renamed(entry: Json, name: str, **changes: object) -> Json:
    """A tool or a call with another name, and perhaps other arguments."""
    function = function_of(entry) | {"name": name, **changes}
    return entry | {"function": function} if "function" in entry else function


def parameters_of(tools: Sequence[Json]) -> dict[str, Json]:
    """The schema of each tool's arguments, by its name."""
    return {
        own["name"]: own.get("parameters") or own.get("input_schema") or {"properties": {}}
        for own in map(function_of, tools)
    }


def as_conversations(conversations: object) -> list[list[Message]]:
    """From one conversation, or a list of them."""
    if not isinstance(conversations, list | tuple) or not conversations:
        raise DecodeError(f"`conversations` must be a list of messages, or of such lists; got {conversations!r:.60}.")
    rows = conversations if isinstance(conversations[0], list | tuple) else [conversations]
    if not all(messages := [as_messages(row) for row in rows]):
        raise DecodeError("A conversation must have one or more messages.")
    return messages


def as_messages(messages: object) -> list[Message]:
    if not isinstance(messages, list | tuple):
        raise DecodeError(f"Each row must have a list of messages, got {describe(messages)}.")
    return [_message(each, f"message {number}") for number, each in enumerate(messages, 1)]


def _message(given: Any, place: str) -> Message:
    """Its `content` is a text, or if it has media, a list of parts."""
    given = given.model_dump() if hasattr(given, "model_dump") else given  # as OpenAI's client returns it
    if not isinstance(given, Mapping) or not isinstance(role := given.get("role"), str):
        raise DecodeError(f"Each message must be a dict with a `role` and a `content`, but {place} is {given!r:.60}.")
    message = {name: value for name, value in given.items() if value is not None}
    role = plain if (plain := role.strip().lower()) in _ROLES else role
    if not isinstance(calls := message.pop("tool_calls", []), list | tuple):
        raise DecodeError(f"The `tool_calls` of {place} must be a list.")
    if "content" not in given and not calls and given.keys().isdisjoint(REASONING):
        raise DecodeError(f"There is no `content` in {place}.")
    if role == "tool" and not _is_content(content := message.get("content", "")):
        message[RESULT] = result = _copied(content, f"The `content` of {place}")
        message["content"] = json.dumps(result, ensure_ascii=False)
    message |= {"role": role, "content": _content(message.get("content", ""), place)}
    if (reasoning := next((message[name] for name in REASONING if name in message), None)) is not None:
        message |= dict.fromkeys(REASONING, reasoning)
    return message | {"tool_calls": [_call(each, place) for each in calls]} if calls else message


def _is_content(content: object) -> bool:
    """Whether it is surely a text or a list of parts, and not a function's own data."""
    if not isinstance(content, list | tuple) or not content:
        return isinstance(content, str)
    is_whole = (each.keys() == {"type", "text"} if _is_text(each) else each.keys() & _SOURCES for each in content)
    return all(map(_is_part, content)) and all(is_whole)


def _content(content: object, place: str) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple) or not all(map(_is_part, content)):
        raise DecodeError(f"The `content` of {place} must be a text or a list of parts, got {content!r:.60}.")
    parts: list[Json] = []
    for is_text, run in groupby(content, _is_text):  # two texts could spell a control token between them
        own = list(run)
        parts += [{"type": "text", "text": "".join(part["text"] for part in own)}] if is_text else map(dict, own)
    return "".join(part["text"] for part in parts) if all(map(_is_text, parts)) else parts


def _is_text(part: Mapping[str, object]) -> bool:
    return isinstance(part.get("text"), str) and part.get("type", "text") in ("text", "input_text", "output_text")


def _is_part(part: object) -> bool:
    return isinstance(part, Mapping) and (
        _is_text(part) or part.get("type") in ("image", "image_url", "video", "audio")
    )


def _call(call: object, place: str) -> Json:
    function = function_of(call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DecodeError(f"Each of the `tool_calls` of {place} must have a `function` with its `name`.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            return call  # a model's mistake, which the template may be able to show
    function = function | {"arguments": arguments}
    return call | {"function": function} if "function" in call else function


def _copied(value: object, name: str) -> Any:
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise DecodeError(f"{name} cannot be written as JSON: {error}.") from None


def has_media(message: Message) -> bool:
    return not isinstance(message["content"], str)


def with_results_matched(messages: Sequence[Message], *, needs_ids: bool) -> list[Message]:
    """Tools' results get their calls' names and ids, and their order, which is all that most templates show."""
    matched, ids = [], (f"call{number:05}" for number in count(1))
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        own = list(run)
        if is_result and matched and (calls := matched[-1].get("tool_calls")):
            pairs = sorted(zip(_places(calls, own), own, strict=True), key=lambda pair: pair[0])
            given = {at: each["tool_call_id"] for at, each in pairs if "tool_call_id" in each}
            calls = [{"id": given.get(at) or next(ids)} | call if needs_ids else call for at, call in enumerate(calls)]
            matched[-1] = matched[-1] | {"tool_calls": calls}
            own = [_answering(calls[at], each) if at < len(calls) else each for at, each in pairs]
        matched += own
    return matched


def _places(calls: Sequence[Json], results: Sequence[Message]) -> list[int]:
    """The call that each result answers: by its id, else by its name, else the first that is left."""
    free, places = dict(enumerate(calls)), [len(calls)] * len(results)
    rules = (
        lambda call, result: "id" in call and call["id"] == result.get("tool_call_id"),
        lambda call, result: function_of(call)["name"] == result.get("name"),
        lambda call, result: True,
    )
    for fits, (number, result) in product(rules, list(enumerate(results))):
        own = (at for at, call in free.items() if fits(call, result))
        if places[number] == len(calls) and (at := next(own, None)) is not None:
            places[number] = at
            del free[at]
    return places


def _answering(call: Json, result: Message) -> Message:
    return {"name": function_of(call)["name"]} | result | ({"tool_call_id": call["id"]} if "id" in call else {})
