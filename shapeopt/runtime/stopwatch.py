"""Timed runs of models on disk. It imports little, so that the worker can make them too."""

import bisect
import json
import mmap
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime as ort

from shapeopt.runtime import providers
from shapeopt.runtime.session import Engine, Session, Values, open_session
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.wasm.session import WebSession

Event = dict[str, Any]  # of onnxruntime's profiler

_HAS_BODIES = {"If", "Loop", "Scan"}  # their time is that of the nodes inside them
_MOST_RUNS = 20  # in a profile, which takes longer to read than the runs of a small model


class TimedKernel(NamedTuple):
    """A node as onnxruntime runs it, after its own fusions."""

    name: str
    operator: str
    shapes: str  # of its operands and results
    seconds: list[float]  # in each run


class Profile(NamedTuple):
    load_seconds: float
    run_seconds: list[float]
    kernels: list[TimedKernel]  # in the order in which they ran
    placement: dict[str, int]


def kernels_in(events: Sequence[Event]) -> list[TimedKernel]:
    """The first run, which allocates and may compile, is left out."""
    starts = sorted(event["ts"] for event in events if event["name"] == "model_run")[1:]
    seconds: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * len(starts))
    shapes = {}
    for event in events:
        name = event["name"].removesuffix("_kernel_time")
        if name != event["name"] and (run := bisect.bisect(starts, event["ts"])):
            seconds[key := (name, event["args"]["op_name"])][run - 1] += event["dur"] / 1e6
            shapes[key] = [event["args"].get(side) for side in ("input_type_shape", "output_type_shape")]
    return [TimedKernel(*key, str(shapes[key]), times) for key, times in seconds.items() if key[1] not in _HAS_BODIES]


def undisturbed(seconds: Sequence[float]) -> float:
    """The mean of the faster half: other work on the machine only ever adds time."""
    return statistics.fmean(sorted(seconds)[: (len(seconds) + 1) // 2])


@dataclass(frozen=True)
class Stopwatch:
    engine: Engine
    settings: VerifySettings
    threads: int  # with 0, onnxruntime chooses
    feed: Values

    def interleaved(self, paths: Sequence[Path], seconds: float, least_runs: int) -> list[list[float]]:
        """The seconds that each run of each model took. They take turns, so that drift affects all alike."""
        with ExitStack() as stack:
            turns = [(stack.enter_context(self._session(path)), list[float]()) for path in paths]
            times = [taken for _, taken in turns]
            for session, _ in turns:
                session.time(self.feed)  # the first run allocates, and may compile
            end = time.perf_counter() + seconds
            while len(times[0]) < least_runs or time.perf_counter() < end:
                for session, taken in turns:
                    taken.append(session.time(self.feed))
                turns.reverse()
        return times

    def profile(self, path: Path, seconds: float, least_runs: int) -> Profile:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder, self._session(path, Path(folder, "profile")) as session:
            loaded = time.perf_counter()
            providers.require_work(self.engine.provider, placement := session.placement())
            session.time(self.feed)
            runs: list[float] = []
            while len(runs) < least_runs or (sum(runs) < seconds and len(runs) < _MOST_RUNS):
                runs.append(session.time(self.feed))
            events = json.loads(session.end_profiling().read_text(encoding="utf-8"))
        return Profile(loaded - start, runs, kernels_in(events), placement)

    def footprint(self, path: Path) -> tuple[float, int | None]:
        """The milliseconds to load a model, and the memory that it holds after a run. That needs a new process."""
        before, start = _resident_bytes(), time.perf_counter()
        with self._session(path) as session:
            milliseconds = 1000 * (time.perf_counter() - start)
            session.time(self.feed)
            if isinstance(session, WebSession):  # it is in a process of its own
                return session.footprint()
            return milliseconds, _resident_bytes() - before if before else None

    def _session(self, path: Path, profile: Path | None = None) -> closing[Session | WebSession]:
        options = ort.SessionOptions()
        options.intra_op_num_threads = self.threads
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        return closing(open_session(path, self.engine, self.settings, options))


def _resident_bytes() -> int:
    """0 where the system does not tell."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE if sys.platform == "linux" else 0
