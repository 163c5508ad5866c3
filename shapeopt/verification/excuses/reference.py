"""The original's side of a comparison: its results, and the noise in them, each computed once."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

import numpy as np

from shapeopt.errors import CannotVerify
from shapeopt.ir.tensor import Array
from shapeopt.runtime.digest import Digest
from shapeopt.runtime.runnable import Result, Runnable
from shapeopt.runtime.session import Engine, Refused, Values
from shapeopt.runtime.settings import VerifySettings
from shapeopt.verification.comparing.compare import Difference, compare, is_floats, typical, upsets
from shapeopt.verification.comparing.parts import PINNED, Part, Parts
from shapeopt.verification.comparing.tolerance import Tolerance, Tolerances
from shapeopt.verification.excuses.nudges import nudged
from shapeopt.verification.excuses.wide_sums import widened

LEADING = 2  # feeds, which have ordinary sizes and values

_FAR = Tolerance(rtol=0.1, atol=1e-4)
_ZERO = 0.01  # of its usual tolerance is left to a tensor that is all zeros
_FEW = 16  # values of a part, which say little about its scale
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
    _turns: dict[tuple[int, int], list[Result]] = field(default_factory=dict)

    def results(self, engine: Engine) -> list[Result]:
        if engine not in self.known:
            runnable = self.parts.marked if engine == self.home else self.runnable
            self.known[engine] = runnable.run(engine, self.settings, self.feeds).results
        return self.known[engine]

    def at_home(self, index: int) -> Values:
        if isinstance(result := self.results(self.home)[index], Refused):
            raise CannotVerify(f"the original does not run again on a feed that it took: {result}")
        return result

    def taken(self) -> list[Values]:
        """The results at home, of the feeds that were not refused."""
        return [result for result in self.results(self.home) if not isinstance(result, Refused)]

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

    def difference(self, index: int, part: Part, actual: Values, engine: Engine, most_noise: float = 0.0) -> Difference:
        """How the candidate's result for one feed differs. The original is run again only to excuse a fault."""
        tolerance, mask = self._tolerance(index, part, most_noise), part.mask(expected := self.at_home(index))

        def compared(noisy: Sequence[object] = ()) -> Difference:
            return compare(expected[part.label], actual.get(part.label), tolerance, noisy, mask)

        difference = compared()
        if difference.fault and engine != self.home and not isinstance(alike := self.results(engine)[index], Refused):
            expected = alike  # what an engine does to both models is not the candidate's fault
            difference = compared()
        samples, noisy = self._noisy(index, engine), []
        while difference.fault and most_noise and (sample := next(samples, None)):
            noisy.append(sample[part.label])
            difference = compared(noisy)
        return replace(difference, fault=difference.fault and f"{part.label} {difference.fault}")

    def fault(self, index: int, actual: Values, engine: Engine, most_noise: float) -> str:
        """The first in any part."""
        parts = self.parts.within(self.at_home(index))
        return next(filter(None, (self.difference(index, p, actual, engine, most_noise).fault for p in parts)), "")

    def strays(self, index: int, part: Part, engine: Engine) -> bool:
        """Was the original seen to give a result on `engine` that is far from the one at home?"""
        other = self.known[engine][index] if engine != self.home and engine in self.known else None
        return isinstance(other, dict) and bool(self._upsets(index, part, other, _FAR))

    def is_as_chaotic(self, index: int, part: Part, actual: Values) -> bool:
        """Does the original's own noise take this part far away, in each way in which `actual` differs?"""
        unexplained = self._upsets(index, part, actual, self._tolerance(index, part, 0.0))
        for other in self._noisy(index, self.home):
            if (far := self._upsets(index, part, other, _FAR)) and not (unexplained := unexplained - far):
                return True
        return False

    def _upsets(self, index: int, part: Part, other: Values, tolerance: Tolerance) -> set[tuple[str, str]]:
        own = self.at_home(index)
        return upsets(own[part.label], other.get(part.label), tolerance, part.mask(own))

    def _tolerance(self, index: int, part: Part, most_noise: float) -> Tolerance:
        name, result = self.runnable.watched[part.label], self.at_home(index)
        tolerance = self.tolerances.of(part.sources, most_noise)
        if name + PINNED in self.pins and self.tolerances.is_exact(name, result[part.label]):
            return replace(tolerance, rtol=self.settings.rtol or 0.0)  # its decision did not flip by chance
        if self.settings.atol is not None or not is_floats(values := part.values(result)):
            return tolerance
        scale = 0.0
        if part.number is not None and np.count_nonzero(values) < _FEW:  # they may all be small by chance
            whole = _scale(result[part.label])
            scale = min(whole, max(_scale(part.values(each)) for each in self.taken()[:LEADING]) or whole)
        if not values.any():
            scale = max(scale, _ZERO * _scale(part.values(self.taken()[0])))
        return replace(tolerance, atol=max(tolerance.atol, tolerance.rtol * scale))

    def _noisy(self, index: int, engine: Engine) -> Iterator[Values]:
        """The original's results with other kernels, with its inputs off by a few roundings, and with wider sums."""
        if self.settings.rtol is None and self.settings.atol is None:
            kernels = map(self.results, (self.home, replace(engine, optimized=True)))
            count = LEADING if index < LEADING else len(self.feeds)  # the later feeds may be far larger
            for results in chain(kernels, (self._turn(turn, count) for turn in range(_NUDGES + 1))):
                if results and not isinstance(result := results[index], Refused):
                    yield result

    def _turn(self, turn: int, count: int) -> list[Result]:
        """Of the first `count` feeds. Each turn has its own session, in which random operators start over."""
        if (turn, count) not in self._turns:
            runnable, feeds = self.runnable if turn < _NUDGES else widened(self.runnable), self.feeds[:count]
            if turn < _NUDGES:
                rng = np.random.default_rng([self.settings.seed, turn])
                feeds = [nudged(self.runnable.flow, feed, self.feeds[0], self.pins, rng) for feed in feeds]
            self._turns[turn, count] = runnable.run(self.home, self.settings, feeds).results if runnable else []
        return self._turns[turn, count]

    @cached_property
    def parts(self) -> Parts:
        return Parts(self.runnable)

    @cached_property
    def tolerances(self) -> Tolerances:
        return Tolerances(self.runnable.flow, self.settings)


def _scale(values: Array) -> float:
    return typical(np.nan_to_num(np.abs(values), posinf=0))
