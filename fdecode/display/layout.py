"""Lay a trie out as branches of text, which a page and a terminal draw alike."""

import math
import re
import unicodedata
from collections import deque
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, TypeAlias

from fdecode.display.rows import EMBEDDING, LOGPROB, Kind, Row, number
from fdecode.display.scale import SHADES, UNKNOWN, Scale
from fdecode.display.trie import Node
from fdecode.text.decoder import CONTEXT, INVALID, Decoder
from fdecode.text.detokenizer import Detokenizer
from fdecode.text.tokenizer import Tokenizer

MAX_DEPTH = 12  # a deeper branch goes on in a tree of its own, below
BRACKETS = {Kind.PROMPT: ("⟪", "⟫"), Kind.NEW: ("", ""), Kind.INSERTED: ("⟦", "⟧")}
SIGNS = {SHADES - 1: "†", UNKNOWN: "‡"}  # after a token of these shades, where there are no colours
_OURS = re.compile("[⟪⟫⟦⟧⟨⟩↵␣⋯†‡]")  # a model's text must not pass for the marks of the picture
_JOINERS = "\u200c\u200d"  # which shape the letters of Persian, and emoji


class Span(NamedTuple):
    """A token, or the few that make one character."""

    text: str
    shade: int
    is_special: bool
    details: str  # a line for each figure
    tokens: int


class Run(NamedTuple):
    """Spans of one kind. Those of `folded` are hidden at first."""

    kind: Kind
    head: Sequence[Span]
    folded: Sequence[Span] = ()
    tail: Sequence[Span] = ()

    @property
    def gap(self) -> str:
        return f"⋯{sum(span.tokens for span in self.folded):,} tokens⋯"


class Tag(NamedTuple):
    """Where rows end, or where a deep branch leaves off and goes on."""

    text: str
    details: str = ""


Piece: TypeAlias = Run | Tag


@dataclass(frozen=True)
class Branch:
    """The tokens from one fork to the next."""

    pieces: Sequence[Piece]
    children: Sequence["Branch"]
    rows_below: int = 0


def visible(text: str) -> str:
    """The text on one line, with all that would not show as itself spelled out, as in `\\x1b`."""
    if text.isprintable() and not _OURS.search(text):
        return text
    return "".join(each if _shows(each) else "↵" if each == "\n" else ascii(each)[1:-1] for each in text)


def _shows(character: str) -> bool:
    is_text = character.isprintable() or character in _JOINERS or unicodedata.category(character) == "Zs"
    return is_text and not _OURS.match(character)


class Layout:
    def __init__(self, tokenizer: Tokenizer, scale: Scale | None, fold: int | None) -> None:
        self.spelled, self.plain = (Decoder(tokenizer, skip_special_tokens=skip) for skip in (False, True))
        self.known = len(tokenizer) if isinstance(tokenizer, Sized) else math.inf  # a model may have more ids
        self.scale, self.fold = scale, fold
        self.deep: deque[tuple[Tag, list[Node], list[int]]] = deque()
        self.links = 0

    def trees(self, roots: Sequence[Node]) -> Iterator[Branch]:
        for root in roots:
            yield self._branch(root, [], 0)
            while self.deep:
                tag, children, before = self.deep.popleft()
                yield self._fork([tag], children, before, 0)

    def _branch(self, node: Node, before: list[int], depth: int) -> Branch:
        """`before` has the last tokens above it, which bear on its text."""
        nodes = [node]
        while len(nodes[-1].children) == 1:
            nodes += nodes[-1].children.values()
        pieces, children = list(self._pieces(nodes, before)), nodes[-1].in_order()
        before = (before + [each.token for each in nodes if each.token != EMBEDDING])[-4 * CONTEXT :]
        if children and depth == MAX_DEPTH:
            self.links += 1
            self.deep.append((Tag(f"⟨from #{self.links}⟩"), children, before))
            return Branch([*pieces, Tag(f"⟨goes on at #{self.links}⟩")], [])
        return self._fork(pieces, children, before, depth)

    def _fork(self, pieces: Sequence[Piece], children: Sequence[Node], before: list[int], depth: int) -> Branch:
        below = [self._branch(child, before, depth + 1) for child in children]
        return Branch(pieces, below, sum(child.rows for child in children))

    def _pieces(self, nodes: Sequence[Node], before: list[int]) -> Iterator[Piece]:
        text = Detokenizer(self.spelled, before)
        # Each row that ends lowers the count of rows, so it ends a run too.
        for (kind, rows), group in groupby(nodes, lambda node: (node.kind, node.rows)):
            run = list(group)
            spans = list(self._spans(run, text))
            if self.fold is None or len(spans) <= self.fold or (kind is Kind.NEW and rows == 1):
                yield Run(kind, spans)
            else:  # what comes just before a fork matters most
                start, end = self.fold // 4, len(spans) - self.fold // 2
                yield Run(kind, spans[:start], spans[start:end], spans[end:])
            yield from _tags(run[-1].ends)

    def _spans(self, run: Sequence[Node], text: Detokenizer) -> Iterator[Span]:
        """A token that adds no text yet joins the next. At the end of a run, it is shown by its id."""
        waiting: list[Node] = []
        for node in run:
            waiting.append(node)
            if node.token == EMBEDDING:
                yield self._span(waiting, "⟨embedding⟩", is_special=True)
            elif piece := text.feed([node.token]):
                shown = visible(piece)
                if node is run[-1] and self.spelled(text.tokens).endswith(INVALID):  # it ends inside a character
                    shown += _ids([node])
                elif node is run[-1]:  # where a branch may end, and a space would not be seen
                    shown = shown.rstrip(" ").ljust(len(shown), "␣")
                is_special = self.spelled.has_text(node.token) and not self.plain.has_text(node.token)
                yield self._span(waiting, shown, is_special=is_special)
            elif node is run[-1] or len(waiting) == CONTEXT or node.token >= self.known:
                yield self._span(waiting, _ids(waiting), is_special=True)
            else:
                continue
            waiting = []

    def _span(self, nodes: Sequence[Node], text: str, *, is_special: bool) -> Span:
        shade = max(self.scale.shade(node) for node in nodes) if self.scale else 0
        details = "\n".join(line for node in nodes for line in self._details(node))
        return Span(text, shade, is_special, details, len(nodes))

    def _details(self, node: Node) -> Iterator[str]:
        name = "an embedding" if node.token == EMBEDDING else f"id {node.token}"
        yield f"{name}, {node.kind}" + (f", in {node.rows} rows" if node.rows > 1 else "")
        for figure in dict.fromkeys(figure for row, _ in node.choices for figure in row.figures):
            values = node.figures(figure)
            # Rows that share a token differ in its figures if they come from different models or settings.
            found = " to ".join(dict.fromkeys(number(value) for value in (min(values), max(values))))
            yield f"{visible(figure)}: {found}" + (f" ({_percent(max(values))})" if figure == LOGPROB else "")
        if likeliest := next((row.likeliest[index] for row, index in node.choices if row.likeliest), None):
            yield from (f"  {_percent(logprob)}  '{visible(self.spelled([token]))}'" for token, logprob in likeliest)


def _ids(nodes: Sequence[Node]) -> str:
    return "".join(f"⟨id {node.token}⟩" for node in nodes)


def _tags(ends: Sequence[tuple[int, Row]]) -> Iterator[Tag]:
    """One for the rows that have the same notes."""
    alike: dict[str, dict[int, Row]] = {}
    for place, row in sorted(ends, key=lambda end: end[0]):
        alike.setdefault(row.notes, {})[place] = row
    for notes, rows in alike.items():
        names = ", ".join(_names(rows))
        yield Tag(f"⟨{visible(f'{names}: {notes}' if notes else names)}⟩", "\n".join(map(_totals, rows.values())))


def _names(rows: dict[int, Row]) -> Iterator[str]:
    """More than three rows in a row are named by the first and the last."""
    for _, group in groupby(enumerate(rows), lambda pair: pair[1] - pair[0]):
        names = [rows[place].name for _, place in group]
        yield from names if len(names) <= 3 else [f"{names[0]} to {names[-1]}"]


def _totals(row: Row) -> str:
    logprob = f", {LOGPROB} {number(sum(row.figures[LOGPROB]))}" if LOGPROB in row.figures else ""
    return f"{visible(row.name)}: {len(row.new):,} new tokens{logprob}"


def _percent(logprob: float) -> str:
    return f"{number(100 * math.exp(logprob))}%"
