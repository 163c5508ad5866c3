"""One convolution as a Gather and three products.

Made of depthwise and 1x3 Convs instead, F(2, 3) gains too little.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Ints, Window
from shapeopt.ir.dim import Dim
from shapeopt.ir.ops import Op
from shapeopt.ir.steps import Transpose
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import UOp
from shapeopt.targets.ort_cpu.nchwc import CHANNELS_FIRST
from shapeopt.targets.ort_cpu.winograd.matrices import Transforms, doubled_transforms, transforms
from shapeopt.targets.ort_cpu.winograd.rows import Rows
from shapeopt.targets.ort_cpu.winograd.tiling import Reach, Tiling, reshaped

NARROW = 256  # channels

Passes = list[list[Array]]  # for each pass over the data, the matrices of the axes that it transforms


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


class Method(NamedTuple):
    """One way to compute a convolution."""

    algorithms: tuple[Algorithm, ...]  # for each axis
    is_grouped: bool = False  # the products are one pointwise Conv, with a group for each point
    is_by_axis: bool = False  # each axis is transformed in a pass of its own, which takes fewer multiplications

    @property
    def name(self) -> str:
        tiles = "x".join(f"F({each.outputs},{each.taps})" for each in self.algorithms if each.outputs > 1)
        return tiles + " in groups" * self.is_grouped + " by axis" * self.is_by_axis

    @property
    def points(self) -> int:
        return math.prod(each.points for each in self.algorithms)

    @property
    def segments(self) -> int:
        return math.prod(each.segments for each in self.algorithms)

    @property
    def forward(self) -> Passes:
        return self._passes([each.transforms.inputs for each in self.algorithms if each.outputs > 1])

    @property
    def backward(self) -> Passes:
        return self._passes([each.transforms.outputs for each in self.algorithms if each.outputs > 1])

    def _passes(self, matrices: list[Array]) -> Passes:
        return [[matrix] for matrix in matrices] if self.is_by_axis else [matrices]

    def tiling(self, conv: UOp) -> Tiling:
        tile = tuple(each.outputs for each in self.algorithms)
        dilations = tuple(d if m > 1 else 1 for m, d in zip(tile, conv.arg_as(Conv).window.dilations))
        return Tiling.of(conv, tile, dilations)


def convolve(conv: UOp, x: Rows, method: Method) -> Rows:
    window, tiling, algorithms = conv.arg_as(Conv).window, method.tiling(conv), method.algorithms
    forward, backward = (partial(_transform, each) for each in (method.forward, method.backward))
    points, area, blocks = method.points, math.prod(tiling.tile), tiling.blocks
    inputs, outputs = conv.src[1].shape[1] * method.segments, conv.shape[1]
    filters = _transformed(conv.src[1], method)

    def by_matrices(pixels: UOp, tiles: Dim) -> UOp:
        spectra = forward(pixels, blocks, tiles * inputs)
        products = reshaped(spectra, (blocks, points, tiles, inputs)) @ filters
        return backward(products, blocks, tiles * outputs)

    def in_groups(pixels: UOp, tiles: Dim) -> UOp:
        """A MatMul packs its weights in every run, which few tiles do not repay. A Conv has them packed at load."""
        # A Conv takes an empty batch but no empty image. In onnxruntime 1.20, a MatMul is the other way round.
        is_used, width = dim.minimum(tiles, 1), dim.maximum(tiles, 1)
        spectra = forward(pixels, blocks * width, is_used * inputs)
        row = reshaped(spectra, (blocks * is_used, 1, width, points * inputs))
        image, grouped = row.step(Transpose(row.shape, CHANNELS_FIRST)), Conv(Window.plain((1, 1)), method.points)
        products = conv.arena.make(Op.CONV, (image, filters, conv.arena.absent), grouped)
        results = backward(products, blocks, outputs * tiles)
        return _swapped(reshaped(results, (blocks * area, outputs, tiles)))

    reaches = list(map(Algorithm.reach, algorithms, window.dilations, *_pads(window)))
    counts = (dim.product(shape[1:]) for shape in tiling.strip_shapes)
    pixels = x.gather(tiling, reaches, by_tile=method.is_grouped)
    strips = list(map(in_groups if method.is_grouped else by_matrices, pixels, counts))
    return biased(Rows.tiled(strips, tiling, outputs), conv.src[2])


def _transform(passes: Passes, x: UOp, batch: Dim, length: Dim) -> UOp:
    """Of `x` as [batch, *places in a tile, length]."""
    matrices = [_kronecker(x, factors) for factors in passes]
    for index, matrix in enumerate(matrices):
        later = dim.product(each.shape[1] for each in matrices[index + 1 :])
        x = matrix @ reshaped(x, (batch, matrix.shape[1], later * length))
        batch *= matrix.shape[0]
    return x


def biased(x: Rows, bias: UOp) -> Rows:
    """An Add pays for each repeat of its shorter operand, so a narrow bias is repeated beforehand."""
    if bias.op is Op.ABSENT:
        return x
    repeats = x.strips[0].shape[0] if dim.at_most(x.channels, NARROW) else 1
    wide = bias.expand((repeats, x.channels)).reshape((repeats * x.channels,))

    def add(rows: UOp) -> UOp:
        return reshaped(reshaped(rows, (dim.product(rows.shape[1:3]), *wide.shape)) + wide, rows.shape)

    return x.map(add if repeats != 1 else lambda rows: rows + bias)


def _swapped(matrices: UOp) -> UOp:
    return matrices.step(Transpose(matrices.shape, (0, 2, 1)))


def _pads(window: Window) -> tuple[Ints, Ints]:
    if not window.auto_pad:
        return window.before, window.after
    less, more = tuple((size - 1) // 2 for size in window.kernel), tuple(size // 2 for size in window.kernel)
    return (less, more) if window.auto_pad == "SAME_UPPER" else (more, less)


def _transformed(weight: UOp, method: Method) -> UOp:
    """As an expression, it takes no more room in the file than `weight`."""
    outputs, inputs, *kernel = weight.shape
    matrix = _kronecker(weight, [algorithm.filter_transform() for algorithm in method.algorithms])
    points, segments, taps = matrix.shape
    channels = (0, 1) if method.is_grouped else (1, 0)
    by_tap = weight.transpose((*range(2, weight.rank), *channels)).reshape((dim.product(kernel), inputs * outputs))
    product = reshaped(matrix, (points * segments, taps)) @ by_tap
    if not method.is_grouped:
        return reshaped(product, (points, segments * inputs, outputs))
    filters = reshaped(product, (points, segments, outputs, inputs)).transpose((0, 2, 1, 3))
    return filters.reshape((points * outputs, segments * inputs, 1, 1))


def _kronecker(like: UOp, factors: Sequence[Array]) -> UOp:
    """The transforms of several axes in one. The file holds only the factors."""

    def product(a: UOp, b: UOp) -> UOp:
        shapes = ([size for pair in zip(*sides) for size in pair] for sides in ((a.shape, ones), (ones, b.shape)))
        left, right = map(UOp.reshape, (a, b), shapes)
        return reshaped(left * right, [m * n for m, n in zip(a.shape, b.shape)])

    ones = (1,) * factors[0].ndim
    return reduce(product, (like.constant(factor) for factor in factors if factor.size > 1))
