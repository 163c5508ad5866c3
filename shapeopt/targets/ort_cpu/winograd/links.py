"""The operators between two convolutions that can work on rows, so that the image need not leave tile order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Move, Pad, Pool, Window
from shapeopt.ir.dim import Dim
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import ELEMENTWISE, FLOAT32, Op
from shapeopt.ir.steps import Cut, Slice
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import View
from shapeopt.passes.patterns.resizes import upsampling_factors
from shapeopt.rewrite.facts import is_finite
from shapeopt.targets.ort_cpu.nchwc import CHANNELS_FIRST, CHANNELS_LAST
from shapeopt.targets.ort_cpu.winograd.convolve import biased
from shapeopt.targets.ort_cpu.winograd.norms import GroupNorm, scale_and_shift
from shapeopt.targets.ort_cpu.winograd.rows import Rows
from shapeopt.targets.ort_cpu.winograd.tiling import Reach, Tiling, reshaped

MOST_POOLED = 9  # taps, each of which is a copy
# These give a finite result for any finite operands of a sensible size.
TOTAL = {Op.ADD, Op.SUB, Op.MUL, Op.SUM, Op.MAX, Op.MIN, Op.NEG, Op.ABS, Op.ERF, Op.TANH, Op.SIGMOID, Op.CLIP}
TOTAL |= {Op.RELU, Op.LEAKY_RELU, Op.GELU, Op.HARD_SIGMOID, Op.HARD_SWISH}


class Link(NamedTuple):
    """How an image is computed from the rows of `images`."""

    images: Sequence[UOp]
    compute: Callable[..., Rows]
    inner: Sequence[UOp] = ()  # the further operators that it stands for
    is_free: bool = True  # it is no slower on rows, so it is worth doing there even if no convolution follows


def is_image(u: UOp) -> bool:
    """Whether it can be held as rows: it is computed in float32, and has pixels and a known number of channels."""
    if not u.is_typed or u.dtype != FLOAT32 or u.rank < 3 or u.is_constant or not isinstance(u.shape[1], int):
        return False
    return u.shape[1] > 0 and all(dim.at_most(1, size) for size in u.shape[2:])


def link_of(u: UOp, users: Users) -> Link | None:
    if not is_image(u):
        return None
    links = (match(u) for match in MATCHERS)
    return next((link for link in links if link and all(map(users.only, link.inner))), None)


def usual_tiling(u: UOp) -> Tiling:
    """That of the most likely convolution of `u`."""
    tile = tuple(1 if size == 1 or axis < u.rank - 2 else 4 for axis, size in enumerate(u.shape[2:], 2))
    return Tiling.of(u, tile, (1,) * len(tile))


def _together(u: UOp, operands: Sequence[Rows], function: Callable[..., UOp]) -> Rows:
    """`function` of the operands' strips, once they are all in one order."""
    if len({(x.places, *(strip.shape[:-1] for strip in x.strips)) for x in operands}) > 1:
        tiling = next((x.tiling for x in operands if x.tiling), usual_tiling(u))
        operands = [x.in_order(tiling) for x in operands]
    strips = tuple(function(*parts) for parts in zip(*(x.strips for x in operands)))
    return replace(operands[0], strips=strips, is_finite=all(x.is_finite for x in operands))


def _elementwise(u: UOp) -> Link | None:
    if u.op not in ELEMENTWISE or any(x.op is not Op.ABSENT and x.dtype != FLOAT32 for x in u.src):
        return None
    images = [x for x in dict.fromkeys(u.src) if x.shape == u.shape and not x.is_constant]
    others = {x: (1,) * (u.rank - x.rank) + x.shape for x in u.src if x not in images}
    if not images or any(set(shape[2:]) != {1} for shape in others.values()):
        return None

    def on_strips(*strips: UOp) -> UOp:
        new = {x: reshaped(x, (shape[0], 1, shape[1])) for x, shape in others.items() if x.shape not in ((), (1,))}
        new |= zip(images, strips)
        return u.redo(*(new.get(x, x) for x in u.src))

    def compute(*operands: Rows) -> Rows:
        result = _together(u, operands, on_strips)
        return replace(result, is_finite=result.is_finite and u.op in TOTAL)

    return Link(images, compute)


def _concat(u: UOp) -> Link | None:
    if not joins_channels(u):
        return None

    def compute(*operands: Rows) -> Rows:
        return _together(u, sized_like(u, operands), lambda first, *rest: first.apply(Op.CONCAT, *rest, axis=3))

    return Link(u.src, compute, is_free=False)


def joins_channels(u: UOp) -> bool:
    if u.op is not Op.CONCAT or u.attrs["axis"] != 1 or not dim.static(x.shape[1] for x in u.src):
        return False
    return all(not x.is_constant and x.shape[0] == u.shape[0] and x.shape[1] != 0 for x in u.src)


def sized_like(concat: UOp, operands: Sequence[Rows]) -> list[Rows]:
    """The operands of a Concat have equal sizes, but those may not be spelled alike."""
    shape = (concat.shape[0], *concat.shape[2:])
    return [x if x.places.shape == shape else x.moved(reshaped(x.places, shape)) for x in operands]


def _channel_slice(u: UOp) -> Link | None:
    if not isinstance(u.arg, Move) or (x := u.src[0]).rank != u.rank or not isinstance(x.shape[1], int):
        return None
    start = dim.divide(u.arg.view.offset, dim.product(u.shape[2:]))
    if not isinstance(start, int) or u.arg.view != Slice(x.shape, (Cut(1, start, start + u.shape[1]),)).view:
        return None
    cuts = (Cut(3, start, start + u.shape[1]),)
    return Link([x], lambda rows: rows.map(lambda strip: strip.step(Slice(strip.shape, cuts))), is_free=False)


def _group_norm(u: UOp) -> Link | None:
    if not (norm := GroupNorm.ending_in(u)):
        return None
    return Link([norm.image], lambda x: norm.of(x, x.tiling or usual_tiling(u), None), norm.inner)


def _group_norm_with_weights(u: UOp) -> Link | None:
    if u.op is not Op.BATCH_NORM or not (norm := GroupNorm.ending_in(u.src[0])):
        return None
    return Link([norm.image], lambda x: norm.of(x, x.tiling or usual_tiling(u), u), (u.src[0], *norm.inner))


def _batch_norm(u: UOp) -> Link | None:
    if u.op is not Op.BATCH_NORM:
        return None
    scale, shift = scale_and_shift(u)
    return Link(u.src[:1], lambda x: x.map(lambda rows: rows * scale + shift))


def _pool(u: UOp) -> Link | None:
    if not isinstance(pool := u.arg, Pool) or pool.window.auto_pad or set(pool.window.dilations) != {1}:
        return None
    window, is_max = pool.window, pool.kind == "Max"
    fits = pool.whole or all(dim.at_most(0, window.slack(axis, size)) for axis, size in enumerate(u.src[0].shape[2:]))
    if math.prod(window.kernel) > MOST_POOLED or not (is_max or (fits and (pool.counts_pads or not window.is_padded))):
        return None

    def compute(x: Rows) -> Rows:
        tiling = usual_tiling(u)
        reaches = [  # a window that nearly fits overhangs by less than its stride
            Reach(np.add.outer(np.arange(m) * stride, np.arange(taps)), before, after + stride - 1, stride)
            for m, taps, before, after, stride in zip(
                tiling.tile, window.kernel, window.before, window.after, window.strides
            )
        ]
        # The nearest pixel is in the window already, so it changes no maximum.
        strips = zip(x.gather(tiling, reaches, pads_with_zeros=not is_max), tiling.strip_shapes)
        windows = (reshaped(rows, (dim.product(shape), math.prod(window.kernel), x.channels)) for rows, shape in strips)
        return Rows.tiled([taps.reduce(pool.kind, [1]) for taps in windows], tiling, x.channels)

    return None if is_max and not is_finite(u) else Link(u.src[:1], compute, is_free=False)


def _pointwise(u: UOp) -> Link | None:
    if u.op is not Op.CONV or u.arg_as(Conv).window != Window.plain((1,) * (u.rank - 2)):
        return None
    (image, weight, bias), group = u.src, u.arg_as(Conv).group
    if not weight.is_constant or (group > 1 and weight.shape[:2] != (group, 1)):
        return None

    def compute(x: Rows) -> Rows:
        if group == 1:
            matrix = weight.reshape(weight.shape[:2]).transpose((1, 0))
            x = x.map(lambda rows: rows @ matrix)
        elif weight.uniform != 1:
            x = x.map(lambda rows: rows * weight.reshape((group,)))
        return biased(x, bias)

    return Link([image], compute, is_free=group > 1)


def _transposed_conv(u: UOp) -> Link | None:
    """One whose windows do not overlap gives each pixel a block of its own."""
    if u.op is not Op.CONV_TRANSPOSE:
        return None
    (image, weight, bias), conv = u.src, u.arg_as(Conv)
    kernel = conv.window.kernel
    is_plain = conv.window == replace(Window.plain(kernel), strides=kernel) and not any(conv.output_padding)
    if not is_plain or conv.group > 1 or not weight.is_constant:
        return None

    def compute(x: Rows) -> Rows:
        matrix = weight.transpose((0, *range(2, u.rank), 1)).reshape((x.channels, math.prod(kernel) * u.shape[1]))
        blocks = x.map(lambda rows: rows @ matrix).split(math.prod(kernel))
        spatial = len(kernel)
        order = (0, *(axis + side for axis in range(1, spatial + 1) for side in (0, spatial)))
        places = reshaped(blocks.places, (*x.places.shape, *kernel)).transpose(order)
        return biased(blocks, bias).moved(reshaped(places, (u.shape[0], *u.shape[2:])))

    return Link([image], compute)


def _upsampling(u: UOp) -> Link | None:
    if not (factors := upsampling_factors(u)):
        return None

    def compute(x: Rows) -> Rows:
        places = x.places
        for axis, factor in enumerate(factors[2:], 1):
            places = places.gather(u.arena.ramp(u.shape[axis + 1]) / factor, axis=axis)
        return x.moved(places)

    return Link(u.src[:1], compute, is_free=False)


def _mirroring_pad(u: UOp) -> Link | None:
    if not isinstance(pad := u.arg, Pad) or pad.mode == "constant" or {0, 1} & {*pad.axes}:
        return None
    return Link(u.src[:1], lambda x: x.moved(x.places.pad(pad.before[1:], pad.after[1:], mode=pad.mode)))


def _interleaved_phases(u: UOp) -> Link | None:
    """What the upsampling rules leave: a Gather of pixels from an image whose channels are [phase, channel]."""
    if not isinstance(u.arg, Move) or (gather := u.src[0]).op is not Op.GATHER or u.rank != 4 or gather.rank != 4:
        return None
    pixels, indices = gather.src
    if gather.attrs["axis"] != 1 or u.arg.view != View.transpose(gather.shape, CHANNELS_FIRST) or pixels.rank != 3:
        return None
    if not isinstance(pixels.arg, Move) or (image := pixels.src[0]).rank != 4 or image.shape[0] != u.shape[0]:
        return None
    phases: Dim | None = dim.divide(image.shape[1], u.shape[1])
    if not isinstance(phases, int) or pixels.arg.view != View.transpose(image.shape, CHANNELS_LAST).reshape(
        pixels.shape
    ):
        return None

    def compute(x: Rows) -> Rows:
        parts = x.split(phases)
        return parts.moved(reshaped(parts.places, pixels.shape[:2]).gather(indices, axis=1))

    return Link([image], compute, (gather, pixels))


MATCHERS = (
    *(_elementwise, _concat, _channel_slice, _group_norm, _group_norm_with_weights, _batch_norm, _pool),
    *(_pointwise, _transposed_conv, _upsampling, _mirroring_pad, _interleaved_phases),
)
