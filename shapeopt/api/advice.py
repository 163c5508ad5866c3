"""What would make a model faster. Each step is built and timed, so the gain is one that this model has shown."""

import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from shapeopt.api.command_lines import RUNNING, command_line
from shapeopt.api.optimize import try_optimize
from shapeopt.api.options import Options, Progress
from shapeopt.formats.edits import prepare
from shapeopt.formats.model import Model
from shapeopt.runtime import isolation
from shapeopt.runtime.benchmark import Outcome, Step
from shapeopt.runtime.inputs import inputs_of, shapes_of
from shapeopt.runtime.session import Refused, Values
from shapeopt.runtime.stopwatch import Stopwatch

Answer = TypeVar("Answer")
Changes = Mapping[str, Any]  # to the options

LEAST_GAIN = 1.04  # two sessions of one model can differ by half as much
_TIME_FOR_STEPS = 8  # times the benchmark's `seconds`
_RACE_SHARE, _LEAST_RUNS = 1 / 3, 3


class Candidate(NamedTuple):
    name: str
    changes: Changes
    price: str


def advise(
    model: Model, name: str, options: Options, seconds: float, progress: Progress, stopwatch: Stopwatch, path: Path
) -> list[Step]:
    """`name` is what the user calls `model`, and `path` holds it as it was timed."""
    providers = [stopwatch.engine.provider]
    running = {name: getattr(options, name) for name in RUNNING} | {"providers": providers}
    with tempfile.TemporaryDirectory() as folder:
        climb, steps = _Climb(stopwatch, path.absolute(), running, Path(folder), seconds), []
        for step, changes, price in _candidates(
            model, stopwatch.feed, replace(options, providers=providers).implied_target
        ):
            progress(f"trying {step}")
            command = command_line("optimize", [name], {**climb.options, **changes})
            steps.append(Step(step, command, *climb.attempt(changes), price))
        return steps


class _Climb:
    """Tries each change on top of the best so far. All runs in the worker, which is stopped when the time is up."""

    def __init__(self, stopwatch: Stopwatch, source: Path, options: Changes, folder: Path, seconds: float) -> None:
        self.options, self._best, self._speedup = options, source, 1.0
        self._stopwatch, self._source, self._folder, self._seconds = stopwatch, source, folder, seconds
        self._deadline = time.monotonic() + _TIME_FOR_STEPS * seconds
        self._seen: list[object] = [None]

    def attempt(self, changes: Changes) -> tuple[Outcome, float | None]:
        options, path = {**self.options, **changes}, self._folder / f"{len(self._seen)}.onnx"
        try:
            if (outline := self._in_worker(_build, self._source, path, options)) in self._seen:
                return "no faster", None
            self._seen.append(outline)
            race = [self._best, path], _RACE_SHARE * self._seconds, _LEAST_RUNS
            times = self._in_worker(self._stopwatch.interleaved, *race)
        except Refused:
            return "failed" if time.monotonic() < self._deadline else "out of time", None
        gain = statistics.median(old / new for old, new in zip(*times))
        if gain < LEAST_GAIN:
            return "no faster", gain * self._speedup
        self.options, self._best, self._speedup = options, path, gain * self._speedup
        return "faster", self._speedup

    def _in_worker(self, function: Callable[..., Answer], *arguments: object) -> Answer:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise Refused
        return isolation.call(function, arguments, left)


def _candidates(model: Model, feed: Values, target: str) -> Iterator[Candidate]:
    """Those that give up least come first."""
    yield Candidate("optimize", {}, "")
    has_defaults = model.proto.ir_version >= 4 and prepare.overridable(model.proto.graph)
    if has_defaults and not prepare.lists_weights_by_habit(model.proto):
        yield Candidate("--freeze-initializers", {"freeze_initializers": True}, "its weights can no longer be fed")
    if target in ("cpu", "web"):
        yield Candidate("--deploy", {"deploy": True}, "it takes more memory, and is not for quantizing or converting")
    tensors = [spec for spec in inputs_of(model.proto) if spec.container == "tensor" and spec.name in feed]
    free = {
        spec.name: shapes_of(feed)[spec.name] for spec in tensors if any(isinstance(n, str) for n in spec.dims or ())
    }
    if free and not any(re.search("past|cache", name) for name in free):  # a decoder's cache grows with each step
        yield Candidate("fixed sizes", {"input_shapes": free}, "it takes only these sizes")
    yield Candidate("--contrib", {"contrib": True}, "only onnxruntime runs it")


def _build(source: Path, output: Path, options: Changes) -> object:
    """What tells this result from another, or None if it is no other than the source."""
    report = try_optimize(source, output, verify=False, **options).report
    if report.error:
        raise Refused(report.error)
    is_new = report.status == "optimized" or report.fixed_axes or options.get("freeze_initializers")
    return (report.rules, report.fixed_axes, report.after) if is_new else None
