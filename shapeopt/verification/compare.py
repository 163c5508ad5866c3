"""Compare two values: arrays, or sequences and maps of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shapeopt.ir.tensor import Array
from shapeopt.runtime.inputs import type_name
from shapeopt.verification.tolerance import Tolerance

MOST_NOISE = 0.1  # of a tensor's largest value: if noise could excuse more, any result might pass
_NOISE_MARGIN = 8
_NEGLIGIBLE = 1e-4  # noise up to this always counts: a result may be nothing but what is left of numbers that cancel


@dataclass(frozen=True)
class Difference:
    fault: str = ""
    error: float = 0.0
    """The largest error of a float, as a share of its magnitude."""


def compare(expected: Any, actual: Any, tolerance: Tolerance, noisy: Sequence[Any] = ()) -> Difference:
    """`noisy` holds other results of the original, which differ from `expected` by its own rounding."""
    wanted, found = dict(leaves(expected)), dict(leaves(actual))
    if wanted.keys() != found.keys():
        return Difference("has other items or keys than the original's")
    others = [dict(leaves(value)) for value in noisy]
    largest = 0.0
    for place, array in wanted.items():
        difference = _compare_arrays(array, found[place], tolerance, [o[place] for o in others if place in o])
        if difference.fault:
            return Difference(f"{place} {difference.fault}".lstrip())
        largest = max(largest, difference.error)
    return Difference(error=largest)


def leaves(value: Any, place: str = "") -> Iterator[tuple[str, Array]]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from leaves(item, f"{place}item {index} ")
    elif isinstance(value, dict):
        keys = sorted(value)
        yield f"{place}keys", np.array(keys, object)
        yield f"{place}values", np.array([value[key] for key in keys])
    elif value is not None:
        yield place.rstrip(), np.asarray(value)


def _compare_arrays(expected: Array, actual: Array, tolerance: Tolerance, noisy: Sequence[Array]) -> Difference:
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return Difference(f"is {_kind(actual)}, not {_kind(expected)}")
    if np.array_equal(expected, actual):
        return Difference()
    if expected.dtype.kind != "f":
        return _first_of(expected != actual, expected, actual)
    wide = np.promote_types(expected.dtype, np.float32)
    want, got = np.atleast_1d(expected.astype(wide, copy=False), actual.astype(wide, copy=False))
    if not (np.isfinite(want).all() and np.isfinite(got).all()):
        finite = np.isfinite(want) & np.isfinite(got)
        if (wrong := ~finite & (want != got) & ~(np.isnan(want) & np.isnan(got))).any():
            return _first_of(wrong, expected, actual)
        want, got = np.where(finite, want, 0), np.where(finite, got, 0)
    with np.errstate(all="ignore"):
        error, magnitude = np.abs(got - want) - tolerance.atol, magnitudes(want)
        excess = error - tolerance.rtol * magnitude
        if excess.max() > (slack := _noise(expected, noisy, tolerance.most_noise)):
            return _first_of(excess > slack, expected, actual, int(excess.argmax()))
        return Difference(error=float(np.divide(error, magnitude, out=error, where=magnitude > 0).max(initial=0)))


def magnitudes(values: Array) -> Array:
    """What `rtol` applies to, for each of these finite values."""
    sizes: Array = np.abs(values)
    sizes += typical(sizes)
    return sizes


def typical(sizes: Array) -> float:
    """The mean of the values that are not zero, leaving out the huge ones that masks are made of."""
    sample = sizes.reshape(-1)[:: sizes.size // 16381 | 1]
    sample = sample[sample > 0]
    if not sample.size:
        return float(sizes.max(initial=0))
    ordinary = sample[sample < 1e3]
    return float((ordinary if 20 * ordinary.size > sample.size else sample).mean(dtype=np.float64))


def _noise(expected: Array, noisy: Sequence[Array], most: float) -> float:
    def largest(values: Array) -> float:
        return float(np.abs(values[np.isfinite(values)]).max(initial=0))

    alike = (other for other in noisy if other.shape == expected.shape)
    spread = max((largest(np.asarray(other.astype(np.float64) - expected)) for other in alike), default=0.0)
    return spread and min(_NOISE_MARGIN * spread, max(most * largest(expected), _NEGLIGIBLE))


def _first_of(wrong: Array, expected: Array, actual: Array, worst: int | None = None) -> Difference:
    flat = int(np.argmax(wrong)) if worst is None else worst
    index = [int(i) for i in np.unravel_index(flat, expected.shape)]
    got, want = (_shown(array.reshape(-1)[flat]) for array in (actual, expected))
    return Difference(f"differs in {np.count_nonzero(wrong)} of {expected.size} values: {got} for {want} at {index}")


def _shown(value: Any) -> str:
    return repr(value) if isinstance(value, str) else str(value)


def _kind(array: Array) -> str:
    return f"{type_name(array.dtype)}{list(array.shape)}"
