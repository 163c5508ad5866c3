"""`--tune`: start from `--deploy`, and keep what the clock picks only if the whole model is then surely faster."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from shapeopt import pipeline
from shapeopt.api.options import Options, Progress
from shapeopt.errors import CannotVerify
from shapeopt.formats.model import Model
from shapeopt.formats.profile import size_profile
from shapeopt.pipeline.memory import room_for
from shapeopt.report.data import TimedAlternative, TunedSite, Tuning
from shapeopt.rewrite.choices import Choice
from shapeopt.rewrite.trace import Site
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
from shapeopt.tuning.trials import OpenChoice, OutOfTime, Picks, Trial, TrialRunner


class Tuner:
    """What it learns goes into `found`."""

    def __init__(self, model: Model, path: Path | None, options: Options, progress: Progress) -> None:
        self._model, self._path, self._options, self._progress = model, path, options, progress
        self._deadline = time.monotonic() + options.tune_seconds
        given.check_options(settings := options.part(VerifySettings))
        self._settings = replace(settings, max_run_seconds=min(settings.max_run_seconds, options.tune_seconds))
        (self._provider,) = providers.find_all(options.providers[:1])
        self.found = Tuning(this_machine(providers.short_name(self._provider), options.threads))
        self._decided = Decisions(self.found.machine)
        self._best: Trial | None = None  # if it has beaten the result of `--deploy`

    def decide(self) -> Decisions:
        deployed = self._fall_back(self._options, frozenset())
        try:
            with suppress(OutOfTime), self._runner() as runner:
                self._improve(runner, deployed)
        except CannotVerify:  # which does not matter if there is nothing to time
            if pipeline.rewrite(self._model, self._options, picks={}).choices:
                raise
        return self._decided

    def confirm(self, decided: Decisions, options: Options, left_out: frozenset[Site], tuned: Model) -> Decisions:
        """`decided`, if it still gains now that verification has left something out. This has its own time."""
        if not self._best:  # the picks are those of `--deploy`, but the speedup was that of another result
            self.found.speedup = None
            return decided
        best, found, self._deadline = self._best, copy(self.found), time.monotonic() + self._options.tune_seconds
        deployed = self._fall_back(options, left_out)
        with suppress(OutOfTime), self._runner() as runner:
            self._tell("confirming after backing off")
            if speedup := runner.race(runner.write(deployed), replace(best, path=runner.write(tuned))):
                vars(self.found).update(vars(found), speedup=None if self._decided.picks else speedup)
                return decided
        return self._decided

    def _fall_back(self, options: Options, left_out: frozenset[Site]) -> Model:
        """Decide on the result of `--deploy`, at the user's size profile, until something surely beats it."""
        deployed, found = pipeline.rewrite(self._model, replace(options, deploy=True), left_out=left_out), self.found
        found.extra_bytes = deployed.deployment.extra_bytes if deployed.deployment else 0
        profile = size_profile(self._model.proto.graph, options.test_shapes)
        shapes = {name: list(shape) for name, shape in profile.items()}
        self._best, self._decided = None, Decisions(found.machine, shapes, _taken(deployed.picks, deployed.choices))
        found.speedup, found.improved = None, False
        found.sites = [replace(site, picked=self._decided.picks.get(site.key, site.default)) for site in found.sites]
        return deployed.model

    def _improve(self, runner: TrialRunner, deployed: Model) -> None:
        """Search from the picks of `--deploy`, and race the best against that and against the untuned result."""
        graph, found, picks, spent = self._model.proto.graph, self.found, self._decided.picks, self.found.extra_bytes
        is_usual = size_profile(graph, self._shapes) == size_profile(graph, self._options.test_shapes)
        if not is_usual:
            start = pipeline.rewrite(self._model, replace(self._options, deploy=True, test_shapes=self._shapes))
            picks, spent = _taken(start.picks, start.choices), start.deployment.extra_bytes if start.deployment else 0
        self._tell("profiling the result of --deploy" if picks else "profiling the untuned result")
        first = runner.measure(picks)
        search = Search(runner, first, room_for(self._model, self._options) - spent, self._tell)
        search.run()
        found.trials, found.ran_out, best = runner.trials, search.ran_out, search.best
        found.sites = _sites(search, runner, self._decided.picks)
        has_picks, rival = bool(self._decided.picks), first.path if is_usual else runner.write(deployed)
        self._tell("confirming on the whole model")
        if best.picks != self._decided.picks and (speedup := runner.race(rival, best)):
            self._best, self._decided = best, Decisions(found.machine, self._shapes, _taken(best.picks, best.sites))
            found.speedup, found.improved = None if has_picks else speedup, True
            found.extra_bytes, found.sites = spent + best.nbytes - first.nbytes, _sites(search, runner, best.picks)
        if has_picks and runner.has_time_for(trials=0):
            untuned = pipeline.rewrite(self._model, replace(self._options, deploy=False)).model
            found.speedup = runner.race(runner.write(untuned), self._best or replace(first, path=rival))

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

    def _check_time(self, _step: str = "") -> None:
        if time.monotonic() >= self._deadline:
            raise OutOfTime

    def _tell(self, step: str) -> None:
        self._progress(f"tuning, {max(self._deadline - time.monotonic(), 0):.0f} s left: {step}")


def _taken(picks: Picks | None, sites: Mapping[str, Choice | OpenChoice]) -> dict[str, str]:
    """Without those that their sites declined."""
    return {key: name for key, name in sorted((picks or {}).items()) if key not in sites or sites[key].picked == name}


def _sites(search: Search, runner: TrialRunner, picks: Picks) -> list[TunedSite]:
    """Those that were timed, the costliest first."""
    timed: dict[str, list[TimedAlternative]] = {}
    for (key, name), effect in sorted(search.timed.items(), key=lambda item: -item[1].before):
        times = 1000 * effect.before, 1000 * effect.after
        timed.setdefault(key, []).append(TimedAlternative(name, *times, round(effect.extra_bytes)))
    sites = []
    for key, alternatives in timed.items():
        site, picked = search.sites[key], picks.get(key, search.sites[key].default)
        nodes = [runner.layout.labels[place] for place in site.places if place in runner.layout.labels]
        alternatives.sort(key=lambda each: each.name)
        sites.append(TunedSite(key, site.rule, site.count, nodes, site.default, picked, alternatives))
    return sites
