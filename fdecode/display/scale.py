"""Sort tokens into a few shades by one of their figures."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low

from fdecode.display.rows import LOGPROB, Kind, number
from fdecode.display.trie import Node

SHADES = 4
UNKNOWN, UNKNOWN_LABEL = SHADES, "no finite value"  # one more shade


@dataclass(frozen=True)
class Scale:
    figure: str
    title: str
    labels: tuple[str, ...]  # for each shade, from the palest
    bounds: tuple[float, ...]  # the greatest value of each shade but the last
    sign: int = 1  # -1 if lower values stand out more

    def shade(self, node: Node) -> int:
        """Only a token that the model chose has one above 0."""
        if node.kind is not Kind.NEW:
            return 0
        values = [value for value in node.figures(self.figure) if math.isfinite(value)]
        return bisect_left(self.bounds, self.sign * median_low(values)) if values else UNKNOWN


def scale_of(figure: str, nodes: Sequence[Node]) -> Scale:
    """Probabilities have fixed bounds, so that pictures can be compared. A track's range is cut into equal parts."""
    if figure == LOGPROB:
        bounds = tuple(-math.log(probability) for probability in (0.5, 0.1, 0.01))
        return Scale(figure, "probability", ("over 50%", "10–50%", "1–10%", "under 1%"), bounds, sign=-1)
    values = [float(value) for node in nodes for value in node.figures(figure) if math.isfinite(value)]
    low, high = min(values, default=0.0), max(values, default=0.0)
    if low == high:
        return Scale(figure, figure, (number(low),), ())
    edges = [low + (high - low) * shade / SHADES for shade in range(SHADES + 1)]
    names = [number(edge) for edge in edges]
    for digits in range(4, 18):
        if len(set(names)) < len(names):
            names = [f"{edge:z.{digits}g}" for edge in edges]
    return Scale(figure, figure, tuple(f"{start} to {end}" for start, end in pairwise(names)), tuple(edges[1:-1]))
