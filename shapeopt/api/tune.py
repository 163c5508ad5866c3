"""`--tune`: pick by the clock, and keep the picks only if the whole model is then surely faster."""

from __future__ import annotations

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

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
from shapeopt.tuning.decisions import Decisions, this_machine
from shapeopt.tuning.lab import Lab, OutOfTime
from shapeopt.tuning.search import Search
from shapeopt.tuning.sizes import tuning_feed

LEAST_MEMORY = 1 << 20  # so that a model without weights may have tables of indices


class Tuner:
    def __init__(self, model: Model, path: Path | None, options: Options, progress: Progress) -> None:
        self._start = time.monotonic()
        self._model, self._path, self._options, self._progress = model, path, options, progress
        self._deadline = self._start + options.tune_seconds
        given.check_options(settings := options.part(VerifySettings))
        self._settings = replace(settings, max_run_seconds=min(settings.max_run_seconds, options.tune_seconds))
        (self._provider,) = providers.find_all(options.providers[:1])
        self.found = Tuning(this_machine(providers.short_name(self._provider), options.threads))

    def decide(self) -> Decisions:
        decisions = Decisions(self.found.machine)
        try:
            with tempfile.TemporaryDirectory() as folder:
                decisions = self._decide(self._feed(), Path(folder)) or decisions
        except Refused as refusal:
            raise cannot_run(refusal, self._settings, "the model") from None
        except OutOfTime:
            self.found.ran_out = True
        self.found.changed, self.found.seconds = len(decisions.picks), time.monotonic() - self._start
        return decisions

    def _feed(self) -> Values:
        self._tell("finding a feed")
        runnable, engine = edits.made_runnable(Runnable.of(self._model, self._path)), Engine(self._provider)
        try:
            return tuning_feed(runnable, self._options, engine, self._settings, self._options.tune_seconds)
        except CannotVerify:
            if time.monotonic() < self._deadline:
                raise
            raise OutOfTime from None

    def _decide(self, feed: Values, folder: Path) -> Decisions | None:
        found, graph = self.found, self._model.proto.graph
        found.feed = shapes_of(feed)
        shapes = {name: list(value.shape) for name, value in feed.items() if isinstance(value, np.ndarray)}
        settings = replace(
            self._settings, input_data=(), custom_ops=[Path(p).absolute() for p in self._options.custom_ops]
        )
        stopwatch = Stopwatch(Engine(self._provider, optimized=True), settings, self._options.threads, feed)
        lab = Lab(self._model, replace(self._options, test_shapes=shapes), stopwatch, folder, self._deadline)
        self._tell("profiling the untuned result")
        untuned = lab.measure({})
        search = Search(lab, untuned, self._extra_bytes(), self._tell)
        search.run()
        best, found.trials, found.ran_out = search.best, lab.trials, search.ran_out
        found.sites = _sites(search, lab, {})
        if best is untuned:
            return None
        self._tell("confirming on the whole model")
        has_same_profile = size_profile(graph, shapes) == size_profile(graph, self._options.test_shapes)
        speedup = lab.race(untuned.path if has_same_profile else lab.build(self._options), best)
        if not speedup:
            return None
        declined = {key for key, site in best.sites.items() if site.picked != best.picks.get(key)}
        picks = {key: name for key, name in sorted(best.picks.items()) if key not in declined}
        found.speedup, found.extra_bytes, found.sites = (
            speedup,
            best.nbytes - untuned.nbytes,
            _sites(search, lab, picks),
        )
        return Decisions(found.machine, shapes, picks)

    def _extra_bytes(self) -> int:
        if self._options.tune_memory is not None:
            return self._options.tune_memory
        return max(2 * sum(tensor.nbytes for tensor in set(self._model.weights.values())), LEAST_MEMORY)

    def _tell(self, step: str) -> None:
        self._progress(f"tuning, {max(self._deadline - time.monotonic(), 0):.0f} s left: {step}")


def _sites(search: Search, lab: Lab, picks: dict[str, str]) -> list[TunedSite]:
    """Those that were timed, the costliest first."""
    timed: dict[str, list[TimedAlternative]] = {}
    for (key, name), effect in sorted(search.timed.items(), key=lambda item: -item[1].before):
        times = 1000 * effect.before, 1000 * effect.after
        timed.setdefault(key, []).append(TimedAlternative(name, *times, round(effect.extra_bytes)))
    sites = []
    for key, alternatives in timed.items():
        site = search.sites[key]
        nodes = [lab.layout.labels[place] for place in site.places if place in lab.layout.labels]
        alternatives.sort(key=lambda each: site.alternatives.index(each.name) if each.name in site.alternatives else -1)
        sites.append(
            TunedSite(key, site.rule, site.count, nodes, site.default, picks.get(key, site.default), alternatives)
        )
    return sites
