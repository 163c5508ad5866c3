"""Names, sizes and counts, as people read them."""

from collections.abc import Mapping, Sequence

from shapeopt.runtime.benchmark import Estimate


def printable(text: str) -> str:
    """`text` on one line, with escape sequences and other invisible characters spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size(count: int) -> str:
    return quantity(count, "B")


def quantity(value: float, unit: str = "") -> str:
    """To three digits, as in `4.09 G`."""
    prefix = ""
    for larger in "kMGT":
        if abs(value) >= 999.5:
            value, prefix = value / 1000, larger
    return f"{value:.3g} {prefix}{unit}".rstrip()


def digits(value: float) -> str:
    """Three of them, or all before the point, and never an exponent."""
    return f"{value:,.0f}" if value >= 99.5 or not value else f"{value:#.3g}" if value >= 0.1 else f"{value:.3f}"


def interval(figure: Estimate, unit: str) -> str:
    return f"{digits(figure.value)}{unit} ({digits(figure.low)} to {digits(figure.high)})"


def feed(shapes: Mapping[str, Sequence[int]]) -> str:
    return some([f"{name}{list(shape)}".replace(" ", "") for name, shape in shapes.items()]) or "no inputs"


def placement(nodes: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} on {provider}" for provider, count in nodes.items())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)
