"""Time models side by side."""

import bisect
import json
import math
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from shapeopt.errors import BadInput
from shapeopt.formats.model import Model
from shapeopt.runtime import edits, providers
from shapeopt.runtime.benchmark import Benchmark, Estimate, Timing
from shapeopt.runtime.feeds import given
from shapeopt.runtime.feeds.runner import running
from shapeopt.runtime.feeds.search import Search
from shapeopt.runtime.inputs import inputs_of, shapes_of
from shapeopt.runtime.interface import interface_change
from shapeopt.runtime.refusals import cannot_run
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Engine, Refused, Session, Values
from shapeopt.runtime.settings import VerifySettings

# Two sessions of one model differ in speed more than two runs of one session, so each sample is a fresh session.
_SESSIONS = 5
_STUDENT = 2.776  # the 97.5th percentile of t, with one degree of freedom fewer than there are sessions
_LEAST_RUNS = 3
_PROFILED_RUNS = 5
_HAS_BODIES = {"If", "Loop", "Scan"}  # their time is that of the nodes inside them


def benchmark(
    models: Sequence[tuple[Model, Path | None]],
    settings: VerifySettings,
    *,
    seconds: float = 3.0,
    threads: int = 0,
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
        feed = _feed(runnables[0], Engine(chosen[0]), settings)
        for runnable in runnables[1:]:  # timed runs are in this process, where nothing could stop an endless one
            runnable.run(Engine(chosen[0]), settings, [feed])
        with ExitStack() as stack:
            paths = [stack.enter_context(runnable.on_disk()) for runnable in runnables]
            results = []
            for provider in chosen:
                progress(f"timing on {providers.short_name(provider)}")
                results.append(
                    _Bench(paths, Engine(provider, optimized=True), settings, threads, feed).measure(seconds)
                )
            return results
    except Refused as refusal:
        raise cannot_run(refusal, settings, "the model") from None


def estimate(samples: Sequence[float]) -> Estimate:
    """The geometric mean of one positive figure from each set of sessions."""
    logs = [math.log(sample) for sample in samples]
    middle, margin = statistics.fmean(logs), _STUDENT * statistics.stdev(logs) / math.sqrt(_SESSIONS)
    return Estimate(math.exp(middle), math.exp(middle - margin), math.exp(middle + margin))


def operator_times(events: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Milliseconds by operator in a profile, the largest first: the median of the runs after the first."""
    starts = sorted(event["ts"] for event in events if event["name"] == "model_run")[1:]
    by_run: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(starts))
    for event in events:
        if event["name"].endswith("_kernel_time") and (run := bisect.bisect(starts, event["ts"])):
            by_run[event["args"]["op_name"]][run - 1] += event["dur"] / 1000
    medians = {operator: statistics.median(times) for operator, times in by_run.items() if operator not in _HAS_BODIES}
    return dict(sorted(medians.items(), key=lambda item: (-item[1], item[0])))


def _feed(runnable: Runnable, engine: Engine, settings: VerifySettings) -> Values:
    feeds = given.read_feeds(settings, inputs_of(runnable.model.proto))
    with running(runnable, engine, settings) as runner:
        search = Search(runner, settings)
        return (search.complete(feeds[0]) if feeds else search.typical()).feed


@dataclass(frozen=True)
class _Bench:
    paths: Sequence[Path]
    engine: Engine
    settings: VerifySettings
    threads: int
    feed: Values

    def measure(self, seconds: float) -> Benchmark:
        profiles = [self._profile(path) for path in self.paths]
        by_model = list(zip(*(self._interleaved(seconds / _SESSIONS) for _ in range(_SESSIONS))))
        medians = [[1000 * statistics.median(times) for times in sets] for sets in by_model]
        timings = [
            Timing(estimate(each), sum(map(len, sets)), *profile)
            for each, sets, profile in zip(medians, by_model, profiles)
        ]
        speedup = estimate([a / b for a, b in zip(*medians)]) if len(medians) == 2 else None
        return Benchmark(providers.short_name(self.engine.provider), shapes_of(self.feed), timings, speedup)

    def _interleaved(self, seconds: float) -> list[list[float]]:
        """The seconds that each run of each model took. They take turns, so that drift affects all alike."""
        with ExitStack() as stack:
            turns = [(stack.enter_context(self._session(path)), list[float]()) for path in self.paths]
            times = [taken for _, taken in turns]
            for session, _ in turns:
                session.time(self.feed)  # the first run allocates, and may compile
            end = time.perf_counter() + seconds
            while len(times[0]) < _LEAST_RUNS or time.perf_counter() < end:
                for session, taken in turns:
                    taken.append(session.time(self.feed))
                turns.reverse()
        return times

    def _profile(self, path: Path) -> tuple[dict[str, float], dict[str, int]]:
        """Milliseconds by operator, and nodes by provider."""
        with tempfile.TemporaryDirectory() as folder, self._session(path, Path(folder, "profile")) as session:
            providers.require_work(self.engine.provider, placement := session.placement())
            for _ in range(1 + _PROFILED_RUNS):
                session.time(self.feed)
            events = json.loads(session.end_profiling().read_text(encoding="utf-8"))
        return operator_times(events), placement

    def _session(self, path: Path, profile: Path | None = None) -> closing[Session]:
        options = ort.SessionOptions()
        options.intra_op_num_threads = self.threads
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        return closing(Session(path, self.engine, self.settings, options))
