"""How far the outputs really moved, whatever excuses it."""

from collections.abc import Iterator

import numpy as np

from shapeopt.ir.tensor import Array
from shapeopt.runtime.session import Values
from shapeopt.verification.comparing.compare import leaves, peak
from shapeopt.verification.outcome import Drift


def drifts(expected: Values, actual: Values) -> Iterator[Drift]:
    """Of each output that is not the same in both results."""
    for name, value in expected.items():
        found = dict(leaves(actual.get(name)))
        for place, want in leaves(value):
            got = found.get(place)
            if got is None or got.shape != want.shape:
                yield Drift(name, reshaped=True)
            elif not np.array_equal(want, got) and (drift := _drift(name, want, got)).difference:
                yield drift


def severity(drift: Drift) -> tuple[bool, float]:
    return drift.reshaped, drift.difference / (drift.magnitude or drift.difference or 1)


def _drift(name: str, want: Array, got: Array) -> Drift:
    if want.dtype.kind not in "fiu":
        return Drift(name, 1.0, 1.0)
    wide = np.promote_types(want.dtype, np.float32)
    with np.errstate(all="ignore"):
        return Drift(name, peak(got.astype(wide, copy=False) - want), peak(want.astype(wide, copy=False)))
