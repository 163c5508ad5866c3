"""Conditions on constants, under which they can be regrouped without cancelling, absorbing or overflowing.

A model's constants say how its values vary: by about 1 once they are scaled, and at most as pixels do before that.
"""

from __future__ import annotations

import numpy as np

from shapeopt.ir.ops import FLOAT16, Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import Declined, UOp
from shapeopt.rewrite.rounding.constants import peak
from shapeopt.rewrite.rounding.magnifiers import MOST_CANCELLED

LEAST_OFFSET, LARGEST_OFFSET = 1e-3, 256
HALF = np.finfo(FLOAT16)


def require_small_offset(shift: UOp, scale: UOp | None) -> None:
    """For `(x + shift) * scale`, which is exact near `-shift` only in this order."""
    if shift.op is not Op.CONST or (scale and scale.op is not Op.CONST):
        raise Declined("a shift could cancel a term of any size")
    if peak(shift) > LARGEST_OFFSET or _scaled_peak(shift, scale) > MOST_CANCELLED:
        raise Declined("it would make large terms whose difference is the result")
    if scale and 0 < _scaled_peak(shift, scale) < LEAST_OFFSET:
        raise Declined("its constants are too small to show how much the values vary")


def require_unabsorbed(shift: UOp, scale: UOp | None, last: UOp) -> None:
    """For `(x + shift) * scale + last`, whose shifts are to be one."""
    small, large = sorted((_scaled_peak(shift, scale), peak(last))) if last.op is Op.CONST else (0, 0)
    if 0 < MOST_CANCELLED * small < large:
        raise Declined("a small constant would be lost in a large one that cancels")


def require_small_response(weights: Array, shift: Array) -> None:
    """For a shift that goes through `weights`, of [outputs, terms], into a bias that then cancels it."""
    spread = np.clip(np.linalg.norm(weights, axis=1), 1, np.sqrt(weights.shape[1]))
    is_small = (np.linalg.norm(weights * shift, axis=1) <= MOST_CANCELLED * spread).all()
    if not is_small or np.abs(shift).max() > LARGEST_OFFSET:
        raise Declined("its bias would cancel terms that are large beside the result")


def require_half_range(old: UOp, new: Array) -> None:
    """For float16 weights, with a row for each channel, that are to be `new`: none may overflow or lose its bits."""
    peaks = np.abs(new).max(axis=1)
    faint = peaks[(peaks > 0) & (peaks < min(MOST_CANCELLED * HALF.smallest_normal, peak(old)))]
    if faint.size or not (np.abs(new).sum(axis=1) < HALF.max / MOST_CANCELLED).all():
        raise Declined("the weights would leave the range of float16")


def _scaled_peak(shift: UOp, scale: UOp | None) -> float:
    return float(np.abs(shift.values * scale.values.astype(np.float64)).max(initial=0)) if scale else peak(shift)
