"""Merge rows into a trie of their tokens."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from fdecode.core.public import DecodeError
from fdecode.display.rows import Kind, Row

MAX_TOKENS = 200_000  # distinct ones. A page of that many is about 20 MB


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """A token, for all the rows that have it after the same tokens."""

    token: int
    kind: Kind
    first: int  # the place of the first of those rows
    rows: int = 0
    children: dict[tuple[int, Kind], "Node"] = field(default_factory=dict)
    choices: list[tuple[Row, int]] = field(default_factory=list)  # each row that chose it, and its index there
    ends: list[tuple[int, Row]] = field(default_factory=list)  # each row that ends with it, after its place

    def child(self, token: int, kind: Kind) -> "Node | None":
        """A prompt's token matches any kind, since `next_turn` makes a prompt of what an earlier state chose."""
        for each in Kind if kind is Kind.PROMPT else (kind,):
            if found := self.children.get((token, each)):
                return found
        return None

    def in_order(self) -> list["Node"]:
        return sorted(self.children.values(), key=lambda child: child.first)

    def figures(self, name: str) -> list[float]:
        return [row.figures[name][index] for row, index in self.choices if name in row.figures]


def trie_of(rows: Sequence[Row]) -> tuple[list[Node], list[Node]]:
    """The first tokens of the rows, in their order, and all the tokens."""
    roots: dict[Hashable, Node] = {}
    nodes: list[Node] = []
    # Shorter prompts go first, so that a token is known as chosen or inserted before a later prompt repeats it.
    for place, row in sorted(enumerate(rows), key=lambda pair: len(pair[1].prompt)):
        parent = roots.setdefault(row.context, Node(0, Kind.PROMPT, place))
        for token, kind, index in row.tokens():
            if (node := parent.child(token, kind)) is None:
                node = parent.children[token, kind] = Node(token, kind, place)
                nodes.append(node)
            node.rows, node.first = node.rows + 1, min(node.first, place)
            if index is not None:
                node.choices.append((row, index))
            parent = node
        parent.ends.append((place, row))
        if len(nodes) > MAX_TOKENS:
            raise DecodeError(f"`show` draws at most {MAX_TOKENS:,} distinct tokens. Pick rows with `fd.select_rows`.")
    return sorted((node for root in roots.values() for node in root.children.values()), key=lambda n: n.first), nodes
