"""What chats need of transformers beyond a tokenizer's own methods."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transformers.utils import chat_template_utils
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

from fdecode.core.base.errors import DecodeError, summary
from fdecode.text.regions import Region

_PIECE = 256  # characters. After each region, the parser searches all that it has been fed


def schema_of(function: Callable[..., object]) -> dict[str, Any]:
    try:
        return chat_template_utils.get_json_schema(function)
    except Exception as error:  # transformers has classes of its own for hints and docstrings
        raise DecodeError(f"The tool {function!r:.60} needs type hints and a docstring with `Args:`. {error}") from None


def text_marks() -> tuple[str, str] | None:
    """A control token between these two is encoded as text. Versions before 5.20 cannot do that."""
    mark = getattr(chat_template_utils, "mark_control_tokens", None)
    return None if mark is None else tuple(mark("x", re.compile("x")).split("x"))


def loaded_template(template: Mapping[str, object]) -> ResponseTemplate:
    try:
        return load_response_template(dict(template))
    except (ValueError, TypeError) as error:
        raise DecodeError(f"`response_template` cannot be used: {summary(error)}") from None


def regions_of(text: str, template: ResponseTemplate, tools: Sequence[object], *, is_whole: bool) -> list[Region]:
    """Unless the text `is_whole`, what may be the start of a delimiter is left out."""
    parser = _Parser(template, prefix="", tools=list(tools))  # pyright: ignore[reportArgumentType]
    parser.regions, parser.opened_at = [], None
    for start in range(0, len(text), _PIECE):
        parser.feed(text[start : start + _PIECE])
    return parser.finished() if is_whole else parser.so_far()


class _Parser(ResponseParser):
    """It keeps each region's text. transformers' own raises at a region that does not parse, and loses the rest."""

    regions: list[Region]
    opened_at: int | None

    def finished(self) -> list[Region]:
        self._process([], eos=True)
        return self.regions

    def so_far(self) -> list[Region]:
        return [*self.regions, self._region(is_closed=False)] if self._opened else self.regions

    def _region(self, *, is_closed: bool) -> Region:
        whole = self._body if self.opened_at is None else self._buffer[self.opened_at : self._pos]
        return Region(self._current or "", self._body, whole, None, is_closed)

    def _open_explicit(self, events: list[dict], field: Any, m: Any) -> None:
        super()._open_explicit(events, field, m)
        self.opened_at = m.start()

    def _close_current(self, events: list[dict]) -> None:
        region = self._region(is_closed=True) if self._opened else None
        try:
            super()._close_current(events)
            region = region and region._replace(value=events[-1]["value"])
        except (ValueError, KeyError, RecursionError):
            self._reset_to_implicit()
        self.regions += [region] if region else []
        self.opened_at = None
