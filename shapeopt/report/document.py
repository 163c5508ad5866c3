"""The blocks that the terminal, Markdown and HTML forms all lay out. Their strings are text, never markup."""

from collections.abc import Sequence
from typing import Literal, NamedTuple


class Heading(NamedTuple):
    text: str
    level: int = 1


class Line(NamedTuple):
    text: str
    tone: Literal["plain", "good", "bad", "warning", "faint"] = "plain"
    indent: int = 0


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str  # `<` or `>` for each column


Block = Heading | Line | Table
