"""Draw a picture as HTML. It has no script and loads nothing, and it takes its colours from the page that it is on."""

from collections.abc import Iterable
from html import escape
from importlib.resources import files

from fdecode.display.layout import BRACKETS, Branch, Piece, Span, Tag, visible
from fdecode.display.picture import TAG_SAMPLE, Picture

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>A tree of tokens</title>
"""


def document(picture: Picture) -> str:
    return f"{_HEAD}{fragment(picture)}\n</html>\n"


def fragment(picture: Picture) -> str:
    """A notebook would typeset the text between two `$`, but for the last two classes."""
    style = files("fdecode.display").joinpath("page.css").read_text(encoding="utf-8")
    inside = _legend(picture) + "".join(map(_branch, picture.trees))
    return f'<style>{style}</style><div class="fdecode tex2jax_ignore mathjax_ignore">{inside}</div>'


def _legend(picture: Picture) -> str:
    parts = [_span(picture.summary, "fd-summary")]
    if scale := picture.scale:
        shades = " ".join(_span(label, f"fd-{shade}") for shade, label in picture.shades.items())
        parts.append(f"<span>{escape(visible(scale.title))}: {shades}</span>")
    parts += [*(_span(sample, f"fd-{kind}") for kind, sample in picture.marks), _span(TAG_SAMPLE, "fd-tag")]
    return f'<div class="fd-legend">{" ".join(parts)}</div>'


def _branch(branch: Branch) -> str:
    """A click on the count of rows hides all that is below it."""
    line, below = "".join(map(_piece, branch.pieces)), "".join(map(_branch, branch.children))
    fork = f'<details open class="fd-fork"><summary>{branch.rows_below:,} rows</summary>{below}</details>'
    return f'<div class="fd-branch"><div class="fd-line">{line}</div>{fork if below else ""}</div>'


def _piece(piece: Piece) -> str:
    if isinstance(piece, Tag):
        return _span(piece.text, "fd-tag", piece.details)
    fold = f'<details class="fd-fold"><summary>{piece.gap}</summary>{_tokens(piece.folded)}</details>'
    inside = _tokens(piece.head) + (fold if piece.folded else "") + _tokens(piece.tail)
    return f'<div class="fd-{piece.kind}">{inside.join(BRACKETS[piece.kind])}</div>'


def _tokens(spans: Iterable[Span]) -> str:
    return "".join(
        _span(each.text, f"fd-{each.shade}" + " fd-special" * each.is_special, each.details) for each in spans
    )


def _span(text: str, classes: str, details: str = "") -> str:
    title = f' title="{escape(details)}"'.replace("\n", "&#10;") if details else ""
    return f'<span class="{classes}"{title}>{escape(text)}</span>'
