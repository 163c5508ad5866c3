"""One run, from the model to the committed output. Its report fills in as it goes."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from shapeopt import pipeline
from shapeopt.api import budgets, validity
from shapeopt.api.options import Options
from shapeopt.api.source import Source, read
from shapeopt.errors import BadInput, CheckFailed, ShapeoptError
from shapeopt.formats import prepare, save
from shapeopt.formats.model import Model
from shapeopt.formats.wiring import same_wiring
from shapeopt.interface import prepared
from shapeopt.report import measure
from shapeopt.report.data import Report
from shapeopt.runtime.settings import VerifySettings

if TYPE_CHECKING:
    from shapeopt.api.judge import Judge

Progress = Callable[[str], None]


class Run:
    def __init__(self, options: Options, report: Report, progress: Progress) -> None:
        self.options, self.report, self.progress = options, report, progress
        report.target = options.target

    def carry_out(self, source: Source, output: Path | None) -> Callable[[], Model]:
        """Returns a way to get the result."""
        options, report = self.options, self.report
        if options.fail_if_changed:
            output = None
        self.progress("reading")
        loaded = read(source)
        if output:
            save.check_writable(output)
        reference, report.fixed_axes = prepared(loaded, options)
        on_disk = loaded.path if reference is loaded else None
        judge = self._judge(reference, on_disk) if options.verify and not options.fail_if_changed else None
        result = self._rewrite(reference, measure.stored_bytes(loaded))
        if not output:
            self._accept((reference, on_disk), (result, None), judge)
            return lambda: result
        self.progress("writing")
        with save.stage(result, output, options.part(save.Layout)) as staged:
            self._accept((reference, on_disk), (result, staged), judge)
            staged.commit()
        report.output = str(output)
        return partial(read, output.absolute())  # the old files, which `result` reads, may be gone

    def _judge(self, reference: Model, path: Path | None) -> Judge:
        from shapeopt.api.judge import Judge  # only a run that verifies imports onnxruntime

        return Judge(reference, path, self.options, self.progress)

    def _rewrite(self, reference: Model, file_bytes: int) -> Model:
        self.progress("rewriting")
        with _collector_paused():
            try:
                rewritten = pipeline.rewrite(reference, self.options)
            except Exception as error:
                if not isinstance(error, ShapeoptError) and (fault := validity.fault(reference)):
                    raise BadInput(f"{reference.path or 'the model'}: is not valid ONNX: {fault}") from error
                raise
            self._describe(reference, rewritten, file_bytes)
        return rewritten.model

    def _describe(self, reference: Model, rewritten: pipeline.Rewritten, file_bytes: int) -> None:
        report, inlined = self.report, prepare.inline_functions(reference)
        report.before = before = measure.figures(inlined, rewritten.before, file_bytes)
        report.after = after = measure.figures(rewritten.model, rewritten.after, 0)
        same = before.operators == after.operators and same_wiring(reference.proto.graph, rewritten.model.proto.graph)
        report.status = "unchanged" if same else "optimized"
        firings = [] if same else rewritten.trace.firings
        report.rules = measure.tally(firing.rule for firing in firings)
        if defaults := prepare.overridable(reference.proto.graph):
            report.hints.append(
                f"{len(defaults):,} of the weights are listed as inputs, so no rule may change them: "
                "--freeze-initializers makes them constants"
            )
        if self.options.show:
            from shapeopt.report.explain import explain

            explain(report, self.options, firings, rewritten.trace.refusals, rewritten.after)

    def _accept(
        self, original: tuple[Model, Path | None], candidate: tuple[Model, save.Staged | None], judge: Judge | None
    ) -> None:
        """Raises unless the result may be handed over."""
        options, report, (result, staged) = self.options, self.report, candidate
        assert report.after
        report.after.file_bytes = staged.size if staged else measure.inline_bytes(result)
        path = staged.path if staged else None
        if judge:
            report.verification = judge.check(result, path)
            if mismatch := report.verification.mismatch:
                report.blame = judge.blame()
                raise CheckFailed(f"the result is wrong: {mismatch}" + (f"; {report.blame}" if report.blame else ""))
        if options.max_slowdown is not None:
            from shapeopt.runtime.timing import benchmark

            settings = options.part(VerifySettings)
            report.benchmarks = benchmark([original, (result, path)], settings, progress=self.progress)
        if exceeded := list(budgets.exceeded(options, report, result)):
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
