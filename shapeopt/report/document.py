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


def printable(text: str) -> str:
    """`text` on one line, with escape sequences and other invisible characters spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size(count: int) -> str:
    """Bytes, to three digits."""
    value, unit = float(count), "B"
    for larger in ("kB", "MB", "GB", "TB"):
        if abs(value) >= 999.5:
            value, unit = value / 1000, larger
    return f"{value:.3g} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
