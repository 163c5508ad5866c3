"""The form for a CI job's summary page."""

import re
from collections.abc import Sequence

from shapeopt.report.document import Block, Heading, Line, Table
from shapeopt.report.outline import Subject, outline
from shapeopt.report.wording import printable

# Tags, entities, emphasis, links, cells, formulas, and what GitHub makes a link, a mention or an emoji of.
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~$#!@]|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def as_markdown(subject: Subject, *, most: int | None = 5) -> str:
    """`most` limits each list of details."""
    return "".join(f"{_block(block)}\n\n" for block in outline(subject, most))


def _block(block: Block) -> str:
    match block:
        case Heading(text, level):
            return f"{'#' * (level + 2)} {_escaped(text)}"
        case Line(text, "bad"):
            return f"**{_escaped(text.strip())}**"
        case Line(text, _, indent):
            return "&emsp;" * indent + _escaped(text)
        case Table(header, rows, align):
            rule = "|" + "".join("---|" if side == "<" else "--:|" for side in align)
            return "\n".join([_row(header), rule, *map(_row, rows)])


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_escaped, cells))} |"


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))
