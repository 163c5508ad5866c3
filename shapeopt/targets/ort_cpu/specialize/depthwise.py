"""Depthwise ConvTranspose, as anti-aliased and bilinear upsampling is written. Its kernel is a scalar loop."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Window
from shapeopt.ir.dim import Dim
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.steps import Reshape
from shapeopt.ir.uop import UOp, concat
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.cpu import repays_passes
from shapeopt.targets.ort_cpu.target import OrtCpu

MOST_PHASES, MOST_PAYING_PHASES = 16, 4
LEAST_PIXELS = 256  # of an image, or the Convs lose where there is no NCHWc


class Phase(NamedTuple):
    """The Conv that gives every `stride`-th result along one axis. A negative pad crops."""

    taps: list[int]
    before: int
    after: int


def _pays(u: UOp) -> bool:
    """The kernel is fast enough where the windows hardly overlap."""
    window = u.arg_as(Conv).window
    overlaps = all(size >= 2 * stride for size, stride in zip(window.kernel, window.strides) if size * stride > 1)
    is_large = repays_passes(u) and (u.rank == 3 or dim.typical(dim.product(u.src[0].shape[2:])) >= LEAST_PIXELS)
    return overlaps and is_large and 1 < math.prod(window.strides) <= MOST_PAYING_PHASES


@specialize.rule(Op.CONV_TRANSPOSE, types=[FLOAT32], since=11, exact=False, pays=_pays, target=OrtCpu)
def convolve_depthwise_phases(u: UOp) -> Alternative | None:
    """A depthwise ConvTranspose is a depthwise Conv for each phase of its stride, and Concats that interleave them."""
    (x, filters, bias), conv = u.src, u.arg_as(Conv)
    window = conv.window
    if u.rank > 4 or conv.group == 1 or filters.shape[:2] != (conv.group, 1) or not filters.is_constant:
        return None
    if set(window.dilations) != {1} or window.auto_pad or math.prod(window.strides) > MOST_PHASES:
        return None
    lengths = [dim.ceildiv(size, stride) for size, stride in zip(u.shape[2:], window.strides)]
    phases = [list(_phases(window, axis, length - x.shape[2 + axis])) for axis, length in enumerate(lengths)]
    if not all(len(each) == stride for each, stride in zip(phases, window.strides)):
        return None
    if u.rank == 3:  # only images run in the blocked layout
        x, filters = (each.step(Reshape(each.shape, (*each.shape[:2], 1, each.shape[2]))) for each in (x, filters))
        phases.insert(0, [Phase([0], 0, 0)])
    down, across = phases
    rows = [_interleaved([_convolved(x, filters, bias, (row, column)) for column in across], 3) for row in down]
    result = _interleaved(rows, 2)
    result = result.reshape((*result.shape[:2], result.shape[3])) if u.rank == 3 else result
    for axis in range(2, u.rank):
        result = result if result.shape[axis] == u.shape[axis] else result.narrow(axis, 0, u.shape[axis])
    return Alternative({u: result}, "phases") if result.shape == u.shape else None


def _phases(window: Window, axis: int, growth: Dim) -> Iterator[Phase]:
    """Those that have taps. `growth` is by how much each is longer than the input."""
    stride = window.strides[axis]
    for phase in range(stride):
        shift, first = divmod(phase + window.before[axis], stride)
        if (taps := list(range(first, window.kernel[axis], stride))) and isinstance(growth, int):
            yield Phase(taps[::-1], len(taps) - 1 - shift, growth + shift)


def _convolved(x: UOp, filters: UOp, bias: UOp, phases: tuple[Phase, Phase]) -> UOp:
    """The filters are left as an expression, so that layers which share them need no room until all are done."""
    for axis, (taps, before, after) in enumerate(phases, 2):
        filters = filters.gather(x.arena.sizes(taps), axis)
        if min(before, after) < 0:
            x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(after, 0))
    kernel, starts, ends = zip(*((len(taps), max(before, 0), max(after, 0)) for taps, before, after in phases))
    window = replace(Window.plain(kernel), before=starts, after=ends)
    return x.arena.make(Op.CONV, (x, filters, bias), Conv(window, dim.number(filters.shape[0])))


def _interleaved(parts: list[UOp], axis: int) -> UOp:
    shape = parts[0].shape
    joined = concat((part.reshape((*shape[: axis + 1], 1, *shape[axis + 1 :])) for part in parts), axis + 1)
    return joined.reshape((*shape[:axis], shape[axis] * len(parts), *shape[axis + 1 :]))
