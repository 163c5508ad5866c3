"""Timed runs of models on disk. It imports little, so that the worker can make them too."""

import bisect
import json
import math
import mmap
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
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


class TensorType(NamedTuple):
    element: str  # as onnxruntime calls it
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.element}[{','.join(map(str, self.shape))}]"


class Signature(NamedTuple):
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]


class TimedKernel(NamedTuple):
    """A node as onnxruntime runs it, after its own fusions."""

    name: str
    operator: str
    shapes: Signature  # of its last call
    seconds: list[float]  # in each run
    calls: int  # in a run: several if it is in a loop
    is_serial: bool  # there were other threads, and it gave them no work


class Profile(NamedTuple):
    load_seconds: float
    run_seconds: list[float]
    kernels: list[TimedKernel]  # in the order in which they ran
    placement: dict[str, int]


def kernels_in(events: Sequence[Event], warm_ups: int = 1) -> list[TimedKernel]:
    """The first run, which allocates and may compile, is usually left out."""
    starts = sorted(event["ts"] for event in events if event["name"] == "model_run")[warm_ups:]
    calls: dict[tuple[str, str], list[Event]] = defaultdict(list)
    for event in events:
        name = event["name"].removesuffix("_kernel_time")
        if name != event["name"] and bisect.bisect(starts, event["ts"]):
            calls[name, event["args"]["op_name"]].append(event)
    return [_kernel(*key, each, starts) for key, each in calls.items() if key[1] not in _HAS_BODIES]


def _kernel(name: str, operator: str, calls: Sequence[Event], starts: Sequence[int]) -> TimedKernel:
    seconds = [0.0] * len(starts)
    for call in calls:
        seconds[bisect.bisect(starts, call["ts"]) - 1] += call["dur"] / 1e6
    sides = (calls[-1]["args"].get(side) or () for side in ("input_type_shape", "output_type_shape"))
    types = (tuple(TensorType(key, tuple(shape)) for each in side for key, shape in each.items()) for side in sides)
    pools = (call["args"].get("thread_scheduling_stats") for call in calls)
    is_serial = all(isinstance(pool, dict) and not pool["main_thread"]["block_size"] for pool in pools)
    return TimedKernel(name, operator, Signature(*types), seconds, math.ceil(len(calls) / len(starts)), is_serial)


def _events(profile: Path) -> list[Event]:
    return list(json.loads(profile.read_text(encoding="utf-8", errors="replace")))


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
            return Profile(loaded - start, runs, kernels_in(_events(session.end_profiling())), placement)

    def unfused_kernels(self, path: Path) -> list[TimedKernel]:
        """Of one run without optimizations. Each node is a kernel then, and shows all its operands."""
        plain = replace(self, engine=Engine(self.engine.provider))
        with tempfile.TemporaryDirectory() as folder, plain._session(path, Path(folder, "profile")) as session:
            session.time(self.feed)
            return kernels_in(_events(session.end_profiling()), warm_ups=0)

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
        options.add_session_config_entry("session.disable_prepacking", "0" if self.engine.optimized else "1")
        options.intra_op_num_threads = self.threads
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        return closing(open_session(path, self.engine, self.settings, options))


def _resident_bytes() -> int:
    """0 where the system does not tell."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE if sys.platform == "linux" else 0
