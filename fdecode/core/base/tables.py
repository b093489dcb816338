"""Plain-text tables."""

from collections.abc import Mapping, Sequence


def text_table(columns: Mapping[str, Sequence[object]]) -> list[str]:
    """A line of headings, and then one for each row. The last column is aligned on the left, and the others right."""
    cells = [[heading, *map(str, values)] for heading, values in columns.items()]
    aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in cells[:-1]]
    return ["  ".join(line).rstrip() for line in zip(*aligned, cells[-1], strict=True)]
