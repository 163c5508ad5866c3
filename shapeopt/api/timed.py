"""Time models as the options ask: for `bench`, and for `optimize` with `--bench` or `--max-slowdown`."""

from collections.abc import Sequence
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
from shapeopt.tuning.sizes import bench_shapes


def timed(
    models: Sequence[tuple[Model, Path | None]],
    options: Options,
    effort: Effort,
    progress: Progress,
    advisor: Advisor | None = None,
) -> list[Benchmark]:
    """At the size profile, or at smaller sizes if its guesses would make a run take seconds."""
    settings, guesses = options.part(VerifySettings), Options(test_shapes=options.test_shapes)
    pickiest = min((model for model, _ in models), key=timing.free_axes)
    if not (options.input_data or effort.is_gate) and (
        smaller := bench_shapes(prepared(pickiest, guesses)[0], guesses)
    ):
        with suppress(CannotVerify):  # the model may refuse them
            return timing.benchmark(models, replace(settings, test_shapes=smaller), effort, progress, advisor)
    return timing.benchmark(models, settings, effort, progress, advisor)
