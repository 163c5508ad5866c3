"""Compare two values: arrays, or sequences and maps of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

from shapeopt.ir.tensor import Array
from shapeopt.runtime.inputs import type_name
from shapeopt.verification.comparing.tolerance import Tolerance

MOST_NOISE = 0.1  # of a tensor's largest value: if noise could excuse more, any result might pass
_USUAL = Tolerance()
_NOISE_MARGIN = 8
_NEGLIGIBLE = 1e-4  # noise up to this always counts: a result may be nothing but what is left of numbers that cancel


@dataclass(frozen=True)
class Difference:
    fault: str = ""
    error: float = 0.0
    """The largest error of a float, as a share of its magnitude."""
    is_vague: bool = False
    """Noise excused an error so large that a wrong result would have passed too."""


def compare(
    expected: Any, actual: Any, tolerance: Tolerance = _USUAL, noisy: Sequence[Any] = (), mask: Array | None = None
) -> Difference:
    """`noisy` holds other results of the original, which differ from `expected` by its own rounding.

    With a `mask` of an array's shape, only those places count, also for the magnitude.
    """
    wanted, found = dict(leaves(expected)), dict(leaves(actual))
    if wanted.keys() != found.keys():
        return Difference("has other items or keys than the original's")
    others = [dict(leaves(value)) for value in noisy]
    largest, is_vague = 0.0, False
    for place, array in wanted.items():
        alike = [other[place] for other in others if place in other and other[place].shape == array.shape]
        difference = _compare_arrays(array, found[place], tolerance, alike, mask)
        if difference.fault:
            return Difference(f"{place} {difference.fault}".lstrip())
        largest, is_vague = max(largest, difference.error), is_vague or difference.is_vague
    return Difference("", largest, is_vague)


def upsets(expected: Any, actual: Any, tolerance: Tolerance, mask: Array | None) -> set[tuple[str, str]]:
    """Each tensor that differs, with the ways in which it does: in its values, and perhaps its shape or its NaNs."""
    wanted, found = dict(leaves(expected)), dict(leaves(actual))
    if wanted.keys() != found.keys():
        return {("", "items")}
    ways = set()
    for place, want in wanted.items():
        if _compare_arrays(want, got := found[place], tolerance, (), mask).fault:
            ways.add((place, "values"))
            if _kind(want) != _kind(got):
                ways.add((place, "shape"))
            elif is_floats(want) and (np.isfinite(want) != np.isfinite(got)).any():
                ways.add((place, "finite"))
    return ways


def is_empty(value: object) -> bool:
    return isinstance(value, np.ndarray) and not value.size


def is_floats(value: object) -> TypeGuard[Array]:
    """Is it an array of floats that is not empty?"""
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size > 0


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


def _compare_arrays(
    expected: Array, actual: Array, tolerance: Tolerance, noisy: Sequence[Array], mask: Array | None
) -> Difference:
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return Difference(f"is {_kind(actual)}, not {_kind(expected)}")
    places = np.flatnonzero(mask) if mask is not None and mask.shape == expected.shape else slice(None)
    want, got = expected.reshape(-1)[places], actual.reshape(-1)[places]

    def fault(wrong: Array, rank: Array) -> Difference:
        worst = np.arange(expected.size)[places][rank.argmax()]
        index = [int(i) for i in np.unravel_index(worst, expected.shape)]
        values = " for ".join(_shown(array.reshape(-1)[worst]) for array in (actual, expected))
        return Difference(f"differs in {np.count_nonzero(wrong)} of {wrong.size} values: {values} at {index}")

    if np.array_equal(want, got):
        return Difference()
    if expected.dtype.kind != "f":
        return fault(want != got, want != got)
    want, got = (each.astype(np.promote_types(expected.dtype, np.float32), copy=False) for each in (want, got))
    if not (np.isfinite(want).all() and np.isfinite(got).all()):
        finite = np.isfinite(want) & np.isfinite(got)
        if (wrong := ~finite & (want != got) & ~(np.isnan(want) & np.isnan(got))).any():
            return fault(wrong, wrong)
        want, got = np.where(finite, want, 0), np.where(finite, got, 0)
    with np.errstate(all="ignore"):
        error, magnitude = np.abs(got - want) - tolerance.atol, magnitudes(want)
        excess = error - tolerance.rtol * magnitude
        slack = _noise(expected.reshape(-1)[places], [each.reshape(-1)[places] for each in noisy], tolerance.most_noise)
        if excess.max() > slack:
            return fault(excess > slack, excess)
        is_vague = slack > _NEGLIGIBLE and bool((excess > np.maximum(MOST_NOISE * magnitude, _NEGLIGIBLE)).any())
        largest = float(np.divide(error, magnitude, out=error, where=magnitude > 0).max(initial=0))
    return Difference("", largest, is_vague)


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


def peak(values: Array) -> float:
    """The largest magnitude that is finite."""
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def _noise(expected: Array, noisy: Sequence[Array], most: float) -> float:
    spread = max((peak(other.astype(np.float64) - expected) for other in noisy), default=0.0)
    return spread and min(_NOISE_MARGIN * spread, max(most * peak(expected), _NEGLIGIBLE))


def _shown(value: Any) -> str:
    return repr(value) if isinstance(value, str) else str(value)


def _kind(array: Array) -> str:
    return f"{type_name(array.dtype)}{list(array.shape)}"
