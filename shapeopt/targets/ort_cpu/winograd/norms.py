"""Norms of an image that is in tile order."""

from __future__ import annotations

from typing import NamedTuple

from shapeopt.ir import dim
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.targets.ort_cpu.winograd.rows import Rows
from shapeopt.targets.ort_cpu.winograd.tiling import Tiling, count_of, reshaped


class GroupNorm(NamedTuple):
    """An InstanceNormalization of an image's channels, or of groups of them between two Reshapes."""

    image: UOp
    norm: UOp
    inner: tuple[UOp, ...]

    @staticmethod
    def ending_in(u: UOp) -> GroupNorm | None:
        if u.op is Op.INSTANCE_NORM:
            return GroupNorm(u.src[0], u, ())
        if not u.is_reshape or (norm := u.src[0]).op is not Op.INSTANCE_NORM or not norm.src[0].is_reshape:
            return None
        image, groups = norm.src[0].src[0], norm.shape[1]
        is_grouped = norm.shape[0] == u.shape[0] and isinstance(groups, int) and dim.divide(u.shape[1], groups)
        return GroupNorm(image, norm, (norm, norm.src[0])) if is_grouped and image.shape == u.shape else None

    def of(self, x: Rows, tiling: Tiling, batch_norm: UOp | None) -> Rows:
        """In two passes, since a mean of squares would cancel. A `batch_norm` after it takes no pass of its own."""
        x = (x if x.is_finite else x.moved(x.places)).in_order(tiling)
        weights = list(map(_is_inside, tiling.tables(x.places, tiling.own_pixels, filler=-1), x.strips))
        mean = self._mean(x, weights)
        centred = x.map(lambda rows: rows - mean)
        variance = self._mean(centred.map(lambda rows: rows * rows), weights)
        scale, shift = (self._for_channels(values) for values in self.norm.src[1:])
        if batch_norm:
            factor, offset = scale_and_shift(batch_norm)
            scale, shift = scale * factor, shift * factor + offset
        scale = scale / (variance + self.norm.attrs["epsilon"]).sqrt()
        return centred.map(lambda rows: rows * scale + shift)

    def _mean(self, x: Rows, weights: list[UOp]) -> UOp:
        """Of [batch, 1, channels]."""
        first, *others = (weight @ rows for weight, rows in zip(weights, x.strips))
        sums = (first.apply(Op.SUM, *others) if others else first).reduce("Sum", [0])
        batch, groups = self.norm.shape[:2]
        totals = reshaped(sums, (batch, 1, groups, x.channels // groups)).reduce("Sum", [3])
        terms = count_of(self.image.shape[2:]) * (x.channels // groups)
        count = sums.arena.sizes([terms], ()).cast(sums.dtype)
        return self._for_channels(reshaped(totals, (batch, 1, groups)) / count)

    def _for_channels(self, values: UOp) -> UOp:
        """From one value for each group, along the last axis."""
        channels = self.image.shape[1]
        if (width := channels // self.norm.shape[1]) == 1:
            return values
        return values.gather(values.arena.ramp(channels) / dim.number(width), axis=values.rank - 1)


def scale_and_shift(batch_norm: UOp) -> tuple[UOp, UOp]:
    """As onnxruntime's kernel computes them."""
    scale, shift, mean, variance = batch_norm.src[1:]
    scale = scale / (variance + batch_norm.attrs["epsilon"]).sqrt()
    return scale, shift - mean * scale


def _is_inside(table: UOp, rows: UOp) -> UOp:
    """1 for each row that is a pixel and 0 for each that overhangs, as a left operand for `rows`."""
    mask = table.apply(Op.GREATER, -1).cast(rows.dtype)
    return reshaped(mask, (*rows.shape[:2], 1, rows.shape[2]))
