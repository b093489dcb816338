"""The lines of a text file, at a bounded cost for each."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fdecode.core.public import DecodeError

MAX_LINE = 1_000_000  # characters
ADVICE = "Save the file as UTF-8, or name its encoding, as in --encoding windows-1252."
_MARKED = {"utf-8-sig": "utf-8", "utf-16": "utf-16", "utf-32": "utf-32"}  # what `json` finds by a byte-order mark


@contextmanager
def opened(path: Path, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """Bytes that are not text are read as half characters, so that they spoil only their own line."""
    try:
        if path.exists() and not path.is_file():
            raise DecodeError(f"{path} must be a regular file of prompts, since it is read more than once.")
        with path.open("rb") as raw:
            found = json.detect_encoding(raw.peek(4)[:4])
            marked = _MARKED.get(found)
            if encoding is not None and marked is not None and not codecs.lookup(encoding).name.startswith(marked):
                raise DecodeError(f"{path} starts with the mark of {marked}. Leave out --encoding.")
            yield io.TextIOWrapper(raw, encoding or found, errors="surrogateescape")
    except OSError as error:
        raise DecodeError(f"Cannot read the prompts in {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise DecodeError(f"{path} is not all in one encoding ({getattr(error, 'reason', error)}). {ADVICE}") from None


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """An over-long line is cut just past the limit, and is never held whole."""
    with opened(path, encoding) as file:
        number = 0
        while line := file.readline(MAX_LINE + 1):
            number, rest = number + 1, line
            while rest and not rest.endswith("\n"):
                rest = file.readline(MAX_LINE)
            if encoding is None and file.encoding.startswith("utf-16") and _was_appended_as_utf8(line):
                raise DecodeError(
                    f"{path} is UTF-16, but line {number} looks like UTF-8 that was added to it. Save it all in one "
                    "encoding, or give --encoding utf-16 if that line is right."
                )
            line = line.removesuffix("\n")
            yield line if len(line) > MAX_LINE else line.lstrip("\ufeff")  # joined files have marks inside


def _was_appended_as_utf8(line: str) -> bool:
    """Any even number of bytes is valid UTF-16. But its text does not read as words, or end in a one-byte newline."""
    signs = r"[A-Za-z]{2} [A-Za-z]{2}|[a-z]{5}|[^\x00-\x7f]{3}" + ("" if line.endswith("\n") else r"|\S\S\s*\n\Z")
    for order in ("utf-16-le", "utf-16-be"):
        raw = line.removesuffix("\n").encode(order, "surrogatepass").partition(b"\0")[0]
        if "\ufffd" not in (text := raw.decode(errors="replace")) and re.search(signs, text):
            return True
    return False
