"""`--tune`: pick by the clock, and keep the picks only if the whole model is then surely faster."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from shapeopt import pipeline
from shapeopt.api.options import Options, Progress
from shapeopt.errors import CannotVerify
from shapeopt.formats.model import Model
from shapeopt.formats.profile import size_profile
from shapeopt.report.data import TimedAlternative, TunedSite, Tuning
from shapeopt.runtime import edits, providers
from shapeopt.runtime.feeds import given
from shapeopt.runtime.inputs import shapes_of
from shapeopt.runtime.refusals import cannot_run
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Engine, Refused, Values
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.stopwatch import Stopwatch
from shapeopt.tuning.choices_file import Decisions, this_machine
from shapeopt.tuning.search import Search
from shapeopt.tuning.sizes import tuning_feed
from shapeopt.tuning.trials import OutOfTime, Trial, TrialRunner

LEAST_MEMORY = 1 << 20  # so that a model without weights may have tables of indices


class Tuner:
    """What it learns goes into `found`."""

    def __init__(self, model: Model, path: Path | None, options: Options, progress: Progress) -> None:
        self._model, self._path, self._options, self._progress = model, path, options, progress
        self._deadline = time.monotonic() + options.tune_seconds
        given.check_options(settings := options.part(VerifySettings))
        self._settings = replace(settings, max_run_seconds=min(settings.max_run_seconds, options.tune_seconds))
        (self._provider,) = providers.find_all(options.providers[:1])
        self.found = Tuning(this_machine(providers.short_name(self._provider), options.threads))
        self._best: Trial | None = None

    def decide(self) -> Decisions:
        try:
            with suppress(OutOfTime), self._runner() as runner:
                if picks := self._search(runner):
                    return Decisions(self.found.machine, self._shapes, picks)
        except CannotVerify:  # which does not matter if there is nothing to time
            if pipeline.rewrite(self._model, self._options, picks={}).choices:
                raise
        return self._untuned()

    def confirm(self, decided: Decisions, untuned: Model, tuned: Model) -> Decisions:
        """`decided`, if it still gains now that verification has left something out. This has its own time."""
        assert self._best
        self._deadline = time.monotonic() + self._options.tune_seconds
        with suppress(OutOfTime), self._runner() as runner:
            self._tell("confirming after backing off")
            if speedup := runner.race(runner.write(untuned), replace(self._best, path=runner.write(tuned))):
                self.found.speedup = speedup
                return decided
        return self._untuned()

    def _search(self, runner: TrialRunner) -> dict[str, str]:
        self._tell("profiling the untuned result")
        untuned = runner.measure({})
        search = Search(runner, untuned, self._extra_bytes(), self._tell)
        search.run()
        found, best = self.found, search.best
        found.trials, found.ran_out, found.sites = runner.trials, search.ran_out, _sites(search, runner)
        if best is untuned:
            return {}
        self._tell("confirming on the whole model")
        graph, rival = self._model.proto.graph, untuned.path
        if size_profile(graph, self._shapes) != size_profile(graph, self._options.test_shapes):
            rival = runner.write(pipeline.rewrite(self._model, self._options).model)
        self._best, found.speedup, found.extra_bytes = best, runner.race(rival, best), best.nbytes - untuned.nbytes
        declined = {key for key, site in best.sites.items() if site.picked != best.picks.get(key)}
        return {key: name for key, name in sorted(best.picks.items()) if key not in declined and found.speedup}

    def _untuned(self) -> Decisions:
        found = self.found
        found.speedup, found.extra_bytes = None, 0
        found.sites = [replace(site, picked=site.default) for site in found.sites]
        profile = size_profile(self._model.proto.graph, self._options.test_shapes)  # which the untuned result is for
        return Decisions(found.machine, {name: list(shape) for name, shape in profile.items()})

    @contextmanager
    def _runner(self) -> Iterator[TrialRunner]:
        libraries = [Path(library).absolute() for library in self._options.custom_ops]
        settings = replace(self._settings, input_data=(), custom_ops=libraries)
        try:
            stopwatch = Stopwatch(Engine(self._provider, optimized=True), settings, self._options.threads, self._feed)
            options = replace(self._options, test_shapes=self._shapes)
            with tempfile.TemporaryDirectory() as folder:
                yield TrialRunner(self._model, options, stopwatch, Path(folder), self._deadline)
        except Refused as refusal:
            raise cannot_run(refusal, self._settings, "the model") from None
        except OutOfTime:
            self.found.ran_out = True
            raise
        finally:
            self.found.seconds += time.monotonic() - self._deadline + self._options.tune_seconds

    @cached_property
    def _feed(self) -> Values:
        self._tell("finding a feed")
        runnable, engine = edits.made_runnable(Runnable.of(self._model, self._path)), Engine(self._provider)
        try:
            feed = tuning_feed(
                runnable, self._options, engine, self._settings, self._options.tune_seconds, self._check_time
            )
        except CannotVerify:
            self._check_time()
            raise
        self.found.feed = shapes_of(feed)
        return feed

    @property
    def _shapes(self) -> dict[str, list[int]]:
        return {name: list(value.shape) for name, value in self._feed.items() if isinstance(value, np.ndarray)}

    def _extra_bytes(self) -> int:
        if self._options.tune_memory is not None:
            return self._options.tune_memory
        return max(2 * self._model.weight_bytes, LEAST_MEMORY)

    def _check_time(self, _step: str = "") -> None:
        if time.monotonic() >= self._deadline:
            raise OutOfTime

    def _tell(self, step: str) -> None:
        self._progress(f"tuning, {max(self._deadline - time.monotonic(), 0):.0f} s left: {step}")


def _sites(search: Search, runner: TrialRunner) -> list[TunedSite]:
    """Those that were timed, the costliest first."""
    timed: dict[str, list[TimedAlternative]] = {}
    for (key, name), effect in sorted(search.timed.items(), key=lambda item: -item[1].before):
        times = 1000 * effect.before, 1000 * effect.after
        timed.setdefault(key, []).append(TimedAlternative(name, *times, round(effect.extra_bytes)))
    sites = []
    for key, alternatives in timed.items():
        site, picked = search.sites[key], search.best.sites.get(key, search.sites[key]).picked
        nodes = [runner.layout.labels[place] for place in site.places if place in runner.layout.labels]
        alternatives.sort(key=lambda each: each.name)
        sites.append(TunedSite(key, site.rule, site.count, nodes, site.default, picked, alternatives))
    return sites
