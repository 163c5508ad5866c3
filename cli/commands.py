"""The commands. Each returns its exit status."""

from __future__ import annotations

import gc
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import click

import shapeopt

from . import flags, outputs, reports, signals, terminal
from .flags import Command, chosen, printing
from .reports import ReportFiles

_PATH = click.Path(path_type=Path, readable=False)  # the API says what is wrong with a file
_quiet = click.option("-q", "--quiet", is_flag=True, help="Print only errors.")
_json = click.option("--json", is_flag=True, help="Print JSON.")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=printing(lambda _: f"shapeopt {shapeopt.__version__}"),
    help="Show the version and exit.",
)
@click.help_option("-h", "--help", callback=printing(click.Context.get_help))
def program() -> None:
    """Make ONNX models smaller and faster, and verify the result.

    \b
    Exit status: 0 done; 1 a mismatch or a budget; 2 bad usage or a bad file; 3 could not verify.
    """


@program.command(
    cls=Command,
    params=[*flags.OPTIMIZING, *reports.FLAGS],
    usual="--output --out-dir --target --deploy --bench --input-shape --test-shape --input-data --provider --verify "
    "--report --html",
)
@click.argument("models", nargs=-1, required=True, type=_PATH, metavar="MODEL...")
@click.option("-o", "--output", type=_PATH, help="The file to write: MODEL.opt.onnx by default. It may be MODEL.")
@click.option("--out-dir", type=_PATH, help="Write each model, or a whole folder, into this folder.")
@click.option("--verify/--no-verify", default=True, help="Run both models and compare them: on by default.")
@click.option("--bench", is_flag=True, help="Time both models, and print the speedup and the load time.")
@click.option("--fail-if-changed", is_flag=True, help="Write nothing, and give status 1 if a model can be improved.")
@_quiet
def optimize(
    models: tuple[Path, ...],
    output: Path | None,
    out_dir: Path | None,
    quiet: bool,
    report: Path | None,
    summary: Path | None,
    html: Path | None,
    **given: Any,
) -> int:
    """Optimize MODEL, verify the result, and write it.

    MODEL may be a folder: its models are optimized and its other files copied, into --out-dir.
    If anything fails, that model is not written. Flags that take names or files can be repeated.
    """
    tree = outputs.plan(models, output, out_dir, writes=not given["fail_if_changed"])
    files = _report_files(ReportFiles(report, summary, html), tree.models, given, tree.outputs, tree.copies)
    if out_dir and tree.outputs:
        tree.lay_out()
        for file, cause in () if quiet else tree.left_behind.items():
            terminal.complain(f"{file} is not copied: {cause}", "warning")
    given["shared_data"] = tuple(tree.shared_data)
    with files.collecting() as found, ExitStack() as at_end:
        at_end.callback(tree.tidy)
        for model, target in zip_longest(tree.models, tree.outputs):
            if found:
                signals.release()
                gc.collect()  # the graphs of the last model
            result = _run(model, target, quiet, **given, show=("rewrites", "why") if html else ())
            found.append(result.report)
            with reports.secondary(found):
                _tell(
                    replace(result.report, rewrites=None, near_misses=None, movement=None, lost_sizes=None),
                    result.error,
                    quiet=quiet,
                )
    return int(max(each.exit_status for each in found))


@program.command(
    cls=Command,
    params=[*flags.FILTERS, *flags.KERNELS, *flags.OPTIMIZING, *reports.FLAGS],
    usual="--why --kernels --all --rule --node --target --deploy --input-shape --test-shape --html --json",
)
@click.argument("model", type=_PATH)
@click.option("--why", is_flag=True, help="Show near misses, lost sizes and the costliest movement that remains.")
@click.option("--kernels", is_flag=True, help="List the result's kernels.")
@click.option("--uops", is_flag=True, help="Print the result's graph.")
@click.option("--all", "everything", is_flag=True, help="Do not shorten lists.")
@click.option("--verify/--no-verify", default=False, help="Run both models and compare them: off by default.")
@_json
@_quiet
def inspect(
    model: Path,
    everything: bool,
    json: bool,
    quiet: bool,
    report: Path | None,
    summary: Path | None,
    html: Path | None,
    **given: Any,
) -> int:
    """Show what `optimize` would do to MODEL. No model is written."""
    asked = [name for name in ("why", "kernels", "uops") if given.pop(name)]
    show = {*asked, "rewrites", "why"} if html else asked or ["rewrites"]
    with _report_files(ReportFiles(report, summary, html), [model], given, [], {}).collecting() as found:
        result = _run(model, None, quiet, **given, show=tuple(show))
        found.append(result.report)
        if json:
            terminal.show(shapeopt.as_json(models=found).rstrip())
        _tell(result.report, result.error, quiet=quiet or json, most=None if everything else 5)
    return result.report.exit_status


@program.command(
    cls=Command,
    params=[*flags.RUNNING, *flags.TOLERANCE, *flags.INTERFACE],
    usual="--input-data --test-shape --input-range --provider --rtol --atol --input-shape --json --quiet",
)
@click.argument("a", type=_PATH)
@click.argument("b", type=_PATH)
@_json
@_quiet
def verify(a: Path, b: Path, json: bool, quiet: bool, **given: Any) -> int:
    """Check that model B computes what model A does.

    B can come from any tool. If its inputs or outputs were changed, say how: those flags are applied to A.
    """
    with terminal.progress(b.name, quiet=quiet) as progress:
        verification = shapeopt.verify(a, b, progress=progress, **chosen(given))
    if json:
        terminal.show(shapeopt.as_json(verification=verification).rstrip())
    elif not quiet:
        terminal.show(_text(verification))
    return 0


@program.command(
    cls=Command,
    params=[*flags.RUNNING, *reports.FLAGS],
    usual="--input-data --test-shape --provider --seconds --threads --advice --html --report --json",
)
@click.argument("a", type=_PATH)
@click.argument("b", type=_PATH, required=False)
@click.option("--seconds", type=click.FloatRange(0, 86400), metavar="X", help="How long to time each provider: 3.")
@click.option("--threads", type=click.IntRange(0, 4096), metavar="N", help="By default onnxruntime chooses.")
@click.option("--advice/--no-advice", default=True, help="Build and time the ways to make it faster: on by default.")
@_json
def bench(
    a: Path, b: Path | None, json: bool, report: Path | None, summary: Path | None, html: Path | None, **given: Any
) -> int:
    """Time model A, or A and B in turns. Show where the time goes, and what would help."""
    files = _report_files(ReportFiles(report, summary, html), [a, b] if b else [a], given, [], {})
    with files.collecting("benchmarks") as benchmarks, terminal.progress(a.name, quiet=False) as progress:
        benchmarks += shapeopt.bench(a, b, progress=progress, **chosen(given))
    if json:
        terminal.show(shapeopt.as_json(benchmarks=benchmarks).rstrip())
    else:
        terminal.show("\n\n".join(_text(each) for each in benchmarks))
    return 0


@program.command(cls=Command)
@_json
def rules(json: bool) -> int:
    """List the rules, stage by stage."""
    found = shapeopt.rules()
    terminal.show(shapeopt.as_json(rules=found).rstrip() if json else _text(found))
    return 0


def _report_files(
    files: ReportFiles, models: Sequence[Path], given: dict[str, Any], targets: Sequence[Path], copies: dict[Path, Path]
) -> ReportFiles:
    """`files`, once it is sure that nothing is written over a file that is needed."""
    if files.paths or copies or len(targets) > 1:  # a single output is checked by its run
        named = chosen(
            {name: given.get(name) for name in ("input_data", "custom_ops", "external_data", "choices", "tune")}
        )
        shapeopt.check_paths(models, targets, files.paths, copies=copies, **named)
    return files


def _run(model: Path, output: Path | None, quiet: bool, **given: Any) -> shapeopt.Result:
    with terminal.progress(model.name, quiet=quiet) as show:

        def progress(step: str) -> None:
            if step == "committing":
                signals.hold()
            show(step)

        return shapeopt.try_optimize(model, output, progress=progress, **chosen(given))


def _tell(report: shapeopt.Report, error: Exception | None, *, quiet: bool, most: int | None = None) -> None:
    """The report goes to stdout if there is one to speak of, and its error to stderr."""
    try:
        if report.after and not quiet:
            terminal.show(_text(report, most=most, with_error=False))
    finally:
        if error:
            terminal.explain_failure(report, error)


def _text(subject: Any, **settings: Any) -> str:
    return shapeopt.as_text(subject, color=terminal.has_color(sys.stdout), **settings)
