"""All that is drawn: the trees, and the words around them."""

from collections.abc import Sequence
from dataclasses import dataclass

from fdecode.display.layout import BRACKETS, Branch
from fdecode.display.rows import Kind
from fdecode.display.scale import UNKNOWN, UNKNOWN_LABEL, Scale


@dataclass(frozen=True)
class Picture:
    trees: Sequence[Branch]
    summary: str
    scale: Scale | None
    kinds: frozenset[Kind]  # those that occur
    has_unknowns: bool  # whether a token lacks the figure of the scale

    @property
    def shades(self) -> dict[int, str]:
        """The legend's label for each shade."""
        labels = dict(enumerate(self.scale.labels if self.scale else ()))
        return labels | {UNKNOWN: UNKNOWN_LABEL} if self.has_unknowns else labels

    @property
    def marks(self) -> list[tuple[Kind, str]]:
        """The legend's samples of the kinds that have brackets."""
        return [(kind, kind.join(BRACKETS[kind])) for kind in Kind if kind in self.kinds and kind is not Kind.NEW]


TAG_SAMPLE = "⟨row: why it ended⟩"
