"""One run, from the model to the committed output. Its report fills in as it goes."""

import copy
import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from shapeopt import pipeline
from shapeopt.api import budgets, choices, paths, validity
from shapeopt.api.backoff import Backoff, Firings, Outcome, Plan
from shapeopt.api.command_lines import RUNNING, command_line
from shapeopt.api.options import Options, Progress
from shapeopt.api.reference import reference_for
from shapeopt.api.source import Source, read
from shapeopt.errors import BadInput, CannotVerify, CheckFailed, ShapeoptError
from shapeopt.formats.disk.stored import File
from shapeopt.formats.edits import prepare
from shapeopt.formats.edits.functions import inline_functions
from shapeopt.formats.model import Model
from shapeopt.formats.writing import save
from shapeopt.report import measure
from shapeopt.report.data import Report
from shapeopt.runtime.inputs import inputs_of
from shapeopt.runtime.settings import VerifySettings


class Run:
    """What only some runs need, onnxruntime above all, is imported where it is used."""

    def __init__(
        self, source: Source, output: Path | None, options: Options, report: Report, progress: Progress
    ) -> None:
        self._options, self._report, self._progress = options, report, progress
        report.target = options.target
        progress("reading")
        self._loaded = loaded = read(source)
        self._files = [File.at(loaded.path), *loaded.data_files.values()] if loaded.path else []
        self._file_bytes = measure.stored_bytes(loaded)
        self._output = None if options.fail_if_changed else output
        if self._output:
            save.check_writable(self._output)
            paths.check_output(self._output, loaded, options)
        checks = options.verify and not options.fail_if_changed
        reference = reference_for(loaded, options, progress, checks=checks)
        self._reference, report.fixed_axes, report.resized_axes, report.batch_axes, self._as_read, hints = reference
        report.hints += hints
        self._notes = reference.notes
        self._on_disk = loaded.path if self._reference is loaded else None
        self._running = {name: getattr(options, name) for name in RUNNING}  # as the user gave them
        self._options = options = _with_profile(options, self._reference)
        with _collector_paused():
            self._choices = choices.Choices(self._reference, self._on_disk, options, report, progress)
        self._plan = self._choices.plan  # of the result
        if defaults := prepare.overridable(self._reference.proto.graph):
            report.hints.append(
                f"the inputs list {len(defaults):,} of the weights, so no rule may change them; "
                "--freeze-initializers makes them constants"
            )
        self._is_frozen = not defaults and prepare.lists_weights_by_habit(loaded.proto)
        if self._is_frozen and options.freeze_initializers is None:
            report.hints.append(
                f"the exporter listed all {len(prepare.overridable(loaded.proto.graph)):,} weights as inputs, "
                "and they are now constants; --no-freeze-initializers keeps them"
            )
        self._task = ""  # what a further attempt is for
        self._result = self._reference
        self._staged: save.Staged | None = None
        self._staging = ExitStack()
        self._checker = None
        if checks:
            from shapeopt.api.checker import ResultChecker

            self._checker = ResultChecker(
                self._reference, self._on_disk, options, lambda step: progress(f"{self._task or 'verifying'}: {step}")
            )

    def carry_out(self) -> Callable[[], Model]:
        """Returns a way to get the result."""
        with self._staging:
            self._settle()
            self._time()
            self._check_budgets()
            self._choices.store()
            if not (self._staged and self._output):
                result = self._result
                return lambda: result
            self._progress("committing")
            self._staged.commit()
        self._report.output = str(self._output)
        if (source := self._report.model) and self._is_comparable and self._output.resolve() != Path(source).resolve():
            self._report.bench_command = command_line("bench", [source, self._output], self._running)
        return partial(read, self._output.absolute())  # the old files, which the result reads, may be gone

    def _settle(self) -> None:
        """Stage a result that may be handed over, or raise."""
        report, plan = self._report, self._choices.plan
        try:
            outcome = self._propose(plan, "")
        except CannotVerify as error:
            if report.status != "unchanged" or self._options.opset is not None:
                raise
            self._stage_original()  # which needs no proof
            report.hints.append(f"nothing changed, so it does not matter that {error}")
            return
        if not outcome.mismatch:
            return
        backoff, first = Backoff(plan, outcome, self._probe, self._propose), copy.copy(report)
        try:
            if self._options.strict:
                raise backoff.explain()
            backoff.recover()
        except ShapeoptError:  # the report is of the result that was asked for, not of the last attempt
            vars(report).update(vars(first), blame=backoff.blame)
            raise
        if not self._choices.hold_after(self._plan, self._result):
            self._settle()

    def _propose(self, plan: Plan, task: str) -> Outcome:
        """Make a result, stage it in place of the last, and verify it there."""
        self._plan, self._report.left_out = plan, list(plan.omissions)
        result, firings = self._rewrite(plan, task, self._describe)
        if plan.as_read:
            self._stage_original()
        else:
            self._stage(result)
        if not self._checker:
            return Outcome("", firings)
        try:
            self._report.verification = self._checker.check(self._result, self._staged.path if self._staged else None)
        except CannotVerify:
            self._check_files()
            raise
        self._report.verification.notes.extend(self._notes)
        if mismatch := self._report.verification.mismatch:
            self._check_files()
        return Outcome(mismatch, firings)

    def _probe(self, plan: Plan, task: str) -> Outcome:
        assert self._checker
        result, firings = self._rewrite(plan, task, lambda _: None)
        return Outcome(self._checker.check(result).mismatch, firings)

    def _rewrite(self, plan: Plan, task: str, describe: Callable[[pipeline.Rewritten], None]) -> tuple[Model, Firings]:
        self._task = task
        self._tell("rewriting")
        if task:
            gc.collect()  # the last attempt's arena
        with _collector_paused():
            try:
                rewritten = pipeline.rewrite(self._reference, plan.options, plan.limit, plan.left_out, plan.picks)
            except Exception as error:
                if not isinstance(error, ShapeoptError) and (fault := validity.fault(self._reference)):
                    raise BadInput(f"{self._report.model or 'the model'}: is not valid ONNX: {fault}") from error
                raise
            describe(rewritten)
            return rewritten.model, [(firing.site, firing.origins) for firing in rewritten.trace.firings]

    def _tell(self, step: str) -> None:
        self._progress(f"{self._task}: {step}" if self._task else step)

    def _describe(self, rewritten: pipeline.Rewritten) -> None:
        report = self._report
        as_read = inline_functions(self._as_read)
        report.before = measure.figures(as_read, rewritten.before, self._file_bytes, rewritten.trace.firings)
        report.after = measure.figures(rewritten.model, rewritten.after, file_bytes=0)  # known once it is laid out
        shapes = self._plan.options.test_shapes
        report.assumed_sizes, report.guessed_sizes = measure.assumed_sizes(self._reference, rewritten.before, shapes)
        same = rewritten.is_unchanged and not (report.batch_axes or report.resized_axes) and not self._is_frozen
        report.status = "unchanged" if same else "optimized"
        firings = [] if same else rewritten.trace.firings
        report.rules = measure.tally(firing.rule for firing in firings)
        report.added_nodes = measure.added_nodes(firings) if report.after.nodes > report.before.nodes else []
        hints = [f"rewriting stopped after {cap}, so it may have missed something" for cap in rewritten.trace.caps]
        hints += choices.describe(report, rewritten, self._plan.picks)
        report.hints += [hint for hint in hints if hint not in report.hints]
        if self._options.show:
            from shapeopt.report.explain import explain

            explain(report, self._options, firings, rewritten.trace.refusals, rewritten.after)

    def _stage(self, result: Model) -> None:
        assert self._report.after
        self._result = result
        self._staging.close()
        if self._output:
            self._tell("writing")
            self._staged = self._staging.enter_context(
                save.stage(result, self._output, self._options.part(save.Layout))
            )
            paths.check_spared(self._staged.data_files, self._options)
        self._report.after.file_bytes = self._staged.size if self._staged else measure.inline_bytes(result)

    def _stage_original(self) -> None:
        self._report.status, self._report.after = "unchanged", copy.copy(self._report.before)
        self._report.added_nodes = []
        self._stage(self._reference)

    def _check_files(self) -> None:
        """A file that another process has changed explains a failure better than any rule."""
        if self._staged:
            self._staged.check_intact()
        for file in self._files:
            with file.open():
                pass

    @property
    def _is_comparable(self) -> bool:
        """Whether the model as it was read does the same work as the result, on any feed of the result."""
        if self._options.inputs or self._options.outputs:
            return False
        old, new = ({spec.name: spec.dims or () for spec in inputs_of(m.proto)} for m in (self._loaded, self._result))
        return all(isinstance(was, str) or was == now for name in new for was, now in zip(old[name], new[name]))

    def _time(self) -> None:
        """`--bench` counts the gain of fixed sizes and frozen weights too. A budget is for the rewrites alone."""
        options, is_gate = self._options, self._options.max_slowdown is not None
        if not (options.bench or is_gate) or self._result is self._reference:
            return
        from shapeopt.api.timed import timed
        from shapeopt.runtime.timing import Effort

        is_as_read = self._is_comparable and not is_gate
        original = (self._loaded, self._loaded.path) if is_as_read else (self._reference, self._on_disk)
        models = [original, (self._result, self._staged.path if self._staged else None)]
        effort = Effort(threads=options.threads, in_depth=options.bench, is_gate=is_gate)
        try:
            self._report.benchmarks = timed(models, options, effort, self._progress)
        except CannotVerify as error:
            if is_gate:
                raise
            self._report.hints.append(f"--bench timed nothing, since {error}")

    def _check_budgets(self) -> None:
        if exceeded := list(budgets.exceeded(self._options, self._report, self._result)):
            raise CheckFailed("; ".join(exceeded))


def _with_profile(options: Options, model: Model) -> Options:
    """`options`, whose test shapes also have those of the first given feed."""
    if not (options.input_data or options.test_shapes):
        return options
    from shapeopt.runtime.feeds.given import given_shapes

    return replace(options, test_shapes=given_shapes(options.part(VerifySettings), model.proto))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The arena keeps every UOp alive, so the collector would walk them again and again and free none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
