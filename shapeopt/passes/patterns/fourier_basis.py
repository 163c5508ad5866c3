"""Filters that are the sines and cosines of a Fourier transform under one window."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shapeopt.ir.tensor import Array

ROUNDINGS = 4  # of the window at that tap. A basis that an FFT has made in float32 is off by three


class FourierBasis(NamedTuple):
    points: int  # the filters may be shorter
    direction: int  # the sign of the sines
    window: Array
    rows: list[Array]  # for each filter of each bank, twice its bin, plus 1 for a sine


def fourier_basis(banks: Sequence[Array]) -> FourierBasis | None:
    """For banks of [filters, taps] in any order, among which is bin 0: that filter is the window."""
    filters = np.concatenate(banks).astype(np.float64)
    if not np.isfinite(filters).all():
        return None
    window, (count, taps) = filters[np.abs(filters.sum(1)).argmax()], filters.shape
    tolerance = ROUNDINGS * np.finfo(banks[0].dtype).eps * np.abs(window)
    if not window.any() or (np.abs(filters) > np.abs(window) + tolerance).any():
        return None
    for points in dict.fromkeys(n for n in (taps, count - 2, count - 1, count // 2) if n >= taps):
        for direction in (-1, 1):
            rows = _nearest(filters, window, points, direction)
            angles = 2 * np.pi / points * (np.outer(rows // 2, np.arange(taps)) % points)
            waves = np.where(rows[:, None] % 2, direction * np.sin(angles), np.cos(angles))
            if (np.abs(waves * window - filters) <= tolerance).all():
                ends = np.cumsum([len(bank) for bank in banks])
                return FourierBasis(points, direction, window, np.split(rows, ends[:-1]))
    return None


def _nearest(filters: Array, window: Array, points: int, direction: int) -> Array:
    """The wave at the least distance from each filter. Of a bin's equal mirror images, the lower one."""
    overlaps, squares = np.fft.fft(filters * window, points), np.fft.fft(window**2, points).real
    doubled = squares[2 * np.arange(points) % points]
    cosines = (squares[0] + doubled) / 2 - 2 * overlaps.real
    sines = (squares[0] - doubled) / 2 + 2 * direction * overlaps.imag
    distances = np.stack([cosines, sines], axis=-1).reshape(len(filters), -1)
    return np.asarray((distances + 1e-12 * squares[0] * np.arange(2 * points)).argmin(1))
