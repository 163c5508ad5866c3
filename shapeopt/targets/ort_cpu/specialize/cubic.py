"""A cubic Resize as products with gathered rows, one axis at a time. The CPU's kernel is scalar and has one thread."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyval

from shapeopt.ir import dim
from shapeopt.ir.args import Node
from shapeopt.ir.dim import Dim
from shapeopt.ir.ops import FLOAT32, INT64, Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.resizes import resize_scales, resized_sizes, spatial_resize_mode
from shapeopt.rewrite.facts import is_finite
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.cpu import CPU, computes
from shapeopt.targets.ort_cpu.target import AnyCpu

MAPPINGS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
EXACT_FACTORS = (2, 4, 8, 16)  # the runtime finds its coordinates in float32, which is exact for these
TAPS = np.arange(-1, 3)
SWAP = (0, 1, 3, 2)


class ResizedAxis(NamedTuple):
    old: Dim
    new: Dim
    scale: float | None  # where the model gives one
    mapping: str
    cubic: Array  # each tap's weight as a polynomial in the fraction: [power, tap]

    @property
    def factor(self) -> int | None:
        """How many new rows lie around each old one, where their weights repeat."""
        factor = self.scale or dim.divide(self.new, self.old)
        return next((n for n in EXACT_FACTORS if n == factor and self.mapping != "align_corners"), None)

    @property
    def may_stay(self) -> bool:
        """Whether an axis that is not empty may keep its size."""
        if self.scale:
            return 1 <= self.scale < 2 and not dim.at_most(self.old + 1, self.new)
        return not (self.factor or dim.at_most(self.old + 1, self.new) or dim.at_most(self.new + 1, self.old))


# A Conv of the phases would be as fast, but a quantizer would make it a ConvInteger and round the picture to 8 bits.
@specialize.rule("Resize", pays=computes(CPU.least_for_change), exact=False, target=AnyCpu)
def cubic_resize_as_matmuls(u: UOp) -> UOp | None:
    """The CPU's cubic Resize is scalar. Along each axis it is a product of a few weights with gathered rows."""
    if spatial_resize_mode(u) != "cubic" or u.rank != 4 or not (axes := _axes(u)):
        return None
    x, (down, across) = u.src[0], axes
    if not is_finite(x) and (down.may_stay or across.may_stay):
        raise Declined("where a size stays, taps of weight 0 would spread an infinity in another way")
    can_reshape = u.arena.dialect.allowzero or min(map(dim.low, x.shape[2:])) > 0
    # A fifth tap, of weight 0, would spread an infinity.
    if down.factor and across.factor and can_reshape and is_finite(x):
        wide = _enlarged(x.transpose(SWAP), across).transpose(SWAP)  # so the largest image is not transposed
        return _enlarged(wide, down)
    return _resampled(_resampled(x, down).transpose(SWAP), across).transpose(SWAP)


def _axes(u: UOp) -> list[ResizedAxis] | None:
    given, old, new = u.arg_as(Node).given, u.src[0].shape[2:], u.shape[2:]
    mapping, a = given.get("coordinate_transformation_mode", "half_pixel"), given.get("cubic_coeff_a", -0.75)
    if mapping not in MAPPINGS or given.get("exclude_outside") or not -1 <= a <= 0:
        return None
    cubic = np.array([[0, 1, 0, 0], [a, 0, -a, 0], [-2 * a, -a - 3, 2 * a + 3, a], [a, a + 2, -a - 2, -a]])
    if not (scales := resize_scales(u)):
        is_known = resized_sizes(u) == u.shape
        return [ResizedAxis(*sizes, None, mapping, cubic) for sizes in zip(old, new)] if is_known else None
    for size, resized, scale in zip(old, new, scales[2:]):
        up, down = scale.as_integer_ratio()
        # The runtime copies an image whose sizes stay, which a scale a little over 1 would have stretched.
        if resized != size * up // down or (1 < scale < 1.5 and not dim.at_most(size + 1, resized)):
            return None
    return [ResizedAxis(*sizes, mapping, cubic) for sizes in zip(old, new, scales[2:])]


def _enlarged(x: UOp, axis: ResizedAxis) -> UOp:
    """Each old row and its four neighbours give `factor` new rows, by the same weights."""
    factor = axis.factor or 1
    shift = 0 if axis.mapping == "asymmetric" else 0.5
    places = (np.arange(factor) + shift) / factor - shift
    weights = [np.roll([0, *polyval(place % 1, axis.cubic)], -int(place < 0)) for place in places]
    return _weighted(x, axis, _positions(x, axis.old), np.arange(-2, 3), x.constant(weights))


def _resampled(x: UOp, axis: ResizedAxis) -> UOp:
    """Each new row has its own four weights."""
    if axis.new == axis.old and axis.scale in (None, 1):
        return x
    places = _places(x, axis)
    rows = places.map("Floor")
    fractions = (places - rows).reshape((axis.new, 1, 1))
    weights = x.constant(axis.cubic[-1])
    for coefficients in axis.cubic[-2::-1]:
        weights = fractions * weights + x.constant(coefficients)
    return _weighted(x, axis, rows.cast(INT64), TAPS, weights)


def _places(x: UOp, axis: ResizedAxis) -> UOp:
    """Where each new row lies among the old, with the roundings of the runtime's own float32 arithmetic.

    Sums and products are taken in integers, since a quantizer would round those of floats to 8 bits.
    """
    positions = _positions(x, axis.new)
    if axis.mapping == "align_corners":
        return (positions * _size(x, axis.old - 1)).cast(FLOAT32) / _real(x, dim.maximum(axis.new - 1, 1))
    if axis.mapping == "asymmetric":
        return positions.cast(FLOAT32) / _scale(x, axis, 1)
    places = (positions * 2 + 1).cast(FLOAT32) / _scale(x, axis, 2) - 0.5
    if axis.mapping == "pytorch_half_pixel" and not dim.at_most(2, axis.new):  # a single row lies at 0
        return places.apply(Op.MIN, _real(x, (axis.new - 1) * axis.old))
    return places


def _scale(x: UOp, axis: ResizedAxis, factor: int) -> UOp:
    return x.constant(factor * axis.scale) if axis.scale else _real(x, factor * axis.new) / _real(x, axis.old)


def _weighted(x: UOp, axis: ResizedAxis, rows: UOp, taps: Array, weights: UOp) -> UOp:
    """The rows around each of `rows`, combined. The weights are on the left, where quantizers leave them alone."""
    around, last = rows + rows.constant(taps), axis.old - 1
    if x.arena.dialect.opset >= 12:
        around = around.apply(Op.CLIP, 0, _size(x, last))
    else:
        around = around.cast(FLOAT32).apply(Op.MAX, 0).apply(Op.MIN, _real(x, last)).cast(INT64)
    return (weights @ x.gather(around, 2)).reshape((*x.shape[:2], axis.new, x.shape[3]))


def _positions(x: UOp, length: Dim) -> UOp:
    return x.arena.ramp(length).reshape((length, 1))


def _size(x: UOp, size: Dim) -> UOp:
    return x.arena.sizes([size], ())


def _real(x: UOp, size: Dim) -> UOp:
    return x.constant(size) if isinstance(size, int) else _size(x, size).cast(FLOAT32)
