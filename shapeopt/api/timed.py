"""Time models as the options ask: for `bench`, and for `optimize` with `--bench` or `--max-slowdown`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from shapeopt.api.options import Options, Progress
from shapeopt.errors import CannotVerify
from shapeopt.formats.model import Model
from shapeopt.pipeline.requested import prepared
from shapeopt.runtime import timing
from shapeopt.runtime.benchmark import Benchmark
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.timing import Advisor, Effort
from shapeopt.tuning.sizes import bench_shapes, guessed_axes


def timed(
    models: Sequence[tuple[Model, Path | None]],
    options: Options,
    effort: Effort,
    progress: Progress,
    advisor: Advisor | None = None,
) -> list[Benchmark]:
    """At the size profile, but with one new token for a decoder, and smaller if a run would take seconds."""
    settings, guesses = options.part(VerifySettings), Options(test_shapes=options.test_shapes)
    pickiest = min((model for model, _ in models), key=timing.free_axes)
    guessed = [] if options.input_data else [*dict(guessed_axes(pickiest, options.test_shapes))]

    def at(shapes: Mapping[str, Sequence[int]]) -> list[Benchmark]:
        found = timing.benchmark(models, replace(settings, test_shapes=shapes), effort, progress, advisor)
        return [replace(each, guessed_inputs=guessed) for each in found]

    if guessed and not effort.is_gate and (better := bench_shapes(prepared(pickiest, guesses)[0], guesses)):
        with suppress(CannotVerify):  # the model may refuse them
            return at(better)
    return at(settings.test_shapes)
