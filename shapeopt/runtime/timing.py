"""Time models side by side."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from shapeopt.errors import BadInput
from shapeopt.formats.model import Model
from shapeopt.runtime import edits, isolation, providers
from shapeopt.runtime.benchmark import Benchmark, Estimate, Timing
from shapeopt.runtime.feeds import given
from shapeopt.runtime.feeds.runner import running
from shapeopt.runtime.feeds.search import FeedSearch
from shapeopt.runtime.inputs import inputs_of, shapes_of
from shapeopt.runtime.interface import interface_change
from shapeopt.runtime.refusals import cannot_run
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Engine, Refused, Values
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.stopwatch import Stopwatch, TimedKernel

# Two sessions of one model differ in speed more than two runs of one session, so each sample is a fresh session.
SAMPLES = 5
_STUDENT = 2.776  # the 97.5th percentile of t, with one degree of freedom fewer than there are sessions
_LEAST_RUNS = 3
_PROFILED_RUNS = 5


def benchmark(
    models: Sequence[tuple[Model, Path | None]],
    settings: VerifySettings,
    *,
    seconds: float = 3.0,
    threads: int = 0,
    with_footprints: bool = False,
    progress: Callable[[str], None] = lambda _: None,
) -> list[Benchmark]:
    """Time one or two models, each with its path if it is on disk, for `seconds` on each provider.

    The feed is the first of `input_data`, or a generated one. With `threads` 0, onnxruntime chooses.
    """
    given.check_options(settings)
    chosen = providers.find_all(settings.providers)
    if change := interface_change(models[0][0].proto, models[-1][0].proto):
        raise BadInput(f"the models cannot be timed on one feed: {change}")
    runnables = [edits.made_runnable(Runnable.of(model, path)) for model, path in models]
    try:
        feed = timed_feed(runnables[0], Engine(chosen[0]), settings)
        for runnable in runnables[1:]:  # timed runs are in this process, where nothing could stop an endless one
            runnable.run(Engine(chosen[0]), settings, [feed])
        with ExitStack() as stack:
            paths = [stack.enter_context(runnable.on_disk()) for runnable in runnables]
            results = []
            for provider in chosen:
                progress(f"timing on {providers.short_name(provider)}")
                stopwatch = Stopwatch(Engine(provider, optimized=True), settings, threads, feed)
                results.append(_measure(stopwatch, paths, seconds, with_footprints))
            return results
    except Refused as refusal:
        raise cannot_run(refusal, settings, "the model") from None


def estimate(samples: Sequence[float]) -> Estimate:
    """The geometric mean of one positive figure from each set of sessions."""
    logs = [math.log(sample) for sample in samples]
    middle, margin = statistics.fmean(logs), _STUDENT * statistics.stdev(logs) / math.sqrt(SAMPLES)
    return Estimate(math.exp(middle), math.exp(middle - margin), math.exp(middle + margin))


def operator_times(kernels: Sequence[TimedKernel]) -> dict[str, float]:
    """Milliseconds by operator, the largest first: the median of the runs."""
    alike: dict[str, list[list[float]]] = defaultdict(list)
    for kernel in kernels:
        alike[kernel.operator].append(kernel.seconds)
    medians = {operator: 1000 * statistics.median(map(sum, zip(*times))) for operator, times in alike.items()}
    return dict(sorted(medians.items(), key=lambda item: (-item[1], item[0])))


def timed_feed(
    runnable: Runnable, engine: Engine, settings: VerifySettings, progress: Callable[[str], None] = lambda _: None
) -> Values:
    feeds = given.read_feeds(settings, inputs_of(runnable.model.proto))
    with running(runnable, engine, settings, progress) as runner:
        search = FeedSearch(runner, settings)
        return (search.complete(feeds[0]) if feeds else search.typical()).feed


def _measure(stopwatch: Stopwatch, paths: Sequence[Path], seconds: float, with_footprints: bool) -> Benchmark:
    limit = stopwatch.settings.max_run_seconds
    footprints = [
        isolation.call(stopwatch.footprint, [path], limit, fresh=True) if with_footprints else () for path in paths
    ]
    profiles = [stopwatch.profile(path, 0, _PROFILED_RUNS) for path in paths]
    by_model = list(zip(*(stopwatch.interleaved(paths, seconds / SAMPLES, _LEAST_RUNS) for _ in range(SAMPLES))))
    medians = [[1000 * statistics.median(times) for times in sets] for sets in by_model]
    timings = [
        Timing(estimate(each), sum(map(len, sets)), operator_times(profile.kernels), profile.placement, *footprint)
        for each, sets, profile, footprint in zip(medians, by_model, profiles, footprints)
    ]
    speedup = estimate([a / b for a, b in zip(*medians)]) if len(medians) == 2 else None
    return Benchmark(providers.short_name(stopwatch.engine.provider), shapes_of(stopwatch.feed), timings, speedup)
