"""How an image is cut into tiles, and the tables of indices that pick them. The runtime computes the tables."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Ints, Pad
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.ops import Op
from shapeopt.ir.steps import Reshape
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import Arena, UOp
from shapeopt.targets.cpu import CPU

MOST_STRIPS = 12
LEAST_STRIP = 16  # tiles of one image, so that filling up the last strip or block wastes little
BLOCK_TILES = 0.75  # for each channel. Each block packs the weights anew, so wider layers need longer ones


class Reach(NamedTuple):
    """The pixels that a tile reads along one axis: `stride` times its first position, plus `offsets`."""

    offsets: Array  # of two axes. The first goes before the tiles in a table, and the second after them
    before: int = 0  # the padding that the image's own outputs read
    after: int = 0
    stride: int = 1


@dataclass(frozen=True)
class Tiling:
    """An image's pixels in the order [strip, block, place in the tile, batch, tile]. The last tiles overhang it.

    A strip goes through all the steps of a layer while it is in the shared cache. Each step gives a thread the same
    blocks, which spares the copies from one core's cache to another's.
    """

    arena: Arena
    batch: Dim
    sizes: Shape
    tile: Ints
    dilations: Ints  # between the pixels of a tile, so that this many tiles interleave
    block_tiles: int  # the fewest

    @staticmethod
    def of(image: UOp, tile: Ints, dilations: Ints) -> Tiling:
        batch, channels, *sizes = image.shape
        return Tiling(image.arena, batch, tuple(sizes), tile, dilations, math.ceil(BLOCK_TILES * dim.number(channels)))

    @cached_property
    def counts(self) -> Shape:
        """The tiles along each axis."""
        axes = zip(map(dim.bracketed, self.sizes), self.tile, self.dilations)
        return tuple(dim.bracketed(dim.ceildiv(size, m * d)) * d for size, m, d in axes)

    @property
    def tiles(self) -> Dim:
        """Of one image."""
        return dim.product(self.counts)

    @cached_property
    def strips(self) -> int:
        return max(1, min(dim.typical(self._wanted), MOST_STRIPS, dim.typical(self.tiles) // LEAST_STRIP))

    @property
    def _wanted(self) -> Dim:
        return dim.bracketed(dim.maximum(self.batch * self.tiles // CPU.strip_tiles, 1))

    @cached_property
    def used(self) -> Dim:
        """A small image leaves the later strips empty, where a Reshape can say so. Each would read all the weights."""
        if not self.arena.dialect.allowzero:
            return self.strips
        return dim.bracketed(dim.minimum(self._wanted, self.strips))

    @cached_property
    def blocks(self) -> int:
        """Of a strip: one, or an even number. Where sizes are dynamic, a strip may be as short as the shortest."""
        length = dim.typical(self.tiles) // self.strips
        tiles = dim.typical(self.batch) * length
        if not isinstance(self.tiles, int):
            tiles = min(tiles, CPU.strip_tiles)
        return max(1, min(tiles // self.block_tiles, length // LEAST_STRIP) // 2 * 2)

    @cached_property
    def length(self) -> Dim:
        """The tiles that a block has of each image."""
        return dim.bracketed(1 + (self.tiles - 1) // (self.used * self.blocks))

    def _is_used(self, strip: int) -> Dim:
        return dim.minimum(self.used // (strip + 1), 1) if strip else 1

    @cached_property
    def strip_shapes(self) -> list[Shape]:
        places = self.blocks * math.prod(self.tile)
        return [(places, self.batch, self._is_used(strip) * self.length) for strip in range(self.strips)]

    @property
    def own_pixels(self) -> list[Reach]:
        return [Reach(np.arange(m)[:, None] * d) for m, d in zip(self.tile, self.dilations)]

    def places(self) -> UOp:
        """The row of each pixel, as an image of [batch, *sizes]."""
        arena, batch, length = self.arena, self.batch, self.length
        tiles, phases = [], []
        for axis, (size, m, d) in enumerate(zip(self.sizes, self.tile, self.dilations)):
            position = reshaped(arena.ramp(size), (size, *[1] * (len(self.sizes) - axis - 1)))
            tile = _sum(_times(_quotient(position, m * d), d), _remainder(position, d))
            tiles.append(_times(tile, dim.product(self.counts[axis + 1 :])))
            phase = _remainder(_quotient(position, d), m)
            phases.append(phase and _times(phase, math.prod(self.tile[axis + 1 :]) * batch * length))
        samples = reshaped(_times(arena.ramp(batch), length), (batch, *[1] * len(self.sizes)))
        jumps = _times(_quotient(_sum(*tiles), length), (math.prod(self.tile) * batch - 1) * length)
        return _sum(samples, *map(_sum, tiles, phases), jumps if self.strips * self.blocks > 1 else None)

    def tables(self, places: UOp, reaches: Sequence[Reach], filler: int | None, *, by_tile: bool = False) -> list[UOp]:
        """For each strip, the `places` that its tiles read, as [block, first offsets, batch, tile, second offsets].

        Outside the image that is `filler`, or without one the place of the nearest pixel. `by_tile` puts the first
        offsets after the tile too.
        """
        arena, padded = self.arena, self._padded(places, reaches, filler)
        image, parts = padded.shape[: len(reaches) + 1], padded.shape[len(reaches) + 1 :]
        strides = [count_of(image[axis + 1 :]) for axis in range(len(image))]
        blocks = self.used * self.blocks
        tiles = reshaped(arena.ramp(blocks * self.length), (blocks, 1, 1, self.length, 1))
        starts, offsets = [reshaped(_times(arena.ramp(self.batch), strides[0]), (self.batch, 1, 1))], []
        grid = np.indices([reach.offsets.shape[side] for side in (0, 1) for reach in reaches])
        leading = 1 if by_tile else math.prod(len(reach.offsets) for reach in reaches)
        for axis, (reach, m, d) in enumerate(zip(reaches, self.tile, self.dilations)):
            tile = _quotient(tiles, dim.product(self.counts[axis + 1 :]))
            if position := _remainder(tile, self.counts[axis]) if axis else tile:
                start = _sum(_times(_quotient(position, d), m * d), _remainder(position, d))
                starts.append(_times(start, reach.stride * strides[axis + 1]))
            spread = reach.offsets[grid[axis], grid[len(reaches) + axis]].reshape(leading, 1, 1, -1)
            offsets.append(_times(places.constant(spread), strides[axis + 1]))
        indices = _sum(_sum(*starts), _sum(*offsets))
        indices = reshaped(indices, (self.used, self.blocks * dim.product(indices.shape[1:])))
        table = reshaped(padded, (count_of(image), *parts)).gather(indices, axis=0)
        picks = (arena.ramp(self._is_used(strip), strip) for strip in range(self.strips))
        return [table.gather(pick, axis=0) for pick in picks] if self.strips > 1 else [table]

    def _padded(self, places: UOp, reaches: Sequence[Reach], filler: int | None) -> UOp:
        """Far enough for the tiles that overhang, and for those that only fill up the last blocks."""
        after = [
            reach.after + ((1 if axis else self.used * self.blocks) * m * d - 1) * reach.stride
            for axis, (reach, m, d) in enumerate(zip(reaches, self.tile, self.dilations))
        ]
        before, parts = [reach.before for reach in reaches], [0] * (places.rank - len(reaches) - 1)
        pad = Pad((0, *before, *parts), (0, *after, *parts), "edge" if filler is None else "constant")
        return self.arena.make(Op.PAD, (places, places.constant(filler or 0)), pad)


def count_of(shape: Shape) -> Dim:
    """Multiplied out, the sizes of a padded volume would take hundreds of nodes."""
    return dim.product(map(dim.bracketed, shape))


def reshaped(u: UOp, shape: Sequence[Dim]) -> UOp:
    """By a plain Reshape. No rule tidies up after these, and a search for better steps would find none."""
    return u if u.shape == tuple(shape) else u.step(Reshape(u.shape, tuple(shape)))


def _times(indices: UOp, factor: Dim) -> UOp:
    return indices if factor == 1 else indices * indices.arena.sizes([factor], ())


def _quotient(indices: UOp, divisor: Dim) -> UOp:
    return indices if divisor == 1 else indices / indices.arena.sizes([divisor], ())


def _remainder(indices: UOp, divisor: Dim) -> UOp | None:
    """None stands for zeros."""
    return None if divisor == 1 else indices.apply(Op.MOD, indices.arena.sizes([divisor], ()))


def _sum(*terms: UOp | None) -> UOp:
    return reduce(lambda a, b: a + b, filter(None, terms))
