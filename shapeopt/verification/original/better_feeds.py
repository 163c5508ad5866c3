"""Look for other values where the usual ones give only NaN, or drive the model far out of its range."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from shapeopt.ir.tensor import Array
from shapeopt.runtime.feeds.hints import Hint, as_read, hint
from shapeopt.runtime.feeds.runner import Runner
from shapeopt.runtime.feeds.search import Attempt
from shapeopt.runtime.inputs import inputs_of
from shapeopt.runtime.session import Refused
from shapeopt.verification.comparing.compare import is_floats, peak
from shapeopt.verification.comparing.exercised import excess, is_void, needs_finite_values
from shapeopt.verification.comparing.parts import Part, Parts
from shapeopt.verification.excuses.empties import has_empty
from shapeopt.verification.excuses.reference import LEADING

_EXPLOSIVE = 1000  # a result that shrinks so much with its feed was out of range, and is not just in small units
_MOST_ALONE = 4  # inputs that are also changed one at a time
_PATIENCE = 30  # seconds


@dataclass(frozen=True)
class _Rescaling:
    factor: float
    one_sided: bool = False

    def of(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray((np.abs(values) + 1 if self.one_sided else values) * self.factor, values.dtype)


_CALMER = [_Rescaling(0.1), _Rescaling(0.01)]
_ONE_SIDED = [_Rescaling(factor, one_sided=True) for factor in (0.1, 1, 1e2, 1e4, 1e6, 1e-3, 1e-6, -1, -1e2, -1e4)]


def with_better_feeds(trials: list[Attempt], runner: Runner, parts: Parts, ranged: Collection[str]) -> list[Attempt]:
    """`trials`, behind the better ones that were found. The inputs `ranged` keep their values."""

    def values(part: Part, trial: Attempt) -> Any:
        return part.values(parts.marked.labelled(trial.outputs))

    def ails(part: Part, trial: Attempt) -> bool:
        return is_void(values(part, trial)) or bool(excess(values(part, trial)))

    def is_cured(part: Part, old: Attempt, new: Attempt) -> bool:
        before, after = values(part, old), values(part, new)
        if is_void(before):
            return not is_void(after)
        return is_floats(after) and not ails(part, new) and excess(before) > _EXPLOSIVE * peak(after)

    first = trials[0]
    outputs = list(parts.within(parts.marked.labelled(first.outputs)))
    void = {part for part in outputs if all(is_void(values(part, trial)) for trial in trials[:LEADING])}
    void = {part for part in void if needs_finite_values(part, runner.flow, first.feed)}
    if not (ailing := void | {part for part in outputs if excess(values(part, first))}):
        return trials
    better, deadline = list[Attempt](), time.monotonic() + _PATIENCE
    for names, rescaling in product(_groups(runner, first, ranged), _CALMER + _ONE_SIDED * bool(void)):
        if not ailing or time.monotonic() > deadline:
            break
        found = _rescaled(first, names, rescaling, runner)
        if not (found and (cured := {part for part in ailing if is_cured(part, first, found)})):
            continue
        ailing -= cured
        better.append(found)
        others = (_rescaled(trial, names, rescaling, runner) for trial in trials[1:] if _is_ordinary(trial))
        better += (other for other in others if other and not any(ails(part, other) for part in cured))
    # Where a feed gives NaN is still worth comparing. Feeds that are out of range would only raise false alarms.
    if better and all(excess(values(part, first)) for part in outputs) and not ailing:
        return better + [trial for trial in trials[1:] if not _is_ordinary(trial)]
    return better + trials


def _is_ordinary(trial: Attempt) -> bool:
    return not (trial.delicate or has_empty(trial.feed))


def _groups(runner: Runner, trial: Attempt, ranged: Collection[str]) -> list[list[str]]:
    """The float inputs whose values are ours to choose: all together, then each alone."""
    specs = (spec for spec in inputs_of(runner.flow.model.proto) if is_floats(trial.feed.get(spec.name)))
    free = [s.name for s in specs if s.name not in ranged and hint(as_read(s, runner.flow), runner.flow) == Hint()]
    return [free] * bool(free) + [[name] for name in free if 1 < len(free) <= _MOST_ALONE]


def _rescaled(trial: Attempt, names: Sequence[str], rescaling: _Rescaling, runner: Runner) -> Attempt | None:
    feed = trial.feed | {name: rescaling.of(trial.feed[name]) for name in names}
    try:
        return Attempt(feed, runner.run(feed))
    except Refused:
        return None
