"""Build results with given picks, and time them in the worker, which is stopped when the time is up."""

from __future__ import annotations

import gc
import itertools
import math
import shutil
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from shapeopt import pipeline
from shapeopt.formats.model import Model
from shapeopt.formats.writing import save
from shapeopt.rewrite.choices import Choice
from shapeopt.rewrite.cost import cost
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.runtime import edits, isolation, providers
from shapeopt.runtime.benchmark import Estimate
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Refused
from shapeopt.runtime.stopwatch import Stopwatch, undisturbed
from shapeopt.runtime.timing import SAMPLES, estimate
from shapeopt.tuning.usage import Effect, Neighbourhood, Place, Tagged, Usages, loaded_constants, places_of

Answer = TypeVar("Answer")
Picks = Mapping[str, str]

LEAST_SPEEDUP = 1.015  # two sessions of one model can differ by nearly this much
_PROFILE_SHARE = 1 / 60  # of the whole time, for the runs of one trial
_PROFILED_RUNS = 2  # at least
_LEGS = (0.08, 0.2)  # shares of the whole time
_MOST_RACED = 100  # runs of each model in one leg
_SLACK = 1.25  # the next trial may take this much longer than the slowest so far


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class OpenChoice:
    """A choice without its UOps, which would keep an arena alive."""

    rule: str
    default: str
    picked: str
    alternatives: list[str]
    for_clock: list[str]
    count: int
    places: list[Place]
    cost: float  # its share of the model's, by estimate

    @staticmethod
    def of(choice: Choice, rewritten: pipeline.Rewritten, total_cost: int) -> OpenChoice:
        places, share = places_of(choice.origins, rewritten), sum(map(cost, choice.roots)) / max(total_cost, 1)
        names = choice.rule, choice.default, choice.picked
        return OpenChoice(*names, choice.alternatives, choice.for_clock, len(choice.roots), places, share)


@dataclass(frozen=True)
class Trial:
    """One result, built and profiled."""

    picks: Picks
    sites: dict[str, OpenChoice]
    usages: Usages
    seconds: float  # of one run
    load_seconds: float
    path: Path

    @property
    def nbytes(self) -> int:
        return round(sum(usage.nbytes for usage in self.usages.values()))


class TrialRunner:
    def __init__(
        self, original: Model, options: RewriteOptions, stopwatch: Stopwatch, folder: Path, deadline: float
    ) -> None:
        self.layout, self.trials = Neighbourhood(original), 0
        # Other providers return before their kernels end, or run the whole graph as one.
        self.sees_kernels = stopwatch.engine.provider in (providers.CPU, providers.WASM)
        self._options, self._stopwatch, self._folder, self._deadline = options, stopwatch, folder, deadline
        self._allowed, self._serials = self.seconds_left, itertools.count()
        self._slowest_trial = self._shortest_race = 0.0

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def has_time_for(self, trials: int) -> bool:
        """Whether a race can still follow them."""
        return _SLACK * (trials * self._slowest_trial + self._shortest_race) < self.seconds_left

    def measure(self, picks: Picks) -> Trial:
        """Raises Refused if the runtime cannot run the result."""
        start = time.monotonic()
        rewritten = pipeline.rewrite(self.layout.model, self._options, picks=picks)
        total_cost = sum(cost(u) for graph in rewritten.after.nested() for u in graph.order)
        sites = {key: OpenChoice.of(choice, rewritten, total_cost) for key, choice in rewritten.choices.items()}
        tagged, usages = Tagged(rewritten), loaded_constants(rewritten)
        del rewritten
        path = self.write(tagged.model)
        gc.collect()
        self.trials += 1
        profile = self._in_worker(self._stopwatch.profile, path, _PROFILE_SHARE * self._allowed, _PROFILED_RUNS)
        tagged.book(profile.kernels, usages)
        trial = Trial(picks, sites, dict(usages), undisturbed(profile.run_seconds), profile.load_seconds, path)
        self._slowest_trial = max(self._slowest_trial, time.monotonic() - start)
        if self.trials == 1:
            self._shortest_race = 2 * (trial.load_seconds + (1 + SAMPLES) * trial.seconds)
        return trial

    def keep_only(self, *trials: Trial) -> None:
        for folder in set(self._folder.iterdir()) - {trial.path.parent for trial in trials}:
            shutil.rmtree(folder)

    def seconds_at(self, trial: Trial, site: OpenChoice) -> float:
        if not self.sees_kernels:
            return site.cost * trial.seconds
        return sum(trial.usages[place].seconds for place in site.places if place in trial.usages)

    def effects(self, old: Trial, new: Trial) -> dict[str, Effect]:
        """For each site at which `new` was asked for another alternative than `old` has, and took it."""
        asked = (key for key, name in new.picks.items() if key in old.sites and old.sites[key].picked != name)
        keys = [key for key in asked if key in new.sites and new.sites[key].picked == new.picks[key]]
        if not self.sees_kernels:
            whole = old.seconds, new.seconds, new.nbytes - old.nbytes
            return {key: Effect(*(amount / len(keys) for amount in whole)) for key in keys}
        sites = {key: {*old.sites[key].places, *new.sites[key].places} for key in keys}
        return self.layout.effects(old.usages, new.usages, sites)

    def race(self, rival: Path, tuned: Trial) -> Estimate | None:
        """The speedup if it is sure, from runs in turns without the profiler. A close race gets a longer second leg."""
        ratios: list[float] = []
        for leg in _LEGS:
            ratios += self._leg([rival, tuned.path], tuned, min(leg * self._allowed, self.seconds_left / 2))
            speedup = estimate([statistics.median(sample.tolist()) for sample in np.array_split(ratios, SAMPLES)])
            if speedup.low > 1 and speedup.value >= LEAST_SPEEDUP:
                return speedup
            if speedup.value < LEAST_SPEEDUP or not self.has_time_for(trials=0):
                break
        return None

    def _leg(self, paths: list[Path], tuned: Trial, seconds: float) -> list[float]:
        """Each sample has sessions of its own, if opening them takes no more than half of the time."""
        opening = 2 * (tuned.load_seconds + tuned.seconds)
        pairs = int(np.clip(seconds / 2 / opening, 1, SAMPLES))
        running = min(seconds / pairs - opening, 2 * _MOST_RACED * tuned.seconds / pairs)
        arguments = paths, running, math.ceil(SAMPLES / pairs)
        times = (self._in_worker(self._stopwatch.interleaved, *arguments) for _ in range(pairs))
        return [old / new for each in times for old, new in zip(*each)]

    def write(self, model: Model) -> Path:
        path = self._folder / str(next(self._serials)) / "model.onnx"
        return save.write(edits.made_runnable(Runnable.of(model, None)).model, path)

    def _in_worker(self, method: Callable[..., Answer], *arguments: object) -> Answer:
        try:
            if self.seconds_left > 0:
                return isolation.call(method, arguments, self.seconds_left)
        except Refused:
            if self.seconds_left > 0:
                raise
        raise OutOfTime
