"""A part of a model's turn, as a response template cuts it."""

from typing import NamedTuple


class Region(NamedTuple):
    field: str
    text: str  # between its delimiters
    whole: str  # with them
    value: object  # None if it is still open, or does not parse
    is_closed: bool
