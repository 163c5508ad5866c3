"""One convolution as a Gather and three MatMuls.

Made of depthwise and 1x3 Convs instead, F(2, 3) gains too little.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Ints, Window
from shapeopt.ir.ops import Op
from shapeopt.ir.steps import Transpose
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import UOp
from shapeopt.targets.cpu import CPU
from shapeopt.targets.ort_cpu.winograd.matrices import Transforms, doubled_transforms, transforms
from shapeopt.targets.ort_cpu.winograd.rows import Rows
from shapeopt.targets.ort_cpu.winograd.tiling import Reach, Tiling, reshaped

FEW_TILES = 6  # output channels for each tile of a strip
NARROW = 256  # channels


class Algorithm(NamedTuple):
    """F(outputs, taps) along one axis. A longer kernel is cut into segments, which count as further channels."""

    outputs: int
    taps: int
    kernel: int
    is_doubled: bool = False  # it is F(4, 3), padded by 1, on an image that has each pixel twice

    @property
    def transforms(self) -> Transforms:
        return doubled_transforms() if self.is_doubled else transforms(self.outputs, self.taps)

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1 - self.is_doubled

    @property
    def segments(self) -> int:
        return math.ceil(self.kernel / self.taps)

    def reach(self, dilation: int, before: int, after: int) -> Reach:
        pixels = np.array([0, 1, 3, 5]) if self.is_doubled else np.arange(self.points)
        offsets = np.add.outer(pixels, self.taps * np.arange(self.segments))
        return Reach(offsets * dilation, before, after + (self.taps * self.segments - self.kernel) * dilation)

    def filter_transform(self) -> Array:
        """Of [points, segments, kernel]."""
        taps = np.eye(self.segments * self.taps, self.kernel).reshape(self.segments, self.taps, self.kernel)
        return (self.transforms.filters @ taps).swapaxes(0, 1)


def tiling_of(conv: UOp, algorithms: Sequence[Algorithm]) -> Tiling:
    tile = tuple(algorithm.outputs for algorithm in algorithms)
    dilations = tuple(d if m > 1 else 1 for m, d in zip(tile, conv.arg_as(Conv).window.dilations))
    return Tiling.of(conv, tile, dilations)


def convolve(conv: UOp, x: Rows, algorithms: Sequence[Algorithm]) -> Rows:
    window, tiling = conv.arg_as(Conv).window, tiling_of(conv, algorithms)
    forward = _kronecker(conv, [algorithm.transforms.inputs for algorithm in algorithms])
    backward = _kronecker(conv, [algorithm.transforms.outputs for algorithm in algorithms])
    (points, gathered), area, outputs = forward.shape, backward.shape[0], conv.shape[1]
    inputs = conv.src[1].shape[1] * math.prod(algorithm.segments for algorithm in algorithms)
    has_few_tiles = _has_few_tiles(tiling, dim.number(outputs))
    filters = _transformed(conv.src[1], algorithms, transposed=has_few_tiles)

    def strip(pixels: UOp, shape: dim.Shape) -> UOp:
        tiles = dim.product(shape[1:])
        spectra = forward @ reshaped(pixels, (gathered, tiles * inputs))
        spectra = reshaped(spectra, (points, tiles, inputs))
        products = filters @ _swapped(spectra) if has_few_tiles else spectra @ filters
        results = backward @ reshaped(products, (points, tiles * outputs))
        return _swapped(reshaped(results, (area, outputs, tiles))) if has_few_tiles else results

    reaches = list(map(Algorithm.reach, algorithms, window.dilations, *_pads(window)))
    strips = list(map(strip, x.gather(tiling, reaches), tiling.strip_shapes))
    return biased(Rows.tiled(strips, tiling, outputs), conv.src[2])


def biased(x: Rows, bias: UOp) -> Rows:
    """An Add pays for each repeat of its shorter operand, so a narrow bias is repeated beforehand."""
    if bias.op is Op.ABSENT:
        return x
    repeats = x.strips[0].shape[0] if dim.at_most(x.channels, NARROW) else 1
    wide = bias.expand((repeats, x.channels)).reshape((repeats * x.channels,))

    def add(rows: UOp) -> UOp:
        return reshaped(reshaped(rows, (dim.product(rows.shape[1:3]), *wide.shape)) + wide, rows.shape)

    return x.map(add if repeats != 1 else lambda rows: rows + bias)


def _has_few_tiles(tiling: Tiling, outputs: int) -> bool:
    """A MatMul packs its right operand in each run. That should be the tiles, if they are few and fill its vectors."""
    tiles = dim.typical(tiling.batch * tiling.length)
    return FEW_TILES * tiles <= outputs and -tiles % CPU.vector <= tiles // 8


def _swapped(matrices: UOp) -> UOp:
    return matrices.step(Transpose(matrices.shape, (0, 2, 1)))


def _pads(window: Window) -> tuple[Ints, Ints]:
    if not window.auto_pad:
        return window.before, window.after
    less, more = tuple((size - 1) // 2 for size in window.kernel), tuple(size // 2 for size in window.kernel)
    return (less, more) if window.auto_pad == "SAME_UPPER" else (more, less)


def _transformed(weight: UOp, algorithms: Sequence[Algorithm], *, transposed: bool) -> UOp:
    """Of [points, segments * inputs, outputs]. As an expression, it takes no more room in the file than `weight`."""
    outputs, inputs, *kernel = weight.shape
    matrix = _kronecker(weight, [algorithm.filter_transform() for algorithm in algorithms])
    points, segments, taps = matrix.shape
    by_tap = weight.transpose((*range(2, weight.rank), 1, 0)).reshape((dim.product(kernel), inputs * outputs))
    product = reshaped(matrix, (points * segments, taps)) @ by_tap
    filters = reshaped(product, (points, segments * inputs, outputs))
    return _swapped(filters) if transposed else filters


def _kronecker(like: UOp, factors: Sequence[Array]) -> UOp:
    """The transforms of all axes in one, which saves passes over the data. The file holds only the factors."""

    def product(a: UOp, b: UOp) -> UOp:
        shapes = ([size for pair in zip(*sides) for size in pair] for sides in ((a.shape, ones), (ones, b.shape)))
        left, right = map(UOp.reshape, (a, b), shapes)
        return reshaped(left * right, [m * n for m, n in zip(a.shape, b.shape)])

    ones = (1,) * factors[0].ndim
    return reduce(product, (like.constant(factor) for factor in factors if factor.size > 1))
