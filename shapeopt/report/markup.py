"""HTML from text, which stays text."""

from collections.abc import Iterable
from html import escape

from shapeopt.report.document import Block, Heading, Line, Table
from shapeopt.report.wording import printable


def block(block: Block) -> str:
    match block:
        case Heading(words, level):
            return text(f"h{level}", words)
        case Line(words, tone, indent):
            return text("p", words, f"{tone} indent{indent}")
        case Table(header, rows, align):
            lines = (
                tag("tr", (text(name, cell, "number" * (side == ">")) for cell, side in zip(cells, align)))
                for name, cells in (("th", header), *(("td", row) for row in rows))
            )
            return tag("div", [tag("table", lines)], "scrolling")


def text(name: str, words: str, classes: str = "") -> str:
    return tag(name, [escape(printable(words))], classes)


def tag(name: str, markup: Iterable[str], classes: str = "", **attributes: str) -> str:
    pairs = {"class": classes, **attributes}.items()
    spelled = "".join(f' {key}="{escape(printable(value))}"' for key, value in pairs if value)
    return f"<{name}{spelled}>{''.join(markup)}</{name}>"
