"""Time models side by side."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from shapeopt.errors import BadInput
from shapeopt.formats.model import Model
from shapeopt.runtime import edits, isolation, providers
from shapeopt.runtime.benchmark import Benchmark, Estimate, Step, Timing
from shapeopt.runtime.feeds import given
from shapeopt.runtime.feeds.runner import running
from shapeopt.runtime.feeds.search import FeedSearch
from shapeopt.runtime.inputs import inputs_of, shapes_of
from shapeopt.runtime.interface import interface_change
from shapeopt.runtime.layers.trace import TracedProfile, with_layers
from shapeopt.runtime.refusals import cannot_run
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Engine, Refused, Values
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.stopwatch import Profile, Stopwatch, TimedKernel

# Two sessions of one model differ in speed more than two runs of one session, so each sample is a fresh session.
SAMPLES = 5
_STUDENT = {3: 4.303, 4: 3.182, 5: 2.776}  # the 97.5th percentile of t, by the number of samples
_PROFILE_SHARE = 1 / 8  # of the time, for each model

Advisor = Callable[[Stopwatch, Path], list[Step]]  # is given the last model


@dataclass(frozen=True)
class Effort:
    seconds: float = 3.0
    """Of timed runs, on each provider. Opening sessions may take as long again."""
    threads: int = 0
    """With 0, onnxruntime chooses."""
    in_depth: bool = False
    """Also measure the load time, the memory and the time of each layer."""
    is_gate: bool = False
    """A build fails on the result, so every sample gets fresh sessions, however long they take to open."""


def benchmark(
    models: Sequence[tuple[Model, Path | None]],
    settings: VerifySettings,
    effort: Effort,
    progress: Callable[[str], None] = lambda _: None,
    advisor: Advisor | None = None,
) -> list[Benchmark]:
    """Time one or two models, each with its path if it is on disk, on the first of `input_data` or a generated feed."""
    given.check_options(settings)
    chosen = providers.find_all(settings.providers)
    _require_same_inputs(models[0][0], models[-1][0])
    runnables = [edits.made_runnable(Runnable.of(model, path)) for model, path in models]
    pickiest, *others = sorted(runnables, key=lambda runnable: free_axes(runnable.model))
    try:
        feed = timed_feed(pickiest, Engine(chosen[0]), settings, progress)
        for runnable in others:  # timed runs are in this process, where nothing could stop an endless one
            runnable.run(Engine(chosen[0]), settings, [feed])
        with ExitStack() as stack:
            stored = [replace(runnable, path=stack.enter_context(runnable.on_disk())) for runnable in runnables]
            results = []
            for provider in chosen:
                progress(f"timing on {providers.short_name(provider)}")
                stopwatch = Stopwatch(Engine(provider, optimized=True), settings, effort.threads, feed)
                found = _measure(stopwatch, stored, effort)
                results.append(replace(found, advice=advisor and advisor(stopwatch, _path(stored[-1]))))
            return results
    except Refused as refusal:
        raise cannot_run(refusal, settings, "the model") from None


def free_axes(model: Model) -> int:
    return sum(isinstance(size, str) for spec in inputs_of(model.proto) for size in spec.dims or ())


def estimate(samples: Sequence[float]) -> Estimate:
    """The geometric mean of one positive figure from each set of sessions."""
    logs = [math.log(sample) for sample in samples]
    middle, margin = statistics.fmean(logs), _STUDENT[len(logs)] * statistics.stdev(logs) / math.sqrt(len(logs))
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


def _require_same_inputs(first: Model, second: Model) -> None:
    old, new = ({s.name: s.dtype for s in inputs_of(model.proto) if not s.has_default} for model in (first, second))
    if old != new:
        change = interface_change(first.proto, second.proto) or "other inputs have defaults"
        raise BadInput(f"the models cannot be timed on one feed: {change}")


def _path(stored: Runnable) -> Path:
    assert stored.path
    return stored.path


def _measure(stopwatch: Stopwatch, models: Sequence[Runnable], effort: Effort) -> Benchmark:
    paths, provider = list(map(_path, models)), stopwatch.engine.provider
    footprints = [
        isolation.call(stopwatch.footprint, [path], stopwatch.settings.max_run_seconds, fresh=True)
        if effort.in_depth
        else (None, None)
        for path in paths
    ]
    seconds = _PROFILE_SHARE * effort.seconds
    # Other providers return before their kernels end, or run the whole graph as one.
    by_layer = effort.in_depth and provider == providers.CPU
    traces = [TracedProfile.of(stopwatch, each.model, seconds) for each in models] if by_layer else []
    profiles = [trace.profile for trace in traces] or [stopwatch.profile(path, seconds, 1) for path in paths]
    samples = _samples(stopwatch, paths, profiles, effort)
    medians = [[1000 * statistics.median(times) for times in sets] for sets in samples]
    timings = [
        Timing(estimate(each), sum(map(len, sets)), operator_times(profile.kernels), profile.placement, *footprint)
        for each, sets, profile, footprint in zip(medians, samples, profiles, footprints)
    ]
    speedup = estimate([a / b for a, b in zip(*medians)]) if len(medians) == 2 else None
    found = Benchmark(providers.short_name(provider), shapes_of(stopwatch.feed), timings, speedup)
    return with_layers(found, traces, stopwatch) if traces else found


def _samples(
    stopwatch: Stopwatch, paths: Sequence[Path], profiles: Sequence[Profile], effort: Effort
) -> list[list[list[float]]]:
    """Each model's runs, in a few samples. A slow model gets fewer, and one that is slow to load shares sessions."""
    turn = sum(min(profile.run_seconds) for profile in profiles)
    opening = turn + sum(profile.load_seconds for profile in profiles)
    count, sessions = SAMPLES, SAMPLES
    if not effort.is_gate:
        count = int(np.clip(effort.seconds / turn, min(_STUDENT), SAMPLES))
        sessions = int(np.clip(effort.seconds / opening, 1, count))
    least_runs = 3 if effort.is_gate else math.ceil(count / sessions)
    sets = [stopwatch.interleaved(paths, effort.seconds / sessions, least_runs) for _ in range(sessions)]
    if sessions == count:
        return [list(each) for each in zip(*sets)]
    return [[part.tolist() for part in np.array_split(np.concatenate(each), count)] for each in zip(*sets)]
