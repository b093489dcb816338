"""`show`, and the `Tree` that it returns."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol, runtime_checkable

from torch import Tensor

from fdecode.api.saving.files import write_atomically
from fdecode.core.base.errors import describe
from fdecode.core.public import DecodeError, State
from fdecode.display import page
from fdecode.display.layout import Layout
from fdecode.display.picture import Picture
from fdecode.display.rows import LOGPROB, SAMPLED, Row, rows_of
from fdecode.display.scale import UNKNOWN, scale_of
from fdecode.display.trie import trie_of
from fdecode.extend import check_count, require_values
from fdecode.steps.beams.state import BeamState
from fdecode.text.tokenizer import Tokenizer


@runtime_checkable
class HasState(Protocol):
    """A `State` itself, a search's state, or the output of `generate`."""

    @property
    def state(self) -> State: ...


class Tree:
    """What `show` returns. A notebook draws it, and `print` writes it for a terminal. It holds no state."""

    def __init__(self, picture: Picture) -> None:
        self._picture = picture

    def __repr__(self) -> str:
        from fdecode.display import terminal  # so that decoding alone does not import rich

        return terminal.text(self._picture)

    def _repr_html_(self) -> str:
        return page.fragment(self._picture)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as one HTML file, which has no script and loads nothing."""
        if Path(path).suffix.lower() not in (".html", ".htm"):
            raise DecodeError(
                f"`save` writes a web page, so `path` must end in .html; got {path}. For text, use `str`."
            )
        try:
            write_atomically(Path(path), [page.document(self._picture).encode()])
        except OSError as error:
            raise DecodeError(f"Cannot write the tree to {path}: {error.strerror}.") from error


def show(
    states: HasState | Iterable[HasState] | Mapping[object, HasState],
    tokenizer: Tokenizer,
    *,
    color: str | None = "logprobs",
    fold: int | None = 32,
) -> Tree:
    """Draw the rows of one state or several as [a tree](show.md) of their common prefixes.

    >>> from transformers import ByT5Tokenizer
    >>> tokenizer, model = ByT5Tokenizer(), fd.wrap(torch.nn.Embedding(384, 384))
    >>> ids = tokenizer(["a ", "cat", "cow"], add_special_tokens=False).input_ids
    >>> print(fd.show(fd.append(fd.init(model, ids[:1] * 2, max_new_tokens=9), ids[1:]), tokenizer, color=None))
    2 rows, 7 distinct tokens
    ⟪prompt⟫   ⟨row: why it ended⟩
    ⟪a␣⟫c
    ├── at ⟨0⟩
    └── ow ⟨1⟩

    Args:
        states: A state or a search's state, a list of those, or a dict whose keys name them.
        color: "logprobs", the name of a track that has one number for each token, or None.
        fold: A longer run of tokens is folded, if it is a prompt, an insertion, or common to several rows. None folds
            nothing.
    """
    if fold is not None:
        check_count("fold", fold)
    rows = [row for name, state in _named(states) for row in rows_of(state, name)]
    figure = _figure(color, rows)
    roots, nodes = trie_of(rows)
    scale = None if figure is None else scale_of(figure, nodes)
    summary = f"{_count(len(rows), 'row')}, {_count(len(nodes), 'distinct token')}"
    if rows and color is not None and figure is None:
        summary += '. For colours, give `init` record="logprobs".'
    trees = list(Layout(tokenizer, scale, fold).trees(roots))
    has_unknowns = scale is not None and UNKNOWN in map(scale.shade, nodes)
    return Tree(Picture(trees, summary, scale, frozenset(node.kind for node in nodes), has_unknowns))


def _named(states: object) -> list[tuple[str, State]]:
    if isinstance(states, HasState | str | Tensor) or not isinstance(states, Iterable):
        pairs = [("", states)]
    else:
        pairs = list(states.items() if isinstance(states, Mapping) else enumerate(states))
    named: list[tuple[str, State]] = []
    for name, each in pairs:
        is_under_way = isinstance(each, BeamState) and not each.finished.all()
        if not isinstance(state := getattr(each, "live" if is_under_way else "state", None), State):
            what = "it" if each is states else f"its item {name!r:.40}"
            raise DecodeError(f"`states` must be a state, or a list or dict of states; {what} is {describe(each)}.")
        require_values(state.new_ids, "`show`")
        named.append((str(name), state))
    return named


def _figure(color: object, rows: list[Row]) -> str | None:
    """The name of the figure to colour by, or None if there is none."""
    known = list(dict.fromkeys(name for row in rows for name in row.figures))
    if color is None or not rows or (color == "logprobs" and LOGPROB not in known):
        return None
    if color == "logprobs":
        return LOGPROB
    if color not in known:
        tracks = [name for name in known if name not in (LOGPROB, SAMPLED)]
        raise DecodeError(
            f'`color` must be "logprobs", None, or a track with one number for each token; got {color!r:.80}. '
            + (f"These states have {tracks}." if tracks else "These states have none: give `init` a `track`.")
        )
    return str(color)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
