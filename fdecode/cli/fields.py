"""The fields of one request in a prompts file: which are ours, what they may hold, and which are only carried along."""

import difflib
import functools
import json
import re
from typing import Any, TypeAlias

from fdecode.api.generate.options import HONOURED
from fdecode.core.public import DecodeError

Json: TypeAlias = dict[str, Any]

NUMBER, INTEGER, STRING = ((int, float), "a number"), ((int,), "an integer"), ((str,), "a string")
LIST, OBJECT = ((list,), "a list"), ((dict,), "an object")
# Those from which a request's processors and stop are built.
SETTINGS: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(("temperature", "top_p", "min_p"), NUMBER),
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), NUMBER),
    **dict.fromkeys(("json_schema", "logit_bias"), OBJECT),
    "top_k": INTEGER,
    "regex": STRING,
    "tool_choice": ((str, dict), "a string or an object"),
    "stop": ((str, list), "a string or a list of strings"),
}
FIELDS = SETTINGS | {
    "id": ((str, int, float), "a string or a number"),
    **dict.fromkeys(("prompt", "system"), STRING),
    **dict.fromkeys(("messages", "turns", "tools"), LIST),
    **dict.fromkeys(("seed", "max_new_tokens"), INTEGER),
    "chat_template_kwargs": OBJECT,
}
PROMPTS = ("prompt", "messages", "turns")
OPENAI_NAMES = dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_new_tokens")
# Each of our fields, under its own name and under those that other programs give it.
_SPELLINGS = {
    **{name: name for name in FIELDS},
    **OPENAI_NAMES,
    **dict.fromkeys(("stop_sequences", "stop_strings"), "stop"),
    **{"temp": "temperature", "repeat_penalty": "repetition_penalty", "system_prompt": "system"},
}


def split_fields(record: Json) -> tuple[Json, Json]:
    """Our fields, less the null ones, and the others."""
    ours = {name: value for name, value in record.items() if name in FIELDS and value is not None}
    return ours, {name: value for name, value in record.items() if name not in FIELDS}


def check_carried(carried: Json) -> None:
    """Refuse a field that was meant to have an effect, since carrying it would ignore it."""
    for name in (name for name, value in carried.items() if value is not None):
        if (meant := _near_miss(name)) is not None:
            raise DecodeError(f"`{name:.60}` is not a field that a prompt can have. Did you mean `{meant}`?")
        if (name in HONOURED and "_" in name) or name == "response_format":
            raise DecodeError(f"`{name}` cannot be set for one prompt. Rename it, if it is only to be carried along.")


@functools.lru_cache(1024)  # every row of a table has the same names
def _near_miss(name: str) -> str | None:
    """The field that this name misspells. A name that adds a word to one of ours, as `prompt_id` does, is another."""
    words = re.findall("[a-z0-9]+", name[:60].lower())
    letters = "".join(words)
    for ours, meant in _SPELLINGS.items():
        own = ours.replace("_", "")
        if letters == own:
            return meant
        if len(own) > 2 and len(words) <= ours.count("_") + 1 and _is_slip(letters, own):
            return meant
    return None


def _is_slip(typed: str, meant: str) -> bool:
    """Among short names, one letter more or another letter makes a real word: `speed`, `step`."""
    if len(meant) < 6:
        swapped = {meant[:at] + meant[at + 1] + meant[at] + meant[at + 2 :] for at in range(len(meant) - 1)}
        return typed in (meant + "s", meant + "p", *swapped)
    return abs(len(typed) - len(meant)) < 3 and difflib.SequenceMatcher(None, typed, meant).ratio() > 0.82


def check_fields(fields: Json) -> None:
    for name, value in fields.items():
        kinds, description = FIELDS[name]
        if kinds == (int,) and type(value) is float and value.is_integer():
            raise DecodeError(f"`{name}` is too large to be exact as {value}. Write it in digits.")
        if type(value) not in kinds:
            raise DecodeError(f"`{name}` must be {description}, got {json.dumps(value):.40}.")
    if sum(name in fields for name in PROMPTS) != 1:
        raise DecodeError("It must have one of `prompt`, `messages` and `turns`.")
    if "regex" in fields and "json_schema" in fields:
        raise DecodeError("It cannot have both `regex` and `json_schema`.")
    if not 0 < fields.get("max_new_tokens", 1) < 2**62:
        raise DecodeError("`max_new_tokens` must be a positive integer, below 2**62.")
    if "turns" in fields and not (fields["turns"] and all(isinstance(turn, str) for turn in fields["turns"])):
        raise DecodeError("`turns` must be one or more strings.")
    if "messages" in fields:
        check_messages(fields["messages"])


def check_messages(messages: object) -> None:
    if not isinstance(messages, list) or not messages:
        raise DecodeError("`messages` must be a list of one or more objects.")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise DecodeError(f"Entry {number} of `messages` must be an object with a string as its `role`.")
        if "content" not in message and not message.get("tool_calls"):
            raise DecodeError(f"Entry {number} of `messages` has no `content`.")
        content = message.get("content")
        if not isinstance(content, str | None) and not (isinstance(content, list) and all(map(_is_text_part, content))):
            raise DecodeError(f"The `content` of entry {number} of `messages` must be a string, text parts or null.")
        if not isinstance(message.get("tool_calls"), list | None):
            raise DecodeError(f"The `tool_calls` of entry {number} of `messages` must be a list.")


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
