"""The form for a terminal or a log."""

from collections.abc import Iterator

from shapeopt.report.document import Block, Heading, Line, Table
from shapeopt.report.outline import Subject, outline
from shapeopt.report.wording import printable


def as_text(subject: Subject, *, color: bool = False, most: int | None = 5, with_error: bool = True) -> str:
    """`most` limits each list of details."""
    blocks = [
        each for each in outline(subject, most) if with_error or not (isinstance(each, Line) and each.tone == "bad")
    ]
    if color:
        from shapeopt.report.colors import colored  # rich is slow to import, and a pipe has no use for it

        return colored(blocks)
    return "\n".join(line for block in blocks for line in _lines(block)).lstrip("\n")


def _lines(block: Block) -> Iterator[str]:
    match block:
        case Heading(text):
            yield from ("", printable(text))
        case Line(text, _, indent):
            yield "  " * indent + printable(text)
        case Table(header, rows, align):
            cells = [list(map(printable, row)) for row in (header, *rows)]
            widths = [max(map(len, column)) for column in zip(*cells)]
            for row in cells:
                yield "".join(f"  {cell:{side}{width}}" for cell, side, width in zip(row, align, widths)).rstrip()
