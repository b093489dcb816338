"""Read a file of prompts, a line at a time: plain text, or JSON Lines."""

import codecs
import hashlib
import io
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from fdecode.core.base.errors import check_names
from fdecode.core.public import DecodeError

Json: TypeAlias = dict[str, Any]

MAX_LINE = 1_000_000  # characters
_UNREADABLE = "\udcff"  # stands for bytes that are not text; no valid file decodes to it
codecs.register_error("fdecode.mark", lambda error: (_UNREADABLE, getattr(error, "end", 0)))

_NUMBER, _INTEGER, _STRING = ((int, float), "a number"), ((int,), "an integer"), ((str,), "a string")
_FIELDS: dict[str, tuple[tuple[type, ...], str]] = {
    "id": ((str, int, float), "a string or a number"),
    "messages": ((list,), "a list"),
    "stop": ((str, list), "a string or a list of strings"),
    "json_schema": ((dict,), "an object"),
    **dict.fromkeys(("prompt", "regex"), _STRING),
    **dict.fromkeys(("seed", "max_new_tokens", "top_k"), _INTEGER),
    **dict.fromkeys(("temperature", "top_p", "min_p"), _NUMBER),
}


@dataclass(frozen=True)
class Line:
    """One line that is not blank. `index` counts those from 0, and `number` counts all lines from 1."""

    index: int
    number: int
    digest: str
    fields: Json
    error: str | None = None


def read_prompts(path: Path) -> Iterator[Line]:
    is_json = path.suffix.lower() in (".jsonl", ".ndjson")
    lines = ((number, text) for number, text in enumerate(_lines(path), 1) if text.strip() or len(text) > MAX_LINE)
    for index, (number, text) in enumerate(lines):
        fields, error = {}, None
        try:
            _check_text(text)
            fields = _parse(text) if is_json else {"prompt": text}
            _check_fields(fields)
        except DecodeError as problem:
            error = str(problem)
        # Of the meaning where there is one, so that saving the file in another way changes nothing.
        content = json.dumps(text if error else fields, sort_keys=True)
        yield Line(index, number, short_hash(content), fields, error)


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _lines(path: Path) -> Iterator[str]:
    """An over-long line is cut just past the limit, and is never held whole."""
    try:
        if path.exists() and not path.is_file():
            raise DecodeError(f"{path} must be a regular file of prompts, since it is read more than once.")
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))  # by a byte-order mark, or by where the zero bytes are
            raw.seek(0)
            file = io.TextIOWrapper(raw, encoding, errors="fdecode.mark")
            while line := file.readline(MAX_LINE + 1):
                rest = line
                while rest and not rest.endswith("\n"):
                    rest = file.readline(MAX_LINE)
                line = line.removesuffix("\n")
                yield line if len(line) > MAX_LINE else line.lstrip("\ufeff")  # joined files have marks inside
    except OSError as error:
        raise DecodeError(f"Cannot read the prompts in {path}: {error.strerror}.") from error


def _check_text(text: str) -> None:
    if len(text) > MAX_LINE:
        raise DecodeError(f"It is longer than the limit of {MAX_LINE:,} characters.")
    if _UNREADABLE in text or "\0" in text:
        raise DecodeError("It is not valid text. Save the file as UTF-8.")


def _parse(text: str) -> Json:
    try:
        fields = json.loads(text, parse_float=_finite, parse_constant=_finite)
        json.dumps(fields, ensure_ascii=False).encode()  # an escape can spell half a character
    except json.JSONDecodeError as error:
        raise DecodeError(f"It is not JSON: {error.msg} at column {error.colno}.") from None
    except (ValueError, RecursionError) as error:
        raise DecodeError(f"It is not usable JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise DecodeError('It must be a JSON object, such as {"prompt": "Hello"}.')
    return {name: value for name, value in fields.items() if value is not None}


def _finite(text: str) -> float | int:
    """Whole numbers become integers: a table with gaps writes its integers as 5.0."""
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text:.20} is not a finite number")
    return int(value) if value.is_integer() and abs(value) <= 2**53 else value


def _check_fields(fields: Json) -> None:
    check_names(fields, _FIELDS, "a field that a prompt can have")
    for name, value in fields.items():
        kinds, description = _FIELDS[name]
        if type(value) not in kinds:
            raise DecodeError(f"`{name}` must be {description}, got {json.dumps(value):.40}.")
    if ("prompt" in fields) == ("messages" in fields):
        raise DecodeError("It must have either `prompt` or `messages`.")
    if "regex" in fields and "json_schema" in fields:
        raise DecodeError("It cannot have both `regex` and `json_schema`.")
    if not 0 < fields.get("max_new_tokens", 1) < 2**62:
        raise DecodeError("`max_new_tokens` must be a positive integer, below 2**62.")
    if "messages" in fields and not (fields["messages"] and all(map(_is_message, fields["messages"]))):
        raise DecodeError("`messages` must be one or more objects, each with a string as its `role` and `content`.")


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(name), str) for name in ("role", "content"))
