"""The original's side of a comparison: its results, and the noise in them, each computed once."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

import numpy as np

from shapeopt.runtime.digest import Digest
from shapeopt.runtime.runnable import Result, Runnable
from shapeopt.runtime.session import Engine, Refused, Values
from shapeopt.runtime.settings import VerifySettings
from shapeopt.verification.compare import Difference, compare, typical
from shapeopt.verification.nudges import nudged
from shapeopt.verification.tolerance import Tolerance, Tolerances
from shapeopt.verification.wide_sums import widened

_FAR = Tolerance(rtol=0.1, atol=1e-4)
_ZERO = 0.01  # of its usual tolerance is left to a tensor that is all zeros
_NUDGES = 3  # of each feed: where one value holds most of the noise, a single sample is often far too small


@dataclass
class Reference:
    runnable: Runnable
    feeds: Sequence[Values]
    settings: VerifySettings
    home: Engine
    """The engine that found the feeds."""
    pins: Collection[str] = ()
    """Inputs that hold decisions still, and so are never nudged."""
    known: dict[Engine, list[Result]] = field(default_factory=dict)
    _alone: dict[int, "Reference"] = field(default_factory=dict)
    _digests: dict[str, Digest] = field(default_factory=dict)
    _turns: dict[int, list[Result]] = field(default_factory=dict)

    def results(self, engine: Engine) -> list[Result]:
        if engine not in self.known:
            self.known[engine] = self.runnable.run(engine, self.settings, self.feeds).results
        return self.known[engine]

    def alone(self, index: int) -> "Reference":
        """For one of the feeds."""
        if index not in self._alone:
            self._alone[index] = Reference(self.runnable, [self.feeds[index]], self.settings, self.home, self.pins)
        return self._alone[index]

    def digests(self, names: Sequence[str]) -> dict[str, Digest]:
        """Of these tensors, on the first feed. Raises Refused."""
        if not self._digests.keys() >= set(names):
            self._digests |= self.runnable.digests(self.home, self.settings, self.feeds[0], names)
        return self._digests

    def difference(self, index: int, actual: Result, engine: Engine, most_noise: float = 0.0) -> Difference:
        """How the candidate's result for one feed differs. The original is run again only to excuse a fault."""
        at_home = self.results(self.home)[index]
        if not (difference := self._compare(at_home, actual)).fault:
            return difference
        alike = self.results(engine)[index]  # what an engine does to both models is not the candidate's fault
        if isinstance(actual, Refused):
            return Difference() if isinstance(alike, Refused) else difference
        expected = at_home if isinstance(alike, Refused) else alike
        if engine != self.home:
            difference = self._compare(expected, actual)
        samples, noisy = self._noisy(index, engine), []
        while difference.fault and most_noise and (sample := next(samples, None)):
            noisy.append(sample)
            difference = self._compare(expected, actual, noisy, most_noise)
        return difference

    def strays(self, index: int, engine: Engine) -> bool:
        """Was the original seen to give a result on `engine` that is far from the one at home?"""
        return engine in self.known and _are_far(self.results(self.home)[index], self.known[engine][index])

    def is_chaotic(self, index: int) -> bool:
        """Does the original's own noise take its result far away?"""
        return any(_are_far(self.results(self.home)[index], other) for other in self._noisy(index, self.home))

    def _compare(
        self, expected: Result, actual: Result, noisy: Sequence[Values] = (), most_noise: float = 0.0
    ) -> Difference:
        if isinstance(expected, Refused):
            return Difference(f"the original does not run: {expected}")
        if isinstance(actual, Refused):
            return Difference(f"the model fails where the original runs: {actual}")
        largest = 0.0
        for label in reversed(expected):  # outputs first
            tolerance = self.tolerances.of(name := self.runnable.watched[label], most_noise)
            if pin_name(name) in self.pins and self.tolerances.is_exact(name, expected[label]):
                tolerance = replace(tolerance, rtol=self.settings.rtol or 0.0)  # its decision did not flip by chance
            elif self.settings.atol is None and _is_all_zero(expected[label]):
                tolerance = replace(tolerance, atol=max(tolerance.atol, _ZERO * tolerance.rtol * self._usual(label)))
            difference = compare(expected[label], actual.get(label), tolerance, [other[label] for other in noisy])
            if difference.fault:
                return Difference(f"{label} {difference.fault}")
            largest = max(largest, difference.error)
        return Difference(error=largest)

    def _usual(self, label: str) -> float:
        """The tensor's magnitude on the first feed, for a feed on which it has none."""
        first = self.results(self.home)[0]
        return 0.0 if isinstance(first, Refused) else typical(np.nan_to_num(np.abs(first[label]), posinf=0))

    def _noisy(self, index: int, engine: Engine) -> Iterator[Values]:
        """The original's results with other kernels, with its inputs off by a few roundings, and with wider sums."""
        if self.settings.rtol is None and self.settings.atol is None:
            kernels = map(self.results, (self.home, replace(engine, optimized=True)))
            for results in chain(kernels, map(self._nudged, range(_NUDGES)), self._with_wide_sums()):
                if not isinstance(result := results[index], Refused):
                    yield result

    @cached_property
    def tolerances(self) -> Tolerances:
        return Tolerances(self.runnable.flow, self.settings)

    def _with_wide_sums(self) -> Iterator[list[Result]]:
        """A generator, so that it runs only if the other noise explains too little."""
        yield from self._wide_results

    @cached_property
    def _wide_results(self) -> list[list[Result]]:
        return [wide.run(self.home, self.settings, self.feeds).results] if (wide := widened(self.runnable)) else []

    def _nudged(self, turn: int) -> list[Result]:
        """Each turn has a session of its own, in which random operators start from their seeds again."""
        if turn not in self._turns:
            rng = np.random.default_rng([self.settings.seed, turn])
            feeds = [nudged(self.runnable.flow, feed, self.feeds[0], self.pins, rng) for feed in self.feeds]
            self._turns[turn] = self.runnable.run(self.home, self.settings, feeds).results
        return self._turns[turn]


def pin_name(name: str) -> str:
    """The input that stands in for the tensor `name`."""
    return f"{name}#pinned"


def _is_all_zero(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size > 0 and not value.any()


def _are_far(a: Result, b: Result) -> bool:
    if a is b or isinstance(a, Refused) or isinstance(b, Refused):
        return False
    return any(compare(a[label], b[label], _FAR).fault for label in a)
