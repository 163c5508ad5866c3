"""`optimize` and `inspect`: the ways to start a run."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx import ModelProto

from shapeopt.api.options import Options, Progress
from shapeopt.api.run import Run
from shapeopt.api.source import PathLike, Source
from shapeopt.formats.model import Model
from shapeopt.report.data import Report


class Result:
    def __init__(self, report: Report, outcome: Callable[[], Model] | Exception) -> None:
        self.report, self._outcome = report, outcome

    @property
    def error(self) -> Exception | None:
        return self._outcome if isinstance(self._outcome, Exception) else None

    @cached_property
    def model(self) -> ModelProto:
        """The optimized model with all its weights, which are read when this is first used."""
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome().to_proto()


def optimize(
    model: Source,
    output: PathLike | None = None,
    options: Options | None = None,
    *,
    progress: Progress = lambda _: None,
    **changes: Any,
) -> Result:
    """Optimize `model`, which is not changed, verify the result, and write it to `output` if that is given.

    Any field of `Options` can be a keyword. Raises BadInput, CheckFailed or CannotVerify, and then writes nothing.
    """
    result = try_optimize(model, output, options, progress=progress, **changes)
    if result.error:
        raise result.error
    return result


def try_optimize(
    model: Source,
    output: PathLike | None = None,
    options: Options | None = None,
    *,
    progress: Progress = lambda _: None,
    **changes: Any,
) -> Result:
    """As `optimize`, but an error is returned, with a report of all that was found before it."""
    report = Report(model=None if isinstance(model, ModelProto) else str(model))
    try:
        run = Run(
            model, None if output is None else Path(output), replace(options or Options(), **changes), report, progress
        )
        return Result(report, run.carry_out())
    except Exception as error:
        report.fail(error)
        return Result(report, error)


def inspect(model: Source, options: Options | None = None, **changes: Any) -> Report:
    """What `optimize` would do, with each rewrite and each near miss. Nothing is run or written."""
    changes.setdefault("verify", False)
    changes.setdefault("show", options.show if options and options.show else ("rewrites", "why"))
    return optimize(model, None, options, **changes).report
