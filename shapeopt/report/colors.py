"""The form for a terminal that has colors. rich is given only `Text`, in which it looks for no markup."""

import io
from collections.abc import Iterable

from rich import table
from rich.console import Console
from rich.text import Text

from shapeopt.report.document import Block, Heading, Line, Table
from shapeopt.report.wording import printable

_STYLES = {"plain": "", "faint": "dim", "bad": "red", "good": "green", "warning": "yellow"}
_WIDTH = 10_000  # the terminal wraps long lines itself, so that they can be copied whole


def colored(blocks: Iterable[Block]) -> str:
    page = io.StringIO()
    console = Console(file=page, force_terminal=True, color_system="standard", no_color=False, width=_WIDTH, height=1)
    for block in blocks:
        match block:
            case Heading(text):
                console.line()
                console.print(Text(printable(text), "bold"), soft_wrap=True)
            case Line(text, tone, indent):
                console.print(Text("  " * indent + printable(text), _STYLES[tone]), soft_wrap=True)
            case Table():
                console.print(_table(block))
    return "\n".join(line.rstrip() for line in page.getvalue().strip("\n").split("\n"))


def _table(block: Table) -> table.Table:
    drawn = table.Table(box=None, padding=(0, 0, 0, 2), header_style="dim")
    for title, side in zip(block.header, block.align):
        drawn.add_column(Text(printable(title)), justify="left" if side == "<" else "right")
    for row in block.rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    return drawn
