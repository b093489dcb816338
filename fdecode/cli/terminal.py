"""Write a model's text so that it is only ever text."""

import re
import sys

# Control codes but tab and newline, and the marks that override the direction of text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class OutputError(Exception):
    """stdout takes no more. Its cause says why."""


def printable(text: str) -> str:
    """The text with its control codes spelled out, as in `\\x1b`."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def error_line(message: str, kind: str = "error") -> str:
    return f"fdecode: {kind}: {printable(' '.join(message.split()))}\n"


def write(text: str) -> None:
    """Codes are escaped even in a pipe, which may well end at a terminal."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        sys.stdout.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except OSError as error:
        raise OutputError from error
