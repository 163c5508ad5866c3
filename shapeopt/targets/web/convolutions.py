"""Convs over small images. Their matrix kernel takes 16 pixels at a time, so 49 pixels cost as much as 64."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Ints, Pad, Window
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.linear import Linear
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import lower
from shapeopt.targets.ort_cpu.winograd.choice import Reserved, reserving
from shapeopt.targets.web.target import Web

COLUMNS, ROWS = 16, 2  # of the result, in one step of the matrix kernel
MOST_PIXELS = 256  # over more, a Conv is as fast as a MatMul
UNPACKED = 1.06  # a Conv reads its weights by strides, where a MatMul has them packed
# In multiplications: moving an element of a window, the passes over an element of the result, and starting them all
PER_TERM, PER_RESULT, NEW_NODES = 5, 15, 200_000
MARGIN = 1.03


@lower.regional_rule(Op.CONV, types=[FLOAT32], since=11, exact=False, target=Web)
def convolve_small_image_as_matmul(u: UOp, users: Users, target: Web) -> Iterator[Alternative]:
    """In WebAssembly a wide Conv over few pixels is a MatMul of their windows, which wastes no vector lanes."""
    linear, conv = Linear.of(u), u.arg_as(Conv)
    if not linear or isinstance(conv, Reserved) or conv.group > 1 or conv.window.auto_pad or linear.x.is_constant:
        return
    sizes, places = dim.static(linear.x.shape[1:]), dim.static(u.shape[2:])
    if not sizes or not places or min(*sizes, *places) < 1 or (pixels := math.prod(places)) > MOST_PIXELS:
        return
    filters, terms = dim.number(u.shape[1]), sizes[0] * math.prod(conv.window.kernel)
    before = UNPACKED * _whole(pixels, COLUMNS) * filters * terms
    after = _whole(pixels, ROWS) * _whole(filters, COLUMNS) * terms + pixels * (PER_TERM * terms + PER_RESULT * filters)
    yield Alternative(lambda: {u: _as_matmul(linear, sizes[1:])}, pays=before > MARGIN * after + NEW_NODES)
    yield from reserving(u, users, target)


def _as_matmul(linear: Linear, sizes: Ints) -> UOp:
    u, (batch, channels, *_) = linear.product, linear.x.shape
    window, matrix = u.arg_as(Conv).window, linear.weight.transpose((*range(2, u.rank), 1, 0))
    terms = dim.product(matrix.shape[:-1])
    rows = linear.x.reshape((batch, channels, math.prod(sizes))).transpose((0, 2, 1))
    if window.is_padded:
        rows = u.arena.make(Op.PAD, (rows, u.constant(0)), Pad((0, 0, 0), (0, 1, 0)))
    if not linear.is_pointwise:
        taps = rows.gather(u.arena.const(_taps(window, sizes)), axis=1)
        rows = taps.reshape((batch, dim.product(u.shape[2:]), terms))
    product = (rows @ matrix.reshape((terms, u.shape[1]))).from_nodes_of(u)
    return (product + linear.bias if linear.bias else product).transpose((0, 2, 1)).reshape(u.shape)


def _whole(count: int, step: int) -> int:
    return -(-count // step) * step


def _taps(window: Window, sizes: Ints) -> Array:
    """The pixel that each tap of each window reads. The padding is one pixel past the last."""
    pixels = np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes)
    padded = np.pad(pixels, list(zip(window.before, window.after)), constant_values=pixels.size)
    windows = np.lib.stride_tricks.sliding_window_view(padded, [window.span(axis) for axis in range(len(sizes))])
    return windows[tuple(slice(None, None, step) for step in window.strides + window.dilations)].reshape(-1)
