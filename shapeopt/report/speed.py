"""What there is to say about a benchmark: how fast, where the time goes, and what would help."""

from collections.abc import Iterator, Sequence

from shapeopt.report.document import Block, Heading, Line, Table
from shapeopt.report.wording import digits, feed, interval, placement, quantity, size, some
from shapeopt.runtime.benchmark import Benchmark, Layer, LayerChange, Step, Timing

MOST_LAYERS = 10
_MOST_OPERATORS = 12
_NEAR_LIMIT = 1.25  # times the limit
_LEAST_SHARE = 0.01  # of the time, for a row of its own
_WITHOUT_GAIN = {
    "no faster": "tried, and no faster",
    "failed": "tried, but failed",
    "out of time": "not tried, since that needs more --seconds",
}


def outline(found: Benchmark) -> Iterator[Block]:
    yield from latencies(found)
    yield from breakdown(found)
    yield from verdict(found)


def headline(found: Benchmark) -> Iterator[Block]:
    """For the summary of `optimize`."""
    assert found.speedup
    where = f"speedup on {found.provider}: {interval(found.speedup, 'x')} at {feed(found.feed)}"
    yield Line(where, "good" if found.speedup.low > 1 else "warning" if found.speedup.high < 1 else "plain")
    if found.timings:
        changes = {"latency": [each.milliseconds.value for each in found.timings]}
        if loads := [each.load_milliseconds for each in found.timings if each.load_milliseconds is not None]:
            changes["load time"] = loads
        yield Line(", ".join(f"{name} {digits(a)} -> {digits(b)} ms" for name, (a, b) in changes.items()), indent=1)


def latencies(found: Benchmark) -> Iterator[Block]:
    yield Heading(f"{found.provider}: {feed(found.feed)}")
    if found.guessed_inputs:
        yield Line("These sizes are guesses; --test-shape or --input-data gives yours.", "warning")
    rows = [
        (label, interval(each.milliseconds, " ms"), f"{each.runs:,}", *_loading(each), placement(each.providers))
        for label, each in zip(labels(found), found.timings)
    ]
    yield Table(("", "latency (95% interval)", "runs", "load time", "resident memory", "nodes"), rows, "<<>>><")
    if speedup := found.speedup:
        outcome = "B is faster" if speedup.low > 1 else "B is slower" if speedup.high < 1 else "no clear difference"
        yield Line(f"speedup {interval(speedup, 'x')}: {outcome}", "good" if speedup.low > 1 else "plain")


def labels(found: Benchmark) -> list[str]:
    names = found.models or [None] * len(found.timings)
    return [f"{letter} {name}" if name else letter for letter, name in zip("AB", names)]


def breakdown(found: Benchmark) -> Iterator[Block]:
    last = found.timings[-1]
    if last.layers is None:
        yield from _operators(found)
        yield Line("The time of each layer is measured only with --provider cpu.", "faint")
        return
    if found.layer_changes:
        yield from _changes(found.layer_changes)
    yield Heading("Costliest layers" + " of B" * (len(found.timings) > 1), 2)
    total = last.milliseconds.value
    shown = [each for each in last.layers[:MOST_LAYERS] if each.milliseconds >= _LEAST_SHARE * total]
    shown = shown or last.layers[:MOST_LAYERS]
    rows = [_layer_row(each, total) for each in shown]
    if rest := last.layers[len(shown) :]:
        rows.append(_layer_row(_together(rest), total))
    header = "ms", "share", "x need", "mults", "count", "operator", "first node", "shapes"
    yield Table(header, rows, ">>>>><<<")
    yield Line("x need: how many times as long as its multiplications or bytes take at this machine's best", "faint")


def verdict(found: Benchmark) -> Iterator[Block]:
    last = found.timings[-1]
    model = "B" if len(found.timings) > 1 else "it"
    if found.advice is not None:
        yield Heading(f"What would make {model} faster", 2)
    if limit := last.limit:
        work = (
            f"{quantity(limit.multiplications)} multiplications at {quantity(limit.multiplications_per_second)}/s"
            if limit.bound == "multiplications"
            else f"reading {size(limit.bytes_read)} at {size(round(limit.bytes_per_second))}/s"
        )
        distance = f"{ratio:,.1f} times" if (ratio := _distance(last)) else "more than"
        least = f"{digits(limit.milliseconds)} ms"
        yield Line(f"{model.capitalize()} takes {distance} its limit on this machine, which is {least}: {work}.")
    if found.advice is not None:
        yield from _advice(found.advice, last)


def _advice(steps: Sequence[Step], timing: Timing) -> Iterator[Block]:
    """The step that gives up least, and the one that gains most, which includes all before it."""
    faster = [step for step in steps if step.outcome == "faster"]
    for index, step in enumerate(faster):
        if index in (0, len(faster) - 1):
            assert step.speedup
            price = "; ".join(each.price for each in faster[: index + 1] if each.price)
            gain = f"{step.speedup:.2f}x as fast, {digits(timing.milliseconds.value / step.speedup)} ms"
            yield Line(f"{gain}: {step.command}", "good")
            yield from [Line(f"but {price}", "faint", 1)] * bool(price)
    if not faster and all(step.outcome == "no faster" for step in steps):
        yield Line(_dead_end(timing))
    for outcome, lead in _WITHOUT_GAIN.items():
        if names := [step.name for step in steps if step.outcome == outcome]:
            yield Line(f"{lead}: {', '.join(names)}", "faint")


def _dead_end(timing: Timing) -> str:
    if 0 < _distance(timing) <= _NEAR_LIMIT:
        return "Nothing: it is at the limit. Only less work is faster, as with quantized weights or smaller inputs."
    if not timing.layers:
        return "Nothing that shapeopt can do."
    worst = max(timing.layers, key=lambda layer: layer.milliseconds - layer.needed_milliseconds)
    return f"Nothing that shapeopt can do. Most time is lost in {worst.operator}, at {some(worst.nodes, 1)}."


def _distance(timing: Timing) -> float:
    """0 if there is no limit to speak of."""
    return timing.milliseconds.value / timing.limit.milliseconds if timing.limit and timing.limit.milliseconds else 0


def _layer_row(layer: Layer, total: float) -> tuple[str, ...]:
    return (
        digits(layer.milliseconds),
        f"{layer.milliseconds / total:.0%}",
        times_need(layer),
        quantity(layer.multiplications) if layer.multiplications else "",
        f"{len(layer.nodes):,}",
        kernel(layer),
        layer.nodes[0] if layer.outputs or layer.inputs else "",
        " -> ".join(filter(None, (shapes(layer.inputs), shapes(layer.outputs[:1])))),
    )


def _together(layers: Sequence[Layer]) -> Layer:
    sums = (sum(getattr(each, name) for each in layers) for name in ("milliseconds", "multiplications"))
    nodes, need = [name for each in layers for name in each.nodes], sum(each.needed_milliseconds for each in layers)
    return Layer(nodes, "(others)", [], [], next(sums), next(sums), need, one_thread=False)


def kernel(layer: Layer) -> str:
    return layer.operator + ", one thread" * layer.one_thread


def times_need(layer: Layer) -> str:
    if not layer.needed_milliseconds:
        return ""
    ratio = layer.milliseconds / layer.needed_milliseconds
    return f"{ratio:.1f}" if ratio < 9.95 else f"{ratio:,.0f}"


def shapes(types: Sequence[str]) -> str:
    """Of the data and the weights. The usual element type goes without saying."""
    return " ".join(each.removeprefix("float") if each.startswith("float[") else each for each in types[:2])


def _changes(changes: Sequence[LayerChange]) -> Iterator[Block]:
    def row(before: float, after: float, *words: str) -> tuple[str, ...]:
        return digits(before), digits(after), ("-" if after < before else "+") + digits(abs(after - before)), *words

    least = _LEAST_SHARE / 2 * sum(each.milliseconds_before for each in changes)
    shown = [each for each in changes[:MOST_LAYERS] if abs(each.milliseconds_after - each.milliseconds_before) >= least]
    rows = [
        row(
            c.milliseconds_before, c.milliseconds_after, f"{len(c.nodes):,}", operators(c), c.nodes[0], shapes(c.inputs)
        )
        for c in shown
    ]
    if rest := changes[len(shown) :]:
        before, after = sum(c.milliseconds_before for c in rest), sum(c.milliseconds_after for c in rest)
        rows.append(row(before, after, f"{sum(len(each.nodes) for each in rest):,}", "(others)", "", ""))
    yield Heading("Where the time went", 2)
    yield Table(("A ms", "B ms", "change", "count", "operators", "first node in A", "shapes in A"), rows, ">>>><<<")


def operators(change: LayerChange) -> str:
    sides = change.operators_before, change.operators_after
    before, after = ("+".join(side[:2]) or "none" for side in sides)
    return before if before == after else f"{before} -> {after}"


def _operators(found: Benchmark) -> Iterator[Block]:
    profiles = [timing.operators for timing in found.timings]
    ranked = sorted(sorted(set().union(*profiles)), key=lambda name: -max(each.get(name, 0) for each in profiles))
    groups = {name: [name] for name in ranked[:_MOST_OPERATORS]} | {"(others)": ranked[_MOST_OPERATORS:]}
    if times := [(label, *(_share(each, names) for each in profiles)) for label, names in groups.items() if names]:
        yield Heading("Milliseconds by operator", 2)
        yield Table(("", *"AB"[: len(profiles)]), times, "<" + ">" * len(profiles))


def _share(profile: dict[str, float], names: list[str]) -> str:
    spent = sum(profile.get(name, 0) for name in names)
    return f"{spent:.3f} {spent / sum(profile.values()):4.0%}" if spent else ""


def _loading(timing: Timing) -> tuple[str, str]:
    time, memory = timing.load_milliseconds, timing.resident_bytes
    return "" if time is None else f"{time:,.0f} ms", "" if memory is None else size(memory)
