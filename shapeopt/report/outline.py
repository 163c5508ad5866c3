"""What there is to say about each kind of result, whatever the form."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from shapeopt.report import details, speed
from shapeopt.report.data import Deployment, Report, RuleInfo, Tuning
from shapeopt.report.document import Block, Heading, Line, Table
from shapeopt.report.wording import counted, feed, interval, placement, size, some
from shapeopt.rewrite.registry import RULES
from shapeopt.rewrite.target import Target
from shapeopt.runtime.benchmark import Benchmark
from shapeopt.verification.outcome import Drift, Verification

Subject = Report | Verification | Benchmark | Sequence[RuleInfo]

_FIGURES: dict[str, tuple[str, Callable[[int], str]]] = {
    "nodes": ("nodes", "{:,}".format),
    "all_kernels": ("kernels", "{:,}".format),
    "bytes_moved": ("bytes moved", size),
    "peak_bytes": ("activation memory", size),
    "file_bytes": ("file size", size),
}
_FROM_SIZES = ("bytes_moved", "peak_bytes")
_SIZES_SHOWN = 6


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
            yield from speed.outline(subject)
        case _:
            yield from _rules(subject)


def summary(report: Report) -> Iterator[Block]:
    files = " -> ".join(filter(None, (report.model or "model", report.output)))
    yield Heading(f"{files}: {report.status}" + f" (target {report.target})" * bool(report.target))
    if report.verification:
        yield from _unloadable(report.verification)
    if report.before and report.after:
        yield from _figures(report)
        yield from _growth(report)
    if report.fixed_axes:
        yield Line(f"fixed: {', '.join(report.fixed_axes)}")
    if report.resized_axes:
        yield Line(f"new size: {', '.join(report.resized_axes)}")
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
    if report.deployment:
        yield from _deployment(report.deployment, report.target)
    if report.tuning:
        yield from _tuning(report.tuning)
    if _is_for_cpu_kernels(report):
        yield Line("written for onnxruntime's CPU kernels; converters and phones want --target portable", "faint")
    for benchmark in report.benchmarks:
        yield from speed.headline(benchmark)
    yield from (Line(f"hint: {hint}", "warning") for hint in report.hints)
    if report.error:
        yield Line(f"error: {report.error}", "bad")
    elif report.status == "optimized" and not report.benchmarks and not report.tuning:
        how = f": {report.bench_command}" if report.bench_command else ", optimize with --bench"
        yield Line(f"to measure the speedup{how}")


def _is_for_cpu_kernels(report: Report) -> bool:
    """The lines on `--deploy` and `--tune` have a stronger warning of their own."""
    is_plain = report.target in ("cpu", "web") and not (report.error or report.deployment or report.tuning)
    return is_plain and any(RULES[rule].target is not Target for rule in report.rules)


def known_figures(report: Report) -> Iterator[tuple[str, int, int, Callable[[int], str]]]:
    """Each with its label, its values before and after, and its spelling."""
    assert report.before and report.after
    for name, (label, spell) in _FIGURES.items():
        if name not in _FROM_SIZES or (report.before.sizes_known and report.after.sizes_known):
            yield label, getattr(report.before, name), getattr(report.after, name), spell


def _figures(report: Report) -> Iterator[Block]:
    """Bytes moved are easily taken for speed, so they are shown only beside the rewrites that save them."""
    figures = [each for each in known_figures(report) if each[0] != "bytes moved" or report.rewrites is not None]
    rows = [(label, spell(old), spell(new), change(old, new)) for label, old, new, spell in figures]
    yield Table(("", "before", "after", "change"), rows, "<>>>")
    if report.guessed_sizes and any(label == "activation memory" for label, *_ in figures):
        sizes = [f"{name}={report.assumed_sizes[name]}" for name in report.guessed_sizes]
        yield Line(f"assuming {some(sizes, _SIZES_SHOWN)}; --test-shape sets others", "faint")


def _growth(report: Report) -> Iterator[Block]:
    """What more nodes are good for."""
    before, after, causes = report.before, report.after, report.added_nodes
    if not (before and after and after.nodes > before.nodes):
        return
    changes = {label: change(old, new) for label, old, new, _ in known_figures(report)}
    gains = [f"{label} {text}" for label, text in changes.items() if text.startswith("-")]
    if gains or causes:
        reason = ", ".join(gains) or "forms that the target prefers"
        yield Line(f"{counted(after.nodes - before.nodes, 'node')} more, for {reason}")
    for cause in causes:
        if cause.count > causes[0].count / 3:
            yield Line(f"{cause.rule} adds {cause.count:,}: {cause.purpose}", "faint", 1)


def change(old: int, new: int) -> str:
    return f"{new / old - 1:+.0%}" if old and abs(new - old) > old / 200 else ""


def _deployment(taken: Deployment, target: str | None) -> Iterator[Block]:
    if taken.sites:
        rules = some([f"{rule} {count:,}" for rule, count in taken.sites.items()])
        yield Line(f"deployed: {counted(sum(taken.sites.values()), 'site')} changed by estimate: {rules}", "good")
        memory = f"takes {size(taken.extra_bytes)} more once loaded, and " * (taken.extra_bytes > 0)
        yield Line(f"note: it {memory}may be slower off target {target}; do not quantize or convert it", "warning")
    else:
        yield Line("deployed: nothing is known to be faster than the default result")
    if taken.wanted_bytes:
        yield Line(f"note: it would gain more with {size(taken.wanted_bytes)} of --tune-memory", "warning")


def _tuning(found: Tuning) -> Iterator[Block]:
    machine, sites = found.machine, counted(found.changed, "site")
    effort = f"{counted(found.trials, 'trial')} in {found.seconds:.0f} s" + f" at {feed(found.feed)}" * bool(found.feed)
    if found.replayed:
        yield Line(f"choices replayed: {sites} changed" + f", as tuned at {feed(found.feed)}" * bool(found.feed))
    elif not found.sites and found.ran_out:
        kept = "the result is that of --deploy" if found.changed else "the result is the untuned one"
        yield Line(f"not tuned: no alternative could be timed in {found.seconds:.0f} s, so {kept}", "warning")
    elif found.speedup:
        memory = f", {size(found.extra_bytes)} more once loaded" * (found.extra_bytes > 0)
        yield Line(f"tuned: {interval(found.speedup, 'x')} as fast as untuned, with {sites} changed{memory}", "good")
        yield Line(effort + "; nothing surely beat the picks of --deploy" * (not found.improved), "faint", 1)
    elif found.improved:
        yield Line(f"tuned: faster than the result of --deploy, with {sites} changed; {effort}", "good")
    else:
        start = "the result of --deploy" if found.changed else "the untuned result"
        yield Line(f"tuned: nothing was surely faster than {start}; {effort}")
    if found.ran_out:
        yield Line("note: --tune-seconds ran out before all was tried", "warning")
    if found.changed:
        threads = f", {counted(machine.threads, 'thread')}" * bool(machine.threads)
        where = f"{machine.processor}, {machine.runtime} on {machine.provider}{threads}"
        yield Line(f"note: the result is for one machine ({where}); do not quantize or convert it", "warning")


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
    for provider, nodes in found.providers.items():
        if provider != "cpu" and nodes:
            yield Line(f"nodes run with {provider}: {placement(nodes)}")
    if coverage.nodes_run < coverage.nodes:
        cut = f"; cut at {some(coverage.cut_operators)}" * bool(coverage.cut_operators)
        yield Line(f"note: {coverage.nodes_run:,} of the original's {coverage.nodes:,} nodes ran{cut}", "warning")
    yield from (Line(f"note: {note}", "warning") for note in found.notes)


def _drift(drift: Drift) -> str:
    if drift.reshaped:
        return f"output '{drift.output}' changes its shape"
    return f"output '{drift.output}' moves by {drift.difference:.2g}, where its values reach {drift.magnitude:.3g}"


def _rules(rules: Sequence[RuleInfo]) -> Iterator[Block]:
    for stage, members in groupby(rules, lambda rule: rule.stage):
        yield Heading(stage, 2)
        for rule in members:
            yield Line(rule.name + " (not exact)" * (not rule.exact), "good", 1)
            yield from (Line(line, indent=2) for line in rule.doc.splitlines() if line)
