"""The matrices of F(m, r), which gets m outputs of a filter of r taps from m + r - 1 multiplications."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from shapeopt.ir.tensor import Array

# The finite points at which the polynomials are evaluated, by the size of a tile; the last point is infinity.
# They have few bits, so that the matrices for data are exact in float32. The usual 1 and 2 round 3 times worse.
POINTS = {
    1: (),
    2: (0,),
    3: (1, -1),
    4: (0, 1, -1),
    5: (1 / 2, -1 / 2, 3 / 2, -3 / 2),
    6: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2),
    7: (1 / 4, -1 / 4, 3 / 4, -3 / 4, 3 / 2, -3 / 2),
    8: (0, 1 / 2, -1 / 2, 1, -1, 2, -2),
    9: (1 / 4, -1 / 4, 3 / 4, -3 / 4, 5 / 4, -5 / 4, 5 / 2, -5 / 2),
    10: (0, 3 / 8, -3 / 8, 3 / 4, -3 / 4, 5 / 4, -5 / 4, 5 / 2, -5 / 2),
}
DOUBLED_POINTS = (0, 1, -1, 7 / 4, -7 / 4)


class Transforms(NamedTuple):
    """The outputs are `outputs @ ((filters @ taps) * (inputs @ tile))`."""

    inputs: Array
    filters: Array
    outputs: Array


@cache
def transforms(outputs: int, taps: int) -> Transforms:
    return _from_points(np.array(POINTS[outputs + taps - 1], np.float64), outputs, taps)


def doubled_transforms() -> Transforms:
    """F(4, 3) on a tile of the form a, b, b, c, c, d, given as a, b, c, d. At the point -1 it is always zero."""
    inputs, filters, outputs = _from_points(np.array(DOUBLED_POINTS), 4, 3)
    inputs = inputs @ np.eye(4)[[0, 1, 1, 2, 2, 3]]
    kept = inputs.any(axis=1)
    return Transforms(inputs[kept], filters[kept], outputs[:, kept])


def _from_points(points: Array, outputs: int, taps: int) -> Transforms:
    size = outputs + taps - 1

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Lagrange's polynomials, whose denominators go to the filters.
    others = [np.delete(points, index) for index in range(size - 1)]
    numerators = [np.polynomial.polynomial.polyfromroots(roots) for roots in (*others, points)]
    denominators = [*(np.prod(point - roots) for point, roots in zip(points, others)), 1]
    inputs = np.array([np.pad(row, (0, size - len(row))) for row in numerators])
    return Transforms(inputs, evaluation(taps) / np.array(denominators)[:, None], evaluation(outputs).T)
