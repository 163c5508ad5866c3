"""How much noise a changed matrix would add once it is quantized, with one step for all of its weights."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import elements
from shapeopt.rewrite.rounding.constants import peak

EVEN = 1.1  # scales that differ by less need no look at the weights
OUTLIER_ROOM = 2  # how much a faint input channel may be raised before it is taken to set the inputs' range


class Change(NamedTuple):
    sources: Sequence[UOp]
    factor: Callable[[], float]  # by which the noise grows. It reads weights, so it waits until a target asks


def coarsening(weight: UOp, originals: Collection[UOp]) -> float:
    """The factor by which the noise has grown on the way from `originals` to `weight`."""
    change = _changes(weight).get(weight)
    if not change or weight in originals:
        return 1
    return change.factor() * max(coarsening(source, originals) for source in change.sources)


def note_scaled(new: UOp, old: UOp, scale: UOp, axis: int, *, of_inputs: bool) -> UOp:
    """`new` is the matrix `old` with each index of `axis` scaled."""

    def factor() -> float:
        sizes = np.abs(scale.values.astype(np.float64))
        if sizes.max() <= EVEN * sizes.min() or not (peaks := _peaks(old.values, 1 - axis)).any():
            return 1
        typical = np.sqrt(np.mean(sizes**2))
        # Training gives a small scale to a channel with huge values, and the inputs are then quantized without it.
        inputs = typical / max(OUTLIER_ROOM * sizes.min(), 1e-30) if of_inputs else 0
        return float(max((peaks * sizes).max() / (peaks.max() * typical), inputs))

    return _note(new, [old], factor)


def note_joined(new: UOp, parts: Sequence[UOp]) -> UOp:
    """All the `parts` of `new` get the step of the one with the largest weight."""

    def factor() -> float:
        peaks = np.maximum([peak(part) for part in parts], 1e-30)
        return float(np.sqrt(np.average((peaks.max() / peaks) ** 2, weights=[elements(part) for part in parts])))

    return _note(new, parts, factor)


def note_widened(new: UOp, old: UOp, most_added: float) -> UOp:
    """No weight of `new` is further than `most_added` from that of `old`."""

    def factor() -> float:
        bound = 1 + most_added / max(peak(old), 1e-30)
        return bound if bound <= EVEN else peak(new) / max(peak(old), 1e-30)

    return _note(new, [old], factor)


def _peaks(matrix: Array, axis: int) -> Array:
    return np.asarray(np.maximum(matrix.max(axis), -matrix.min(axis)), np.float64)


def _note(new: UOp, sources: Sequence[UOp], factor: Callable[[], float]) -> UOp:
    if new.rank == 2 and new not in sources:  # filters are quantized channel by channel
        _changes(new).setdefault(new, Change(sources, cache(factor)))
    return new


def _changes(u: UOp) -> dict[UOp, Change]:
    changes: dict[UOp, Change] = u.arena.memo.setdefault(Change, {})
    return changes
