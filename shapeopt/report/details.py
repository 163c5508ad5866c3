"""The parts of a report that `inspect` asks for, as blocks."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from shapeopt.report.data import Box, Report, Rewrite, RuleEffect
from shapeopt.report.document import Block, Heading, Line, Table
from shapeopt.report.wording import counted, size, some

_LONGEST_CHAIN = 8


def tuned_sites(report: Report, most: int | None) -> Iterator[Block]:
    if report.rewrites is None or not report.tuning or not report.tuning.sites:
        return
    yield Heading("Sites that were timed", 2)
    for site in report.tuning.sites[:most]:
        yield Line(site.key.partition("; ")[0], indent=1)  # without its attributes
        yield Line(f"{counted(site.count, 'time')}, at {some(site.nodes)}; default: {site.default}", "faint", 2)
        rows = [
            (
                f"  {each.name}" + " (picked)" * (each.name == site.picked),
                f"{each.milliseconds_without:.3f}",
                f"{each.milliseconds:.3f}",
                size(each.extra_bytes) * bool(each.extra_bytes),
            )
            for each in site.alternatives
        ]
        yield Table(("", "ms without", "ms with", "extra memory"), rows, "<>>>")
    yield from more(report.tuning.sites, most)


def operators(report: Report) -> Iterator[Block]:
    if report.rewrites is not None and (counts := changed_operators(report)):
        yield Heading("Operators that changed", 2)
        rows = [(name, f"{old:,}", f"{new:,}", f"{new - old:+,}") for name, old, new in counts]
        yield Table(("", "before", "after", "change"), rows, "<>>>")


def changed_operators(report: Report) -> list[tuple[str, int, int]]:
    """Each with its counts before and after; the most removed first."""
    assert report.before and report.after
    old, new = report.before.operators, report.after.operators
    counts = [(name, old.get(name, 0), new.get(name, 0)) for name in old | new if old.get(name) != new.get(name)]
    return sorted(counts, key=lambda count: count[2] - count[1])


def rewrites(report: Report, most: int | None) -> Iterator[Block]:
    for effect in report.rewrites or ():
        yield Heading(f"{effect.rule}: {outcome(effect)}", 2)
        for rewrite in effect.rewrites[:most]:
            yield Line(outcome(rewrite) + places(rewrite), indent=1)
            for label, boxes in (("before", rewrite.before), ("after ", rewrite.after)):
                if boxes:
                    yield Line(f"{label}  {chain(boxes)}", "faint", 2)
        yield from more(effect.rewrites, most)


def outcome(change: RuleEffect | Rewrite) -> str:
    saved = change.bytes_saved
    return counted(change.count, "time") + f", {size(abs(saved))} {'less' if saved > 0 else 'more'} traffic" * bool(
        saved
    )


def places(rewrite: Rewrite, most: int = 3) -> str:
    """Where the firing that is shown took place."""
    lead = ", at" if rewrite.count == 1 else ", as at"
    return f"{lead} {some(rewrite.nodes[0], most)}" if rewrite.nodes[0] else ""


def chain(boxes: Sequence[Box]) -> str:
    """A piece of a graph on one line: what enters it, its operators, and what leaves it."""
    entering = [box.type for box in boxes if box.operator == "input"] or sorted(
        {b.operator for b in boxes if not b.sources}
    )
    runs = [(name, len(list(run))) for name, run in groupby(box.operator for box in boxes if box.sources)]
    if not runs:
        return f"{boxes[-1].operator} {boxes[-1].type}"
    names = [name + f" x{count}" * (count > 1) for name, count in runs]
    return f"{some(entering)} -> {some(names, _LONGEST_CHAIN)} -> {boxes[-1].type}"


def remainder(report: Report, most: int | None) -> Iterator[Block]:
    """What is left, and why."""
    if report.near_misses is not None:
        yield Heading("Near misses" + ": none" * (not report.near_misses), 2)
        for miss in report.near_misses[:most]:
            yield Line(f"{miss.rule}: {miss.reason}", indent=1)
            yield Line(f"at {some(miss.nodes)}", "faint", 2)
        yield from more(report.near_misses, most)
    if report.lost_sizes:
        yield Heading("Sizes are lost at", 2)
        for loss in report.lost_sizes[:most]:
            yield Line(f"{loss.operator}, {counted(len(loss.nodes), 'time')}: {loss.type}", indent=1)
            yield Line(f"at {some(loss.nodes)}", "faint", 2)
        yield from more(report.lost_sizes, most)
    if report.movement is not None:
        yield Heading("Movement that remains" + ": none" * (not report.movement), 2)
        for copy in report.movement[:most]:
            times = counted(copy.count, "time")
            yield Line(
                f"{size(copy.bytes_moved)}, {times}: {copy.source} -> {copy.operators} -> {copy.result}", indent=1
            )
            yield Line(copy.reason + f"; at {some(copy.nodes)}" * bool(copy.nodes), "faint", 2)
        yield from more(report.movement, most)


def listings(report: Report) -> Iterator[Block]:
    if report.kernels is not None:
        yield Heading(counted(len(report.kernels), "kernel"), 2)
    for kernel in report.kernels or ():
        where = f" in {kernel.body}" * bool(kernel.body) + f", at {some(kernel.nodes)}" * bool(kernel.nodes)
        yield Line(f"kernel {kernel.number}: {', '.join(kernel.operators)}, {size(kernel.bytes)}{where}", "good", 1)
        reads, writes = ([f"p{buffer.param} = {buffer}" for buffer in side] for side in (kernel.reads, kernel.writes))
        parts = {"ranges": map(str, kernel.ranges), "sizes ": map(str, kernel.sizes), "reads ": reads, "writes": writes}
        yield from (Line(f"{label}  {text}", indent=2) for label, items in parts.items() if (text := "; ".join(items)))
        yield from (Line(line, "faint", 2) for line in kernel.code)
    if report.uops is not None:
        yield Heading("UOps", 2)
        yield from (Line(line, indent=1) for line in report.uops.splitlines())


def more(items: Sequence[object], most: int | None) -> Iterator[Block]:
    if most is not None and len(items) > most:
        yield Line(f"and {len(items) - most:,} more, which `inspect --all` shows", "faint", 1)
