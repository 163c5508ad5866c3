"""One convolution as a Gather and three MatMuls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Ints, Window
from shapeopt.ir.ops import Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import UOp
from shapeopt.targets.ort_cpu.winograd.matrices import transforms
from shapeopt.targets.ort_cpu.winograd.rows import Rows
from shapeopt.targets.ort_cpu.winograd.tiling import Reach, Tiling, reshaped


class Algorithm(NamedTuple):
    """F(outputs, taps) along one axis. A longer kernel is cut into segments, which count as further channels."""

    outputs: int
    taps: int
    kernel: int

    @property
    def size(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def segments(self) -> int:
        return math.ceil(self.kernel / self.taps)

    def reach(self, dilation: int, before: int, after: int) -> Reach:
        offsets = np.add.outer(np.arange(self.size), self.taps * np.arange(self.segments))
        return Reach(offsets * dilation, before, after + (self.taps * self.segments - self.kernel) * dilation)

    def filter_transform(self) -> Array:
        """Of [size, segments, kernel]."""
        taps = np.eye(self.segments * self.taps, self.kernel).reshape(self.segments, self.taps, self.kernel)
        return (transforms(self.outputs, self.taps).filters @ taps).swapaxes(0, 1)


def tiling_of(conv: UOp, algorithms: Sequence[Algorithm]) -> Tiling:
    tile = tuple(algorithm.outputs for algorithm in algorithms)
    dilations = tuple(d if m > 1 else 1 for m, d in zip(tile, conv.arg_as(Conv).window.dilations))
    return Tiling.of(conv, tile, dilations)


def convolve(conv: UOp, x: Rows, algorithms: Sequence[Algorithm]) -> Rows:
    window, tiling = conv.arg_as(Conv).window, tiling_of(conv, algorithms)
    matrices = [transforms(algorithm.outputs, algorithm.taps) for algorithm in algorithms]
    forward = _kronecker(conv, [each.inputs for each in matrices])
    backward = _kronecker(conv, [each.outputs for each in matrices])
    filters = _transformed(conv.src[1], algorithms)
    points, inputs, outputs = filters.shape

    def strip(gathered: UOp, shape: dim.Shape) -> UOp:
        tiles = dim.product(shape[1:])
        spectra = forward.apply(Op.MATMUL, reshaped(gathered, (points, tiles * inputs)))
        products = reshaped(spectra, (points, tiles, inputs)).apply(Op.MATMUL, filters)
        return backward.apply(Op.MATMUL, reshaped(products, (points, tiles * outputs)))

    reaches = list(map(Algorithm.reach, algorithms, window.dilations, *_pads(window)))
    strips = list(map(strip, x.gather(tiling, reaches), tiling.strip_shapes))
    return biased(Rows.tiled(strips, tiling, outputs), conv.src[2])


def biased(x: Rows, bias: UOp) -> Rows:
    return x if bias.op is Op.ABSENT else x.map(lambda rows: rows.apply(Op.ADD, bias))


def _pads(window: Window) -> tuple[Ints, Ints]:
    if not window.auto_pad:
        return window.before, window.after
    less, more = tuple((size - 1) // 2 for size in window.kernel), tuple(size // 2 for size in window.kernel)
    return (less, more) if window.auto_pad == "SAME_UPPER" else (more, less)


def _transformed(weight: UOp, algorithms: Sequence[Algorithm]) -> UOp:
    """Of [points, segments * inputs, outputs]. As an expression, it takes no more room in the file than `weight`."""
    outputs, inputs, *kernel = weight.shape
    taps = weight.transpose((*range(2, weight.rank), 1, 0)).reshape((dim.product(kernel), inputs * outputs))
    matrix = _kronecker(weight, [algorithm.filter_transform() for algorithm in algorithms])
    points, segments, _ = matrix.shape
    product = reshaped(matrix, (points * segments, taps.shape[0])).apply(Op.MATMUL, taps)
    return reshaped(product, (points, segments * inputs, outputs))


def _kronecker(like: UOp, factors: Sequence[Array]) -> UOp:
    """The transforms of all axes in one, which saves passes over the data. The file holds only the factors."""

    def product(a: UOp, b: UOp) -> UOp:
        shapes = ([size for pair in zip(*sides) for size in pair] for sides in ((a.shape, ones), (ones, b.shape)))
        left, right = map(UOp.reshape, (a, b), shapes)
        return reshaped(left.apply(Op.MUL, right), [m * n for m, n in zip(a.shape, b.shape)])

    ones = (1,) * factors[0].ndim
    return reduce(product, (like.constant(factor) for factor in factors if factor.size > 1))
