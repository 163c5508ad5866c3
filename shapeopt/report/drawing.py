"""A small piece of a graph as SVG, with data flowing down."""

from collections import defaultdict
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from shapeopt.report.data import Box
from shapeopt.report.wording import printable

_LETTER, _HEIGHT, _ROW, _GAP, _PADDING = 6.7, 38, 62, 12, 16  # pixels; the font is monospaced
_LONGEST_LABEL = 56


class _Place(NamedTuple):
    x: float  # of the middle
    y: float  # of the top
    width: float


def draw(boxes: Sequence[Box]) -> str:
    places = _arrange(boxes)
    half = max(abs(place.x) + place.width / 2 for place in places.values()) + 2 * _GAP
    height = max(place.y for place in places.values()) + _HEIGHT + 2
    edges = (_edge(places[source], places[index]) for index, box in enumerate(boxes) for source in box.sources)
    nodes = (_node(box, places[index]) for index, box in enumerate(boxes))
    frame = f'viewBox="{-half:.0f} -1 {2 * half:.0f} {height:.0f}" width="{2 * half:.0f}"'
    return f'<svg role="img" {frame}>{"".join(edges)}{"".join(nodes)}</svg>'


def _arrange(boxes: Sequence[Box]) -> dict[int, _Place]:
    """Each box goes in the row just above its highest reader, and each row is centered."""
    levels = [0] * len(boxes)
    for index in reversed(range(len(boxes))):
        for source in boxes[index].sources:
            levels[source] = max(levels[source], levels[index] + 1)
    rows: dict[int, list[int]] = defaultdict(list)
    for index, level in enumerate(levels):
        rows[max(levels) - level].append(index)
    places = {}
    for row, members in rows.items():
        widths = [_LETTER * max(map(len, _labels(boxes[index]))) + _PADDING for index in members]
        left = -(sum(widths) + _GAP * (len(widths) - 1)) / 2
        for index, width in zip(members, widths):
            places[index] = _Place(left + width / 2, row * _ROW, width)
            left += width + _GAP
    return places


def _labels(box: Box) -> list[str]:
    labels = map(printable, (box.operator, box.type))
    return [text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 3]}..." for text in labels]


def _edge(source: _Place, reader: _Place) -> str:
    top, bottom = source.y + _HEIGHT, reader.y
    middle = (top + bottom) / 2
    bend = source.width * (bottom - top > _ROW) * (1 if source.x >= reader.x else -1) / 2  # around the rows between
    curve = f"{source.x + bend:.0f},{middle:.0f} {reader.x + bend:.0f},{middle:.0f} {reader.x:.0f},{bottom:.0f}"
    return f'<path d="M{source.x:.0f},{top:.0f} C{curve}"/>'


def _node(box: Box, place: _Place) -> str:
    operator, type = map(escape, _labels(box))
    return (
        f'<g class="{"operator" if box.sources else "leaf"}" transform="translate({place.x:.0f},{place.y:.0f})">'
        f'<rect x="{-place.width / 2:.0f}" width="{place.width:.0f}" height="{_HEIGHT}" rx="6"/>'
        f'<text y="16">{operator}</text><text class="type" y="30">{type}</text></g>'
    )
