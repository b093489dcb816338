"""Read a value as templates write them: JSON, Python's literals or a mix, perhaps with a marker for quotes."""

import ast
import functools
import json
import math
import re

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is no number of JSON's")
    return number


JSON = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, strict=False)


def read_literal(text: str, at: int, quote: str | None = None) -> tuple[object, int]:
    """The value that begins at `at`, and where it ends. Raises `ValueError` if there is none.

    Text between two `quote`s has no escapes, and where there is such a marker, keys are bare.
    """
    parts, depth = [], 0
    while token := _token(quote).match(text, at):
        parts.append(_as_json(token.lastgroup or "", token[token.lastgroup or 0]))
        at, depth = token.end(), depth + (parts[-1] in ("[", "{")) - (parts[-1] in ("]", "}"))
        if depth <= 0:
            break
    return JSON.decode(" ".join(parts)), at


@functools.cache
def _token(quote: str | None) -> re.Pattern[str]:
    kinds = [r"""(?P<quoted>"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')""", r"(?P<word>[\w.+-]++|[][{},:])"]
    if quote is not None:
        own = re.escape(quote)
        kinds = [rf"{own}(?P<raw>.*?){own}", r"""(?P<key>[^][{},:"'<]{1,200}+)(?=:)""", *kinds]
    return re.compile(rf"\s*+(?:{'|'.join(kinds)})", re.DOTALL)


def _as_json(kind: str, text: str) -> str:
    if kind != "quoted":
        return _CONSTANTS.get(text, text) if kind == "word" else json.dumps(text)
    try:
        return json.dumps(JSON.decode(text))
    except ValueError:
        pass
    try:
        return json.dumps(ast.literal_eval(re.sub("[\0\n\r]", lambda found: repr(found[0])[1:-1], text)))
    except SyntaxError as error:
        raise ValueError(str(error)) from None
