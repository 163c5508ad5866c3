"""One run, from the model to the committed output. Its report fills in as it goes."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from shapeopt import pipeline
from shapeopt.api import budgets, validity
from shapeopt.api.options import Options, Progress
from shapeopt.api.source import Source, read
from shapeopt.errors import BadInput, CheckFailed, ShapeoptError
from shapeopt.formats import prepare, save
from shapeopt.formats.functions import inline_functions
from shapeopt.formats.model import Model
from shapeopt.formats.wiring import same_wiring
from shapeopt.interface import prepared
from shapeopt.report import measure
from shapeopt.report.data import Report
from shapeopt.runtime.settings import VerifySettings


class Run:
    """What only some runs need, onnxruntime above all, is imported where it is used."""

    def __init__(self, source: Source, options: Options, report: Report, progress: Progress) -> None:
        self._options, self._report, self._progress = options, report, progress
        report.target = options.target
        progress("reading")
        loaded = read(source)
        self._file_bytes = measure.stored_bytes(loaded)
        self._reference, report.fixed_axes = prepared(loaded, options)
        self._on_disk = loaded.path if self._reference is loaded else None
        if options.tune:
            from shapeopt.api.tune import tuned

            self._options = options = tuned(self._reference, options, report, progress)
        self._examiner = None
        if options.verify and not options.fail_if_changed:
            from shapeopt.api.examiner import Examiner

            self._examiner = Examiner(self._reference, self._on_disk, options, progress)

    def carry_out(self, output: Path | None) -> Callable[[], Model]:
        """Returns a way to get the result."""
        if output is None or self._options.fail_if_changed:
            self._accept(result := self._rewrite(), None)
            return lambda: result
        save.check_writable(output)
        result = self._rewrite()
        self._progress("writing")
        with save.stage(result, output, self._options.part(save.Layout)) as staged:
            self._accept(result, staged)
            staged.commit()
        self._report.output = str(output)
        return partial(read, output.absolute())  # the old files, which `result` reads, may be gone

    def _rewrite(self) -> Model:
        self._progress("rewriting")
        with _collector_paused():
            try:
                rewritten = pipeline.rewrite(self._reference, self._options)
            except Exception as error:
                if not isinstance(error, ShapeoptError) and (fault := validity.fault(self._reference)):
                    raise BadInput(f"{self._report.model or 'the model'}: is not valid ONNX: {fault}") from error
                raise
            self._describe(rewritten)
        return rewritten.model

    def _describe(self, rewritten: pipeline.Rewritten) -> None:
        report, graph = self._report, self._reference.proto.graph
        report.before = measure.figures(inline_functions(self._reference), rewritten.before, self._file_bytes)
        report.after = measure.figures(rewritten.model, rewritten.after, file_bytes=0)  # known once it is laid out
        same = report.before.operators == report.after.operators and same_wiring(graph, rewritten.model.proto.graph)
        report.status = "unchanged" if same else "optimized"
        firings = [] if same else rewritten.trace.firings
        report.rules = measure.tally(firing.rule for firing in firings)
        if defaults := prepare.overridable(graph):
            report.hints.append(
                f"the inputs list {len(defaults):,} of the weights, so no rule may change them; "
                "--freeze-initializers makes them constants"
            )
        if self._options.show:
            from shapeopt.report.explain import explain

            explain(report, self._options, firings, rewritten.trace.refusals, rewritten.after)

    def _accept(self, result: Model, staged: save.Staged | None) -> None:
        """Raises unless the result may be handed over."""
        report, path = self._report, staged.path if staged else None
        assert report.after
        report.after.file_bytes = staged.size if staged else measure.inline_bytes(result)
        if self._examiner:
            report.verification = self._examiner.check(result, path)
            if mismatch := report.verification.mismatch:
                report.blame = self._examiner.blame()
                raise CheckFailed(f"the result is wrong: {mismatch}" + (f"; {report.blame}" if report.blame else ""))
        if self._options.max_slowdown is not None:
            from shapeopt.runtime.timing import benchmark

            models = [(self._reference, self._on_disk), (result, path)]
            report.benchmarks = benchmark(models, self._options.part(VerifySettings), progress=self._progress)
        if exceeded := list(budgets.exceeded(self._options, report, result)):
            raise CheckFailed("; ".join(exceeded))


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
