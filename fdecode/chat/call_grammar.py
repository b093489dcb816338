"""The rules for calls that meet their tools' schemas, in the way that a template writes calls."""

import json
from collections.abc import Callable, Mapping

from fdecode.chat.calls import ARGUMENTS, Calls, Pairs
from fdecode.chat.lark import ANYTHING, Lark, as_regex, one_of, quoted
from fdecode.chat.messages import Json
from fdecode.chat.probes import NAME, Probes
from fdecode.chat.schemas import options_of, properties_of, values_of

_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
_SCALARS = ("integer", "number", "boolean", "null")


def calls_rule(
    lark: Lark, probes: Probes, calls: Calls, tools: Mapping[str, Json], *, written: str, is_parallel: bool
) -> str:
    """One call or more. The start of what opens them is `written` already."""
    bodies = {name: _arguments(lark, probes, calls, schema) for name, schema in tools.items()}

    def call(head: str) -> str:
        def one(name: str) -> str:
            before, _, after = (part.replace(NAME, name) for part in head.partition(ARGUMENTS))
            return f"{lark.text(before)} {bodies[name]} {lark.text(after)}"

        return lark.rule(one_of(map(one, tools)))

    first = call((calls.open.lstrip().removeprefix(written) if written else calls.open) + calls.body)
    if (header := _split_header(probes, calls)) is not None:
        channel, kind, end = header
        rest = f'((" " | " "? {lark.stray()}) {lark.text(kind)})? {lark.text(end)}'
        named = (f"{lark.text(channel + calls.open + name)} {rest} {body}" for name, body in bodies.items())
        first = one_of([first, *named])
    more = f"{call(calls.between + calls.body)}*" if is_parallel and calls.between is not None else ""
    return f"{first} {more} {lark.text(calls.close)}"


def _split_header(probes: Probes, calls: Calls) -> tuple[str, str, str] | None:
    """The channel, the kind of content and the last marker, if those follow the tool's name in a header.

    Models also write the channel first.
    """
    channel, space, rest = calls.body.removeprefix(NAME).removesuffix(ARGUMENTS).partition(" ")
    end = probes.from_last_marker(rest)
    has_channel = calls.header is not None and space and probes.marker.match(channel)
    return (channel, rest.removesuffix(end), end) if has_channel else None


def preambles(probes: Probes, calls: Calls) -> list[str]:
    """Headers of a text that announces a call, in the call's own channel."""
    header = _split_header(probes, calls)
    return [] if header is None else [header[0] + header[2]]


def _arguments(lark: Lark, probes: Probes, calls: Calls, schema: Json) -> str:
    if calls.pairs is None:
        return lark.json(schema, may_be_compact=True)
    return lark.rule(_PairRules(lark, probes, calls.pairs, schema).arguments())


class _PairRules:
    """Keywords that these rules do not follow, such as an array's length, are checked when the turn is whole."""

    def __init__(self, lark: Lark, probes: Probes, pairs: Pairs, root: Json) -> None:
        self.lark, self.pairs, self.root = lark, pairs, root
        self.known: dict[str, str] = {}
        # A raw string ends at its quote, or else at the first marker that follows every value.
        shared = probes.common_start(pairs.next, pairs.last)
        self.closer = (
            "" if pairs.after_string else shared[: found.end()] if (found := probes.marker.search(shared)) else shared
        )

    def arguments(self) -> str:
        pairs, text = self.pairs, self.lark.text
        between, last = (text(each.removeprefix(self.closer)) for each in (pairs.next, pairs.last))
        items, may_be_empty = self._items(self.root, self._argument, between)
        return one_of(
            [*([f"{text(pairs.first)} {items} {last}"] if items else []), *[text(pairs.empty)] * may_be_empty]
        )

    def _items(self, schema: Json, value: Callable[[object], str], between: str) -> tuple[str, bool]:
        """One or more keys with their values, in the template's order, and whether none will do too."""
        properties, required = properties_of(schema, self.root), schema.get("required") or ()
        if not properties and schema.get("additionalProperties", True) is not False:
            item = self.lark.rule(f"{_KEY} {value(schema.get('additionalProperties', True))}")
            return f"{item} ({between} {item})*", True
        first = rest = ""
        for key in reversed(sorted(properties, key=str.lower) if self.pairs.is_sorted else properties):
            item = self.lark.rule(f"{self.lark.text(key)} {value(properties[key])}")
            is_optional = key not in required
            first = self.lark.rule(one_of([f"{item} {rest}", *[first] * bool(first and is_optional)]))
            rest = self.lark.rule(f"({between} {item}){'?' * is_optional} {rest}")
        return first, properties.keys().isdisjoint(required)

    def _argument(self, schema: object) -> str:
        """All from the key to the end of the value."""
        pairs, text, forms = self.pairs, self.lark.text, []
        if pairs.quote is not None:
            return self._nested(schema)
        for option in options_of(schema, self.root):
            if (values := values_of(option)) is not None:
                forms += map(self._listed, values)
                continue
            kind = option.get("type")
            forms += [f"{text(pairs.to_string)} {self._string(option)}"] if kind in (None, "string") else []
            if kind != "string" and (kind is not None or pairs.to_string != pairs.to_value):
                forms.append(f"{text(pairs.to_value)} {self._literal(option)} {text(self.closer)}")
        return one_of(forms)

    def _listed(self, value: object) -> str:
        pairs = self.pairs
        if not isinstance(value, str):
            return self.lark.text(pairs.to_value + json.dumps(value, ensure_ascii=False) + self.closer)
        own = value if pairs.is_raw else quoted(value)[1:-1].replace("'", r"\'" if pairs.after_string == "'" else "'")
        return self.lark.text(pairs.to_string + own + pairs.after_string + self.closer)

    def _string(self, option: Json) -> str:
        end = self.pairs.after_string or self.closer
        if self.pairs.is_raw or self.pairs.quote:
            return self.lark.until(end, _fitting(option))
        if (fitting := _fitting(option)) == ANYTHING:
            return self.lark.free(within=as_regex(rf"([^{end}\\\n]|\\[{end}\\nrt])*{end}"))
        plain = as_regex(rf"[^{end}\\\n]*")
        return self.lark.free(within=f"({plain} & {fitting}) {quoted(end)}")

    def _literal(self, option: Json) -> str:
        if option.get("type") == "boolean" and self.pairs.true == "True":
            return one_of(map(quoted, ("True", "False", "true", "false")))
        if option.get("type") == "null":
            return one_of(map(quoted, ("null", "None")))
        definitions = {name: self.root[name] for name in ("$defs", "definitions") if name in self.root}
        own = {"type": [*_SCALARS, "array", "object"]} | option | definitions
        return self.lark.json(own, may_be_compact=True)

    def _nested(self, schema: object) -> str:
        """All from a key to the end of its value, where a marker stands around strings at every depth."""
        return f"{self.lark.text(self.pairs.to_value)} {self._value(schema)}"

    def _value(self, schema: object) -> str:
        if (key := json.dumps(schema)) not in self.known:  # a schema may refer to itself
            self.known[key] = name = self.lark.rule("")
            self.lark.rule(one_of(map(self._option, options_of(schema, self.root))), name)
        return self.known[key]

    def _option(self, option: Json) -> str:
        text, kind, quote = self.lark.text, option.get("type"), self.pairs.quote or ""
        between = text(self.pairs.next)
        if (values := values_of(option)) is not None:
            return one_of(text(quote + each + quote if isinstance(each, str) else json.dumps(each)) for each in values)
        if kind == "string":
            return f"{text(quote)} {self._string(option)}"
        if kind == "array":
            item = self._value(option.get("items", True))
            return f'"[" ({item} ({between} {item})*){"" if option.get("minItems") else "?"} "]"'
        if kind == "object":
            items, may_be_empty = self._items(option, self._nested, between)
            return f'"{{" {one_of([*[items] * bool(items), *[""] * may_be_empty])} "}}"'
        if kind in _SCALARS:
            return self._literal(option)
        return self._value({"type": ["string", "array", "object", *_SCALARS[1:]]})


def _fitting(option: Json) -> str:
    """The strings that have a schema's length and pattern."""
    parts = []
    if option.keys() & {"minLength", "maxLength"}:
        parts.append(f"/(?s:.{{{option.get('minLength', 0)},{option.get('maxLength', '')}}})/")
    if isinstance(pattern := option.get("pattern"), str):
        before, after = ("" if is_anchored else "(?s:.*)" for is_anchored in (pattern[:1] == "^", pattern[-1:] == "$"))
        parts.append(as_regex(f"{before}({pattern.removeprefix('^').removesuffix('$')}){after}"))
    return " & ".join(parts) or ANYTHING
