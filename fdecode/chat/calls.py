"""How a template writes tool calls, and how they are read back.

Every text here is the template's own, with the probes' words in place of a call's name and id. Reading is lenient
about white space between markers, and strict about all else.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from fdecode.chat.literals import JSON, read_literal
from fdecode.chat.messages import Json
from fdecode.chat.probes import NAME
from fdecode.chat.schemas import properties_of, type_of, types_of
from fdecode.text.tokenizer import is_text

ARGUMENTS = "fdArguments"
Path: TypeAlias = tuple[str, ...]

ANY_NAME = r"[\w.-]++"
_KEY = r"""\s*+(?P<key>[^\n<>=:(){}",]++)\s*+"""


def loosely(text: str) -> str:
    """A pattern for the text, with any white space between its words and signs, and with any tool's name."""
    words = re.findall(rf"{NAME}|\w+|\S", text)
    return r"\s*+".join(ANY_NAME if word == NAME else re.escape(word) for word in words)


def _expect(pattern: str, text: str, at: int) -> re.Match[str]:
    if (found := re.compile(rf"\s*+{pattern}").match(text, at)) is None:
        raise ValueError(f"expected {pattern} at {at}")
    return found


@dataclass(frozen=True)
class Pairs:
    """Arguments one by one, as in `f(a='x', b=2)`. The examples are from that."""

    first: str  # from the name to the first key: (
    to_value: str  # from a key to its value: =
    next: str  # from a value to the next key: ,
    last: str  # after the last value: )
    empty: str  # after the name, if there are no arguments: ()
    to_string: str  # from a key to a string: ='
    after_string: str  # '
    is_raw: bool  # whether a string is written as it is, with no escapes
    quote: str | None  # a marker that stands around every string, in lists and objects too
    wrapper: tuple[str, str] | None  # around a raw string that holds markup
    is_sorted: bool
    true: str

    def read(self, text: str, at: int, ahead: str, schema: Json) -> tuple[Json, int]:
        """From the end of the name. The pattern `ahead` is what follows the call."""
        if found := re.compile(rf"\s*+{loosely(self.empty)}(?=\s*+{ahead})").match(text, at):
            return {}, found.end()
        key = rf"{_KEY}(?:(?P<string>{loosely(self.to_string)})|{loosely(self.to_value)})"
        if not self.is_raw:
            key = rf"{_KEY}{loosely(self.to_value)}(?P<string>(?!))?"
        follows = rf"(?:{loosely(self.next)}{key}|{loosely(self.last)}(?=\s*+{ahead}))"
        arguments, found, properties = {}, _expect(loosely(self.first) + key, text, at), properties_of(schema, schema)
        while found["key"] is not None:
            if (name := found["key"].rstrip()) in arguments:
                raise ValueError(f"{name} is given twice")
            if found["string"] is None:
                arguments[name], at = read_literal(text, found.end(), self.quote)
                found = _expect(follows, text, at)
                continue
            at, space = found.end(), r"\s*+" * bool(self.after_string)
            if (found := re.compile(loosely(self.after_string) + space + follows).search(text, at)) is None:
                raise ValueError(f"{name} has no end")
            arguments[name] = self._raw(
                text[at : found.start()], types_of(properties.get(name, schema.get("additionalProperties")), schema)
            )
        return arguments, found.end()

    def _raw(self, text: str, types: set[str] | None) -> object:
        """Where strings look like other values, the schema tells them apart."""
        before, after = self.to_string[len(self.to_string.rstrip()) :], self.after_string or self.next
        text = text.removeprefix(before).removesuffix(after[: len(after) - len(after.lstrip())])
        if self.wrapper and text.startswith(self.wrapper[0]) and text.endswith(self.wrapper[1]):
            return text.removeprefix(self.wrapper[0]).removesuffix(self.wrapper[1])
        if self.to_string != self.to_value or types == {"string"}:
            return text
        try:
            value, end = read_literal(text, 0)
        except ValueError:
            return text
        fits = types is None or "string" not in types or type_of(value) in types
        return value if fits and not isinstance(value, str) and not text[end:].strip() else text


@dataclass(frozen=True)
class Calls:
    """A turn's calls are `open`, then a `body` for each with `between` between them, then `close`."""

    open: str
    body: str  # with `ARGUMENTS` in place of their JSON, unless they are `pairs`
    between: str | None  # None if a turn has at most one call
    close: str
    pairs: Pairs | None = None
    paths: Mapping[str, Path] | None = None  # to the name, the arguments and the id, if the body is one JSON object
    header: str | None = None  # a pattern for all before the arguments, where a model may write that in several ways

    @property
    def closing(self) -> str:
        """All that follows the last call's body, or its last value."""
        return (self.pairs.last if self.pairs else "") + self.close

    def read(self, text: str, tools: Mapping[str, Json]) -> list[Json] | None:
        """The calls that are all of this text, or None."""
        opening, at, calls = self.open, 0, []
        try:
            while True:
                call, at = self._call(text, at, opening, tools)
                calls.append(call)
                if re.compile(rf"\s*+{loosely(self.close)}\s*+\Z").match(text, at):
                    return calls
                if (opening := self.between) is None:
                    return None
        except (ValueError, KeyError, TypeError, RecursionError):
            return None

    def _call(self, text: str, at: int, opening: str, tools: Mapping[str, Json]) -> tuple[Json, int]:
        if self.paths is not None:
            whole, at = JSON.raw_decode(text, _expect(rf"{loosely(opening)}\s*+", text, at).end())
            return _from_object(whole, self.paths), at
        names = "|".join([*(rf"{re.escape(name)}(?![\w.-])" for name in tools), ANY_NAME])
        head = rf"{loosely(opening)}\s*+(?P<name>{names})\s*+{loosely(self.body[len(NAME) :].partition(ARGUMENTS)[0])}"
        found = _expect(self.header or head, text, at)
        if self.pairs is None:
            arguments, at = JSON.raw_decode(text, _expect("", text, found.end()).end())
        else:
            again = "" if self.between is None else rf"|{loosely(self.between)}\s*+{ANY_NAME}"
            ahead = rf"(?:{loosely(self.close)}\s*+\Z{again})"
            arguments, at = self.pairs.read(text, found.end(), ahead, tools.get(found["name"], {}))
        return as_call(found["name"], arguments), at


def _from_object(whole: Any, paths: Mapping[str, Path]) -> Json:
    found = {}
    for part, path in paths.items():
        node = whole
        for name in path[:-1]:
            node = node[name]
        if path[-1] in node:
            found[part] = node.pop(path[-1])
    if "arguments" not in found and any(isinstance(each, dict | list) for each in whole.values()):
        raise ValueError("the arguments have another name")
    return as_call(found["name"], found.get("arguments", {}), found.get("id"))


def as_call(name: object, arguments: object, identifier: object = None) -> Json:
    arguments = JSON.decode(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call has a name, and an object of arguments")
    if not is_text(json.dumps([name, identifier], ensure_ascii=False)):
        raise ValueError("half a character cannot be written into the next turn")
    known = {"id": identifier} if isinstance(identifier, str) else {}
    return {"type": "function", **known, "function": {"name": name, "arguments": arguments}}
