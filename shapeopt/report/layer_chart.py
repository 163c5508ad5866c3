"""The chart of time by layer: a strip for each model's whole run, and below them the bars of each layer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shapeopt.report import speed
from shapeopt.report.markup import tag, text
from shapeopt.report.wording import digits
from shapeopt.runtime.benchmark import Benchmark, Layer, LayerChange, Timing


class Row(NamedTuple):
    name: str
    note: str
    milliseconds: list[float]  # in each model
    need: float | None = None  # is drawn if there is one model


def layer_chart(found: Benchmark, labels: Sequence[str]) -> Iterator[str]:
    """Nothing if there are no layers."""
    rows = list(map(_change_row, found.layer_changes or ())) or list(map(_layer_row, found.timings[-1].layers or ()))
    if not rows:
        return
    rows.sort(key=lambda row: -max(row.milliseconds))
    colors = [f"layer{index}" for index in range(min(len(rows), speed.MOST_LAYERS))]
    if rest := rows[len(colors) :]:
        times = [sum(each) for each in zip(*(row.milliseconds for row in rest))]
        need = None if rest[0].need is None else sum(row.need or 0 for row in rest)
        rows[len(colors) :] = [Row("all others", f"{len(rest):,} kinds of layer", times, need)]
    colored = list(zip([*colors, "others"], rows))
    longest = max(max(each.milliseconds.value, each.limit.milliseconds if each.limit else 0) for each in found.timings)
    strips = (
        text("dt", label)
        + _strip(timing, [(color, row.name, row.milliseconds[side]) for color, row in colored], longest)
        for side, (label, timing) in enumerate(zip(labels, found.timings))
    )
    most = max(time for row in rows for time in row.milliseconds) or 1
    key = "The dark part of a bar is what that layer needs."
    if len(labels) == 2:
        key = f"The pale bar is {labels[0]}, and the dark one {labels[1]}."
    yield text("h2", "Time by layer")
    yield tag("dl", strips, "strips")
    yield text("p", f"The limit is what the convolutions and matrix products need on this machine. {key}", "faint")
    yield tag("dl", (_bars(color, row, most) for color, row in colored), "layers")


def _layer_row(layer: Layer) -> Row:
    note = _note(layer.nodes, speed.kernel(layer), layer.inputs)
    return Row(layer.nodes[0], note, [layer.milliseconds], layer.needed_milliseconds)


def _change_row(change: LayerChange) -> Row:
    note = _note(change.nodes, speed.operators(change), change.inputs)
    return Row(change.nodes[0], note, [change.milliseconds_before, change.milliseconds_after])


def _note(nodes: Sequence[str], operators: str, inputs: Sequence[str]) -> str:
    return f"{len(nodes):,} x " * (len(nodes) > 1) + f"{operators}, {speed.shapes(inputs)}"


def _strip(timing: Timing, parts: Sequence[tuple[str, str, float]], longest: float) -> str:
    pieces = [
        tag("i", [], color, style=_share(time, longest), title=f"{name}: {digits(time)} ms")
        for color, name, time in parts
    ]
    if limit := timing.limit:
        pieces.append(tag("u", [], style=_share(limit.milliseconds, longest)))
    return tag("dd", [*pieces, text("b", f"{digits(timing.milliseconds.value)} ms")])


def _bars(color: str, row: Row, most: float) -> str:
    bars = []
    for side, time in enumerate(row.milliseconds):
        dark = time * side if row.need is None else min(row.need, time)
        bar = tag("i", [], style=f"{_share(time, most)}; --dark: {dark / (time or 1):.1%}")
        bars.append(tag("div", [bar, f"{digits(time)} ms"], "bar"))
    return tag("dt", [text("b", row.name), text("span", row.note, "faint")]) + tag("dd", bars, color)


def _share(part: float, whole: float) -> str:
    return f"--share: {part / whole:.4f}"
