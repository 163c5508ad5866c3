"""The form for a terminal or a log."""

from collections.abc import Iterator

from shapeopt.report.document import Block, Heading, Line, Table
from shapeopt.report.outline import Subject, outline
from shapeopt.report.wording import printable

_ANSI = {"heading": 1, "faint": 2, "bad": 31, "good": 32, "warning": 33}


def as_text(subject: Subject, *, color: bool = False, most: int | None = 5, with_error: bool = True) -> str:
    """`most` limits each list of details."""
    lines = (line for block in outline(subject, most) for line in _lines(block) if with_error or line[1] != "bad")
    painted = (f"\x1b[{_ANSI[tone]}m{text}\x1b[0m" if color and tone in _ANSI else text for text, tone in lines)
    return "\n".join(painted).lstrip("\n")


def _lines(block: Block) -> Iterator[tuple[str, str]]:
    match block:
        case Heading(text):
            yield from (("", "plain"), (printable(text), "heading"))
        case Line(text, tone, indent):
            yield "  " * indent + printable(text), tone
        case Table(header, rows, align):
            cells = [list(map(printable, row)) for row in (header, *rows)]
            widths = [max(map(len, column)) for column in zip(*cells)]
            for row in cells:
                text = "".join(f"  {cell:{side}{width}}" for cell, side, width in zip(row, align, widths))
                yield text.rstrip(), "faint" if row is cells[0] else "plain"
