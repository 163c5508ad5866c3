"""What there is to say about each kind of result, whatever the form."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from shapeopt.report import details
from shapeopt.report.data import AddedNodes, Figures, Report, RuleInfo, Tuning
from shapeopt.report.document import Block, Heading, Line, Table
from shapeopt.report.wording import counted, size, some
from shapeopt.runtime.benchmark import Benchmark, Estimate, Timing
from shapeopt.verification.outcome import Drift, Verification

Subject = Report | Verification | Benchmark | Sequence[RuleInfo]

FIGURES: dict[str, tuple[str, Callable[[int], str]]] = {
    "nodes": ("nodes", "{:,}".format),
    "all_kernels": ("kernels", "{:,}".format),
    "bytes_moved": ("bytes moved", size),
    "peak_bytes": ("activation memory", size),
    "file_bytes": ("file size", size),
}
_OPERATORS_TIMED, _SIZES_SHOWN = 12, 6


def outline(subject: Subject, most: int | None) -> Iterator[Block]:
    """`most` limits each list of details."""
    match subject:
        case Report():
            yield from summary(subject)
            yield from details.tuned_sites(subject, most)
            yield from details.operators(subject)
            yield from details.rewrites(subject, most)
            yield from details.remainder(subject, most)
            yield from details.listings(subject)
        case Verification():
            yield from _unloadable(subject)
            yield from _verification(subject)
        case Benchmark():
            yield from _benchmark(subject)
        case _:
            yield from _rules(subject)


def summary(report: Report) -> Iterator[Block]:
    files = " -> ".join(filter(None, (report.model or "model", report.output)))
    yield Heading(f"{files}: {report.status}" + f" (target {report.target})" * bool(report.target))
    if report.verification:
        yield from _unloadable(report.verification)
    if report.before and report.after:
        yield _figures(report.before, report.after)
        if report.assumed_sizes:
            sizes = [f"{name}={length}" for name, length in report.assumed_sizes.items()]
            yield Line(f"assuming {some(sizes, _SIZES_SHOWN)}; --test-shape sets others", "faint")
        yield from _growth(report.before, report.after, report.added_nodes)
    if report.fixed_axes:
        yield Line(f"fixed: {', '.join(report.fixed_axes)}")
    if report.batch_axes:
        checked = ", checked against the original sample by sample" * bool(report.verification)
        yield Line(f"new batch: {', '.join(report.batch_axes)}{checked}")
    if report.rules:
        fired = [f"{rule} {count:,}" for rule, count in report.rules.items()]
        yield Line(f"{counted(sum(report.rules.values()), 'rewrite')}: {some(fired)}")
    for omission in report.left_out:
        yield Line(f"left out: {omission}", "warning")
        yield Line(f"with it, {omission.mismatch}", "faint", 1)
    if report.verification and not report.verification.mismatch:
        yield from _verification(report.verification)
    elif not report.error:
        yield Line("not verified", "warning")
    if report.tuning:
        yield from _tuning(report.tuning)
    for benchmark in report.benchmarks:
        assert benchmark.speedup
        yield Line(f"speedup on {benchmark.provider}: {_estimate(benchmark.speedup, 'x')}")
    yield from (Line(f"hint: {hint}", "warning") for hint in report.hints)
    if report.error:
        yield Line(f"error: {report.error}", "bad")


def _figures(before: Figures, after: Figures) -> Table:
    rows = []
    for name, (label, spell) in FIGURES.items():
        old, new = getattr(before, name), getattr(after, name)
        rows.append((label, spell(old), spell(new), change(old, new)))
    return Table(("", "before", "after", "change"), rows, "<>>>")


def _growth(before: Figures, after: Figures, causes: Sequence[AddedNodes]) -> Iterator[Block]:
    """What more nodes are good for."""
    if after.nodes <= before.nodes:
        return
    changes = {label: change(getattr(before, name), getattr(after, name)) for name, (label, _) in FIGURES.items()}
    gains = [f"{label} {text}" for label, text in changes.items() if text.startswith("-")]
    if gains or causes:
        reason = ", ".join(gains) or "forms that the target prefers"
        yield Line(f"{counted(after.nodes - before.nodes, 'node')} more, for {reason}")
    for cause in causes:
        if cause.count > causes[0].count / 3:
            yield Line(f"{cause.rule} adds {cause.count:,}: {cause.purpose}", "faint", 1)


def change(old: int, new: int) -> str:
    return f"{new / old - 1:+.0%}" if old and abs(new - old) > old / 200 else ""


def _tuning(found: Tuning) -> Iterator[Block]:
    machine, sites = found.machine, counted(found.changed, "site")
    effort = f"{counted(found.trials, 'trial')} in {found.seconds:.0f} s" + f" at {_feed(found.feed)}" * bool(
        found.feed
    )
    if found.replayed:
        yield Line(f"choices replayed: {sites} changed" + f", as tuned at {_feed(found.feed)}" * bool(found.feed))
    elif found.speedup:
        memory = f", {size(found.extra_bytes)} more once loaded" * (found.extra_bytes > 0)
        yield Line(f"tuned: {_estimate(found.speedup, 'x')} as fast as untuned, with {sites} changed{memory}", "good")
        yield Line(effort, "faint", 1)
    else:
        yield Line(f"tuned: nothing was surely faster than the untuned result; {effort}")
    if found.ran_out:
        yield Line("note: --tune-seconds ran out before all was tried", "warning")
    if found.changed:
        threads = f", {counted(machine.threads, 'thread')}" * bool(machine.threads)
        where = f"{machine.processor}, {machine.runtime} on {machine.provider}{threads}"
        yield Line(f"note: the result is for one machine ({where}); do not quantize or convert it", "warning")


def _feed(shapes: dict[str, list[int]]) -> str:
    return some([f"{name}{shape}".replace(" ", "") for name, shape in shapes.items()]) or "no inputs"


def _unloadable(found: Verification) -> Iterator[Block]:
    if missing := found.coverage.missing_operators:
        yield Line(
            f"onnxruntime cannot load this model, because it has no operator {some(missing)}; "
            "only the nodes around it were run",
            "bad",
        )


def _verification(found: Verification) -> Iterator[Block]:
    feeds, coverage = counted(len(found.feeds), "feed"), found.coverage
    inner = f" and {counted(coverage.inner_tensors, 'inner tensor')}" * bool(coverage.inner_tensors)
    agreement = f"largest error {found.largest_error:.1e}" if found.largest_error else "no difference"
    agreement += " with decisions pinned" * found.decisions_pinned
    unexercised = [f"'{name}'" for name in coverage.unexercised_outputs]
    outputs = "the other outputs" if unexercised else "outputs"
    if unexercised:
        yield Line(f"not verified, because no feed exercised it: output {some(unexercised)}", "warning")
    yield Line(f"verified on {', '.join(found.providers)}: {outputs}{inner} on {feeds}, {agreement}", "good")
    if found.decisions_pinned and found.end_to_end:
        yield Line(f"end to end, with no decision pinned: {_drift(found.end_to_end)}", "warning")
    for provider, placement in found.providers.items():
        if provider != "cpu" and placement:
            yield Line(f"nodes run with {provider}: {_placement(placement)}")
    if coverage.nodes_run < coverage.nodes:
        cut = f"; cut at {some(coverage.cut_operators)}" * bool(coverage.cut_operators)
        yield Line(f"note: {coverage.nodes_run:,} of the original's {coverage.nodes:,} nodes ran{cut}", "warning")
    yield from (Line(f"note: {note}", "warning") for note in found.notes)


def _drift(drift: Drift) -> str:
    if drift.reshaped:
        return f"output '{drift.output}' changes its shape"
    return f"output '{drift.output}' moves by {drift.difference:.2g}, where its values reach {drift.magnitude:.3g}"


def _placement(nodes: dict[str, int]) -> str:
    return ", ".join(f"{count:,} on {provider}" for provider, count in nodes.items())


def _benchmark(found: Benchmark) -> Iterator[Block]:
    yield Heading(f"{found.provider}: {_feed(found.feed)}")
    labels = "AB"[: len(found.timings)]
    rows = [
        (
            label,
            _estimate(timing.milliseconds, " ms"),
            f"{timing.runs:,}",
            *_loading(timing),
            _placement(timing.providers),
        )
        for label, timing in zip(labels, found.timings)
    ]
    yield Table(("", "latency (95% interval)", "runs", "load time", "resident memory", "nodes"), rows, "<<>>><")
    if speedup := found.speedup:
        verdict = "B is faster" if speedup.low > 1 else "B is slower" if speedup.high < 1 else "no clear difference"
        yield Line(f"speedup {_estimate(speedup, 'x')}: {verdict}", "good" if speedup.low > 1 else "plain")
    yield Heading("Milliseconds by operator", 2)
    profiles = [timing.operators for timing in found.timings]
    ranked = sorted(sorted(set().union(*profiles)), key=lambda name: -max(each.get(name, 0) for each in profiles))
    groups = {name: [name] for name in ranked[:_OPERATORS_TIMED]} | {"(others)": ranked[_OPERATORS_TIMED:]}
    times = [(label, *(_share(each, names) for each in profiles)) for label, names in groups.items() if names]
    yield Table(("", *labels), times, "<" + ">" * len(labels))


def _loading(timing: Timing) -> tuple[str, str]:
    time, memory = timing.load_milliseconds, timing.resident_bytes
    return "" if time is None else f"{time:,.0f} ms", "" if memory is None else size(memory)


def _share(profile: dict[str, float], names: list[str]) -> str:
    spent = sum(profile.get(name, 0) for name in names)
    return f"{spent:.3f} {spent / sum(profile.values()):4.0%}" if spent else ""


def _estimate(figure: Estimate, unit: str) -> str:
    value, low, high = (f"{n:#.3g}" if n < 99.5 else f"{n:,.0f}" for n in (figure.value, figure.low, figure.high))
    return f"{value}{unit} ({low} to {high})"


def _rules(rules: Sequence[RuleInfo]) -> Iterator[Block]:
    for stage, members in groupby(rules, lambda rule: rule.stage):
        yield Heading(stage, 2)
        for rule in members:
            yield Line(rule.name + " (not exact)" * (not rule.exact), "good", 1)
            yield from (Line(line, indent=2) for line in rule.doc.splitlines() if line)
