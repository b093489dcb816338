"""Draw a picture for a terminal. rich decides from stdout how wide it is, and whether it takes colours."""

from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from fdecode.display.layout import BRACKETS, STRONGEST, Branch, Piece, Tag, visible
from fdecode.display.picture import TAG_SAMPLE, Picture
from fdecode.display.rows import Kind
from fdecode.display.scale import SHADES

# A shade sets both of its colours, so it reads the same on a light terminal and a dark one.
_SHADES = ("", "grey0 on cornsilk1", "grey0 on light_goldenrod2", "grey0 on salmon1")
_KINDS = {Kind.PROMPT: "dim", Kind.NEW: "", Kind.INSERTED: "italic dodger_blue1"}
_NARROWEST = 72  # the deepest branch must have room for its text


def text(picture: Picture) -> str:
    console = Console(force_jupyter=False)
    console.width = max(console.width, _NARROWEST)
    has_colour = console.color_system in ("256", "truecolor") and not console.no_color
    pen = _Pen(has_colour)
    with console.capture() as capture:
        console.print(pen.legend(picture))
        for branch in picture.trees:
            console.print(pen.tree(branch))
    return "\n".join(line.rstrip(" ") for line in capture.get().splitlines())


class _Pen:
    """Without colours, it marks the tokens of the last shade."""

    def __init__(self, has_colour: bool) -> None:
        self.has_colour = has_colour

    def legend(self, picture: Picture) -> Text:
        parts = [Text(sample, _KINDS[kind]) for kind, sample in picture.marks] + [Text(TAG_SAMPLE, "bold")]
        if (scale := picture.scale) and self.has_colour:
            shades = Text(" ").join(Text(label, _SHADES[shade]) for shade, label in enumerate(scale.labels))
            parts.insert(0, Text(f"{visible(scale.title)}: ") + shades)
        elif scale and len(scale.labels) == SHADES:
            parts.insert(0, Text(f"{STRONGEST} {visible(scale.title)} {scale.labels[-1]}"))
        return Text(f"{picture.summary}\n") + Text("   ").join(parts)

    def tree(self, branch: Branch) -> Tree:
        tree = Tree(Text("", overflow="fold").join(map(self.piece, branch.pieces)))
        tree.children += map(self.tree, branch.children)
        return tree

    def piece(self, piece: Piece) -> Text:
        if isinstance(piece, Tag):
            return Text.assemble(" ", (piece.text, "bold"))
        head, tail = ([self.token(span.text, span.shade) for span in spans] for spans in (piece.head, piece.tail))
        gap, (opening, closing) = f" {piece.gap} " if piece.folded else "", BRACKETS[piece.kind]
        return Text.assemble(opening, *head, gap, *tail, closing, style=_KINDS[piece.kind])

    def token(self, text: str, shade: int) -> tuple[str, str]:
        return (text, _SHADES[shade]) if self.has_colour else (text + STRONGEST * (shade == SHADES - 1), "")
