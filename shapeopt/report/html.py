"""The form for a browser: one page that runs no script and loads nothing."""

from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from shapeopt.report import details, outline, speed
from shapeopt.report.data import Box, Report, Rewrite, RuleEffect
from shapeopt.report.document import Heading
from shapeopt.report.drawing import draw
from shapeopt.report.layer_chart import layer_chart
from shapeopt.report.markup import block, tag, text
from shapeopt.report.wording import size
from shapeopt.runtime.benchmark import Benchmark
from shapeopt.version import __version__

_MOST = 20  # entries in a list, so that the page stays small for any model
_MOST_BOXES = 24
_ESTIMATES = " Kernels, traffic and activation memory are estimates, at typical sizes."
_PAGE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>shapeopt report</title><style>{style}</style></head>
<body>{body}<footer>shapeopt {version}.{caveat}</footer></body>
</html>
"""


def as_html(reports: Sequence[Report | Benchmark]) -> str:
    style = resources.files("shapeopt.report").joinpath("page.css").read_text(encoding="utf-8")
    articles = (_article(each) if isinstance(each, Report) else _benchmark(each) for each in reports)
    body = "\n".join(tag("article", article) for article in articles)
    caveat = _ESTIMATES * any(isinstance(each, Report) for each in reports)
    return _PAGE.format(style=style, body=body, version=__version__, caveat=caveat)


def _benchmark(found: Benchmark) -> Iterator[str]:
    yield from map(block, speed.latencies(found))
    yield from map(block, speed.verdict(found))
    yield from layer_chart(found, "AB" if found.speedup else [""])
    yield from map(block, speed.breakdown(found))


def _article(report: Report) -> Iterator[str]:
    yield from map(block, outline.summary(report))
    for found in report.benchmarks:
        yield from layer_chart(found, ("before", "after"))
    if report.before and report.after:
        yield tag("div", _charts(report), "charts")
    if report.rewrites:
        yield block(Heading("Rewrites", 2))
        yield from (_effect(effect, is_open=index < 3) for index, effect in enumerate(report.rewrites))
    yield from map(block, details.tuned_sites(report, _MOST))
    yield from map(block, details.remainder(report, _MOST))
    yield from map(block, details.listings(report))


def _charts(report: Report) -> Iterator[str]:
    figures = []
    for label, old, new, spell in outline.known_figures(report):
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
    return tag("figure", [text("figcaption", title), tag("dl", rows)])


def _bars(label: str, most: int, **values: tuple[int, str]) -> str:
    bars = (
        f'<div class="bar {side}" title="{side}"><i style="--share: {value / (most or 1):.3f}"></i>{words}</div>'
        for side, (value, words) in values.items()
    )
    return text("dt", label) + tag("dd", bars)


def _effect(effect: RuleEffect, *, is_open: bool) -> str:
    title = tag("summary", [text("b", effect.rule), text("span", details.outcome(effect), "faint")])
    parts = [title, *map(_rewrite, effect.rewrites[:_MOST]), *map(block, details.more(effect.rewrites, _MOST))]
    return f"<details{' open' * is_open}>{''.join(parts)}</details>"


def _rewrite(rewrite: Rewrite) -> str:
    caption = text("p", details.outcome(rewrite) + details.places(rewrite, most=6))
    sides = [_side("before", rewrite.before), _side("after", rewrite.after)] if rewrite.before else []
    return tag("section", [caption, *sides], "rewrite")


def _side(side: str, boxes: Sequence[Box]) -> str:
    picture = draw(boxes) if len(boxes) <= _MOST_BOXES else text("p", details.chain(boxes))
    return tag("figure", [text("figcaption", side), picture], side)
