"""An image as rows of channels, in any order. Moving its pixels then only changes a table of their places."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from shapeopt.ir import dim
from shapeopt.ir.dim import Dim
from shapeopt.ir.ops import Op
from shapeopt.ir.steps import Transpose
from shapeopt.ir.uop import UOp, concat
from shapeopt.targets.ort_cpu.winograd.tiling import Reach, Tiling, count_of, reshaped


@dataclass(frozen=True)
class Rows:
    strips: tuple[UOp, ...]  # each of [block and place in the tile, batch, tile, channels]
    places: UOp  # of [batch, *sizes]: each pixel's index among the rows of all strips
    tiling: Tiling | None = None  # if they are in its order
    is_finite: bool = True  # also in the rows that overhang the image

    @staticmethod
    def of(image: UOp) -> Rows:
        """Channels last, which onnxruntime gives for free as it leaves NCHWc."""
        (batch, channels, *sizes), count = image.shape, count_of(image.shape[2:])
        pixels = _transposed(image, (0, *range(2, image.rank), 1))
        places = reshaped(image.arena.ramp(batch * count), (batch, *sizes))
        return Rows((reshaped(pixels, (1, batch, count, channels)),), places)

    @staticmethod
    def tiled(strips: Sequence[UOp], tiling: Tiling, channels: Dim) -> Rows:
        shaped = (reshaped(x, (*shape, channels)) for x, shape in zip(strips, tiling.strip_shapes))
        return Rows(tuple(shaped), tiling.places(), tiling)

    @staticmethod
    def side_by_side(parts: Sequence[Rows], width: int) -> Rows:
        """A Concat of channels that copies nothing: a pixel is several rows of one `width`. Only `gather` reads it."""
        split = [part.split(dim.number(part.channels) // width) for part in parts]
        starts = accumulate((dim.total(dim.product(x.shape[:-1]) for x in part.strips) for part in split), initial=0)
        first, *others = (x.places + x.places.arena.sizes([start], ()) for x, start in zip(split, starts))
        strips = tuple(strip for part in split for strip in part.strips)
        return Rows(strips, first.apply(Op.CONCAT, *others, axis=first.rank - 1))

    @property
    def channels(self) -> Dim:
        return self.strips[0].shape[-1]

    def image(self) -> UOp:
        pixels = self._joined(with_zeros=False).gather(self.places, axis=0)
        return _transposed(pixels, (0, pixels.rank - 1, *range(1, pixels.rank - 1)))

    def map(self, function: Callable[[UOp], UOp]) -> Rows:
        return replace(self, strips=tuple(map(function, self.strips)))

    def moved(self, places: UOp) -> Rows:
        return replace(self, places=places, tiling=None)

    def split(self, parts: int) -> Rows:
        """Each row as several shorter ones. The places get a last axis that counts them."""
        places = reshaped(self.places, (*self.places.shape, 1))
        if parts == 1:
            return self.moved(places)
        short = self.map(lambda x: reshaped(x, (*x.shape[:2], x.shape[2] * parts, self.channels // parts)))
        return short.moved(places * parts + places.arena.ramp(parts))

    def gather(
        self, tiling: Tiling, reaches: Sequence[Reach], *, pads_with_zeros: bool = True, by_tile: bool = False
    ) -> list[UOp]:
        """For each strip of `tiling`, the rows that its tiles read."""
        rows = self._joined(with_zeros=pads_with_zeros)
        filler = -1 if pads_with_zeros else None
        return [rows.gather(table, axis=0) for table in tiling.tables(self.places, reaches, filler, by_tile=by_tile)]

    def in_order(self, tiling: Tiling) -> Rows:
        if self.tiling == tiling:
            return self
        return Rows.tiled(self.gather(tiling, tiling.own_pixels, pads_with_zeros=False), tiling, self.channels)

    def _joined(self, *, with_zeros: bool) -> UOp:
        """The row of zeros is last. Several strips always get it, so that all their readers share one Concat."""
        parts = [reshaped(x, (dim.product(x.shape[:-1]), self.channels)) for x in self.strips]
        if with_zeros or parts[1:]:
            parts.append(parts[0].constant(0).expand((1, self.channels)))
        return concat(parts, 0)


def _transposed(x: UOp, perm: Sequence[int]) -> UOp:
    """By just the Transpose that onnxruntime takes into its reordering, unless it undoes an earlier view."""
    return x.transpose(perm) if x.op is Op.VIEW else x.step(Transpose(x.shape, tuple(perm)))
