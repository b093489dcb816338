"""Read a table of prompts, as a spreadsheet saves it."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fdecode.cli.fields import FIELDS, INTEGER, LIST, NUMBER, OBJECT, PROMPTS, Json
from fdecode.cli.lines import MAX_LINE
from fdecode.core.public import DecodeError

_TITLE_LINES = 20  # how far down the header is looked for
_NO_DELIMITER = "\x1f"


class Header(NamedTuple):
    names: list[str]  # empty for a column without one
    delimiter: str
    is_spaced: bool  # typed with a space after each delimiter

    def record(self, cells: list[str] | csv.Error) -> Json:
        if isinstance(cells, csv.Error):
            raise DecodeError(f"Its quotes are not valid: {cells}. Quote the whole cell, and double the quotes in it.")
        if any(cell.strip() for cell in cells[len(self.names) :]):
            raise DecodeError(f"It has more cells than the header. Put a cell that holds {self.delimiter!r} in quotes.")
        columns = enumerate(itertools.zip_longest(self.names, cells[: len(self.names)], fillvalue=""), 1)
        named = {name or f"column {number}": cell for number, (name, cell) in columns if name or cell.strip()}
        return {
            name: _value(name, cell) if cell.strip(" " if name == "stop" else None) else None
            for name, cell in named.items()
        }

    def may_swallow_rows(self, cells: list[str]) -> bool:
        """Whether a cell of several lines could as well be rows, in a format that many programs write without quotes.

        A quote beside a word was doubled in the file, which only a program that quotes would do. A lone one may have
        been an empty string.
        """
        is_full_row = len(cells) == len(self.names) > 1
        doubtful = [cell for cell in cells if "\n" in cell and not re.search(r'\w"|"\w', cell)]
        return any(self.delimiter in cell or not is_full_row for cell in doubtful)


def read_table(path: Path, lines: Iterator[str]) -> Iterator[tuple[int, Header, list[str] | csv.Error]]:
    """Each row that is not empty, with the number of its first line. A row of one line may be an error instead."""
    for skipped, line in enumerate(itertools.islice(lines, _TITLE_LINES), 1):  # noqa: B007
        if (header := _header(line)) is not None:
            break
    else:
        raise DecodeError(f"{path} needs a header with a `prompt` column. Name it .txt if each line is a prompt.")
    if twice := [name for name in header.names if name and header.names.count(name) > 1]:
        raise DecodeError(f"{path} has two columns named `{twice[0]:.60}`.")
    is_one_column_tsv = header.delimiter == _NO_DELIMITER and path.suffix.lower() == ".tsv"
    csv.field_size_limit(MAX_LINE)
    layout = {"delimiter": header.delimiter, "skipinitialspace": header.is_spaced}
    rows, number = csv.reader((line + "\n" for line in lines), strict=True, **layout), skipped + 1
    while True:
        try:
            cells = next(rows, None)
        except csv.Error as error:
            if skipped + rows.line_num > number or "expected after" not in str(error):
                raise DecodeError(f"Line {number} of {path} starts a row that is not valid: {error}.") from None
            yield number, header, error
        else:
            if cells is None:
                return
            if (header.delimiter in "\t|" or is_one_column_tsv) and header.may_swallow_rows(cells):
                raise DecodeError(
                    f"Lines {number} to {skipped + rows.line_num} of {path} may be one row with a quoted cell, or rows "
                    "whose quotes are part of the text. If they are one row, save the table as CSV. If not, put each "
                    "cell that begins with a quote in quotes, and double the quotes in it."
                )
            is_header = len(cells) > 1 and list(map(_name, cells)) == header.names  # joined files have several
            if any(cell.strip() for cell in cells) and not is_header:
                yield number, header, cells
        number = skipped + rows.line_num + 1


def _header(line: str) -> Header | None:
    """With one column there is no telling which delimiter the spreadsheet would have quoted, so none counts."""
    found = []
    for delimiter in (_NO_DELIMITER, ",", ";", "\t", "|"):
        with contextlib.suppress(csv.Error):
            names = list(map(_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
            if set(names) & set(PROMPTS):
                found.append(Header(names, delimiter, delimiter + " " in line))
    return max(found, key=lambda header: len(header.names), default=None)


def _name(cell: str) -> str:
    """Our names may be written as headings are: `Max new tokens`."""
    ours = re.sub(r"[\s-]+", "_", cell.strip().lower())
    return ours if ours in FIELDS else cell.strip()


_TEXT_OR_JSON = {"stop": r'\[".*"\]', "tool_choice": r"\{.*\}"}


def _value(name: str, cell: str) -> object:
    """A cell that is not of its column's type stays text, and is refused as that. So does 1.000, which is ambiguous."""
    kind, text = FIELDS.get(name), cell.strip()
    if kind == INTEGER and (whole := re.fullmatch(r"([+-]?[0-9]{1,30})([.,]00?)?", text)):
        return int(whole[1])
    if kind == NUMBER and re.fullmatch(r"[+-]?([0-9]{1,9}[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]{1,2})?", text):
        return int(number) if (number := float(text.replace(",", "."))).is_integer() else number
    if kind in (LIST, OBJECT) or (name in _TEXT_OR_JSON and re.fullmatch(_TEXT_OR_JSON[name], text, re.S)):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
    return cell
