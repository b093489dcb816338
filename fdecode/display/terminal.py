"""Draw a picture for a terminal. rich decides from stdout how wide it is, and if it takes colours and Unicode."""

from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from fdecode.display.layout import BRACKETS, SIGNS, Branch, Piece, Tag, visible
from fdecode.display.picture import TAG_SAMPLE, Picture
from fdecode.display.rows import Kind

# A shade sets both of its colours, so it reads the same on a light terminal and a dark one.
_SHADES = ("", "grey0 on cornsilk1", "grey0 on light_goldenrod2", "grey0 on salmon1", "grey0 on plum2")
_KINDS = {Kind.PROMPT: "dim", Kind.NEW: "", Kind.INSERTED: "italic dodger_blue1"}
_NARROWEST = 72  # the deepest branch must have room for its text
_AS_ASCII = str.maketrans("⟪⟫⟦⟧⟨⟩↵␣⋯†‡–", "{}[]<>$_~!?-")


def text(picture: Picture) -> str:
    console = Console(force_jupyter=False)
    console.width = max(console.width, _NARROWEST)
    has_colour = console.color_system in ("256", "truecolor") and not console.no_color
    pen = _Pen(has_colour)
    with console.capture() as capture:
        console.print(pen.legend(picture))
        for branch in picture.trees:
            console.print(pen.tree(branch))
    drawn = "\n".join(line.rstrip(" ") for line in capture.get().splitlines())
    drawn = drawn.translate(_AS_ASCII) if console.options.ascii_only else drawn
    return drawn.encode(console.encoding, "backslashreplace").decode(console.encoding)


class _Pen:
    """Without colours, it marks the tokens that stand out most."""

    def __init__(self, has_colour: bool) -> None:
        self.has_colour = has_colour

    def legend(self, picture: Picture) -> Text:
        parts = [Text(sample, _KINDS[kind]) for kind, sample in picture.marks] + [Text(TAG_SAMPLE, "bold")]
        if self.has_colour:
            shades = [Text(label, _SHADES[shade]) for shade, label in picture.shades.items()]
        else:
            shades = [Text(f"{SIGNS[shade]} {label}") for shade, label in picture.shades.items() if shade in SIGNS]
        if picture.scale and shades:
            parts.insert(0, Text(f"{visible(picture.scale.title)}: ") + Text(" ").join(shades))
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
        return (text, _SHADES[shade]) if self.has_colour else (text + SIGNS.get(shade, ""), "")
