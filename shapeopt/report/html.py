"""The form for a browser: one page that runs no script and loads nothing."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib import resources

from shapeopt.report import details, outline
from shapeopt.report.data import Box, Report, Rewrite, RuleEffect
from shapeopt.report.document import Block, Heading, Line, Table
from shapeopt.report.drawing import draw
from shapeopt.report.wording import printable, size
from shapeopt.version import __version__

_MOST = 20  # entries in a list, so that the page stays small for any model
_MOST_BOXES = 24
_PAGE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>shapeopt report</title><style>{style}</style></head>
<body>{body}<footer>shapeopt {version}. Kernels, traffic and memory are estimates, at typical sizes.</footer></body>
</html>
"""


def as_html(reports: Sequence[Report]) -> str:
    style = resources.files("shapeopt.report").joinpath("page.css").read_text(encoding="utf-8")
    body = "\n".join(_tag("article", _article(report)) for report in reports)
    return _PAGE.format(style=style, body=body, version=__version__)


def _article(report: Report) -> Iterator[str]:
    yield from map(_block, outline.summary(report))
    if report.before and report.after:
        yield _tag("div", _charts(report), "charts")
    if report.rewrites:
        yield _block(Heading("Rewrites", 2))
        yield from (_effect(effect, is_open=index < 3) for index, effect in enumerate(report.rewrites))
    yield from map(_block, details.tuned_sites(report, _MOST))
    yield from map(_block, details.remainder(report, _MOST))
    yield from map(_block, details.listings(report))


def _charts(report: Report) -> Iterator[str]:
    figures = []
    for name, (label, spell) in outline.FIGURES.items():
        old, new = getattr(report.before, name), getattr(report.after, name)
        figures.append(_bars(label, max(old, new), before=(old, spell(old)), after=(new, spell(new))))
    yield _chart("Before (grey) and after (blue)", figures)
    if counts := details.changed_operators(report):
        counts = sorted(counts, key=lambda count: -abs(count[2] - count[1]))[: _MOST // 2]
        most = max(max(old, new) for _, old, new in counts)
        rows = (_bars(name, most, before=(old, f"{old:,}"), after=(new, f"{new:,}")) for name, old, new in counts)
        yield _chart("Operators that changed most", rows)
    if savers := [effect for effect in report.rewrites or () if effect.bytes_saved > 0][: _MOST // 2]:
        most = savers[0].bytes_saved
        rows = (_bars(each.rule, most, after=(each.bytes_saved, size(each.bytes_saved))) for each in savers)
        yield _chart("Traffic saved by each rule", rows)


def _chart(title: str, rows: Iterable[str]) -> str:
    return _tag("figure", [_text("figcaption", title), _tag("dl", rows)])


def _bars(label: str, most: int, **values: tuple[int, str]) -> str:
    bars = (
        f'<div class="bar {side}" title="{side}"><i style="--share: {value / (most or 1):.3f}"></i>{text}</div>'
        for side, (value, text) in values.items()
    )
    return _text("dt", label) + _tag("dd", bars)


def _effect(effect: RuleEffect, *, is_open: bool) -> str:
    title = _tag("summary", [_text("b", effect.rule), _text("span", details.outcome(effect), "faint")])
    parts = [title, *map(_rewrite, effect.rewrites[:_MOST]), *map(_block, details.more(effect.rewrites, _MOST))]
    return f"<details{' open' * is_open}>{''.join(parts)}</details>"


def _rewrite(rewrite: Rewrite) -> str:
    caption = _text("p", details.outcome(rewrite) + details.places(rewrite, most=6))
    sides = [_side("before", rewrite.before), _side("after", rewrite.after)] if rewrite.before else []
    return _tag("section", [caption, *sides], "rewrite")


def _side(side: str, boxes: Sequence[Box]) -> str:
    picture = draw(boxes) if len(boxes) <= _MOST_BOXES else _text("p", details.chain(boxes))
    return _tag("figure", [_text("figcaption", side), picture], side)


def _block(block: Block) -> str:
    match block:
        case Heading(text, level):
            return _text(f"h{level}", text)
        case Line(text, tone, indent):
            return _text("p", text, f"{tone} indent{indent}")
        case Table(header, rows, align):
            lines = (
                _tag("tr", (_text(tag, cell, "number" * (side == ">")) for cell, side in zip(cells, align)))
                for tag, cells in (("th", header), *(("td", row) for row in rows))
            )
            return _tag("table", lines)


def _text(name: str, text: str, classes: str = "") -> str:
    return _tag(name, [escape(printable(text))], classes)


def _tag(name: str, markup: Iterable[str], classes: str = "") -> str:
    attribute = f' class="{classes}"' if classes else ""
    return f"<{name}{attribute}>{''.join(markup)}</{name}>"
