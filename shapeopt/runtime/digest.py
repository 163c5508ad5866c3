"""A small stand-in for a large tensor, in which a change of any one value still shows."""

from dataclasses import dataclass

import numpy as np

from shapeopt.ir.tensor import Array

_SUMS = 16381  # a prime, so that values which swap places seldom fall in one sum


@dataclass(frozen=True)
class Digest:
    shape: tuple[int, ...]
    sums: Array


def digest(array: Array) -> Digest:
    flat = array.reshape(-1).astype(np.promote_types(array.dtype, np.float32), copy=False)
    if flat.size <= _SUMS:
        return Digest(array.shape, flat)
    rest = flat.size % _SUMS
    with np.errstate(all="ignore"):
        sums = flat[rest:].reshape(-1, _SUMS).sum(axis=0)
        sums[:rest] += flat[:rest]
    return Digest(array.shape, sums)
