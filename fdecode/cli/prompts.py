"""Read a file of prompts, one request at a time. Its name says which kind of file it is."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fdecode.cli.fields import Json, check_carried, check_fields, split_fields
from fdecode.cli.lines import ADVICE, MAX_LINE, opened, read_lines
from fdecode.cli.openai import from_batch_line, is_batch_line
from fdecode.cli.tables import read_table
from fdecode.core.public import DecodeError
from fdecode.text.tokenizer import is_text

_IDS = ("custom_id", "question_id")  # OpenAI's and MT-Bench's


@dataclass(frozen=True)
class Request:
    """One line, row or item that is not blank. `index` counts those from 0, and `place` is where a user finds it."""

    index: int
    place: str
    digest: str
    fields: Json
    carried: Json
    error: str | None
    openai: Json | None  # the line as it is, if it is one of OpenAI's

    @property
    def id(self) -> object:
        return next((each for each in (self.fields.get("id"), *map(self.carried.get, _IDS)) if each is not None), None)


class _Entry(NamedTuple):
    place: str
    text: str
    parse: Callable[[], object]


def read_prompts(path: Path, encoding: str | None = None) -> Iterator[Request]:
    read = _READERS.get(path.suffix.lower(), _text)
    return (_request(index, entry) for index, entry in enumerate(read(path, encoding)))


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _request(index: int, entry: _Entry) -> Request:
    fields, carried, error, openai = {}, {}, None, None
    try:
        record, is_raw = _record(entry), False
        fields, carried = split_fields(record)  # an error has the id, too
        if is_batch_line(record):
            carried, openai = {"custom_id": record["custom_id"]}, record
            record, is_raw = from_batch_line(record)
            fields, carried = split_fields(record)
        check_carried(carried)
        check_fields(fields)
        fields |= {"raw": True} if is_raw else {}
    except DecodeError as problem:
        error = str(problem)
    # Of the meaning where there is one, so that saving the file in another way changes nothing.
    meaning = {name: value for name, value in carried.items() if value is not None} | fields
    digest = short_hash(json.dumps(entry.text if error else meaning, sort_keys=True))
    return Request(index, entry.place, digest, fields, carried, error, openai)


def _record(entry: _Entry) -> Json:
    if len(entry.text) > MAX_LINE:
        raise DecodeError(f"It is longer than the limit of {MAX_LINE:,} characters.")
    if not is_text(entry.text) or "\0" in entry.text:
        raise DecodeError(f"It is not valid text. {ADVICE}")
    record = entry.parse()
    try:
        json.dumps(record, ensure_ascii=False, allow_nan=False).encode()  # an escape can spell half a character
    except (ValueError, RecursionError) as error:
        cause = {UnicodeEncodeError: "half a character", ValueError: "a number that is not finite"}.get(type(error))
        raise DecodeError(f"It is not usable JSON: it holds {cause or 'too many levels'}.") from None
    if not isinstance(record, dict | str):
        raise DecodeError('It must be a JSON object, such as {"prompt": "Hello"}.')
    return {"prompt": record} if isinstance(record, str) else record


def _number(text: str) -> float | int:
    """Whole numbers become integers: a table with gaps writes its integers as 5.0."""
    return int(value) if (value := float(text)).is_integer() and abs(value) <= 2**53 else value


_JSON = json.JSONDecoder(parse_float=_number)


def _parse_line(text: str) -> object:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        raise DecodeError(f"It is not JSON: {error.msg} at column {error.colno}.") from None
    except (ValueError, RecursionError) as error:
        raise DecodeError(f"It is not usable JSON: {error}.") from None


def _text(path: Path, encoding: str | None, parse: Callable[[str], object] = str) -> Iterator[_Entry]:
    for number, text in enumerate(read_lines(path, encoding), 1):
        if text.strip() or len(text) > MAX_LINE:
            yield _Entry(f"line {number}", text, partial(parse, text))


def _json_lines(path: Path, encoding: str | None) -> Iterator[_Entry]:
    return _json(path, encoding) if _is_one_array(path, encoding) else _text(path, encoding, _parse_line)


def _is_one_array(path: Path, encoding: str | None) -> bool:
    if not next(filter(None, map(str.strip, read_lines(path, encoding))), "").startswith("["):
        return False
    with opened(path, encoding) as file:
        try:
            return bool(_JSON.decode(file.read().lstrip("\ufeff")))
        except (ValueError, RecursionError):
            return False


def _table(path: Path, encoding: str | None) -> Iterator[_Entry]:
    for number, header, cells in read_table(path, read_lines(path, encoding)):
        text = " ".join([*header.names, *cells]) if isinstance(cells, list) else str(cells)
        yield _Entry(f"line {number}", text, partial(header.record, cells))


def _json(path: Path, encoding: str | None) -> Iterator[_Entry]:
    """An array. Many a file that is named so holds objects one after another instead, and that is read too."""
    with opened(path, encoding) as file:
        text = file.read()
    items, at, content = [], 0, re.compile("[^\\s\ufeff]")
    try:
        while start := content.search(text, at):
            value, at = _JSON.raw_decode(text, start.start())
            items += value if isinstance(value, list) else [value]
        texts = [json.dumps(item, ensure_ascii=False) for item in items]
    except (ValueError, RecursionError) as error:
        raise DecodeError(f"{path} is not valid JSON: {error}.") from None
    for number, (item, text) in enumerate(zip(items, texts, strict=True), 1):
        yield _Entry(f"item {number}", text, lambda item=item: item)


_READERS = {
    **dict.fromkeys((".jsonl", ".ndjson"), _json_lines),
    **dict.fromkeys((".csv", ".tsv"), _table),
    ".json": _json,
}
