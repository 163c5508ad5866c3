"""Convolutions that enlarge an image, done at the small size: one Conv gives every phase of the large one.

A ConvTranspose without overlap gains too little from that.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Ints, Window
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import Op
from shapeopt.ir.steps import Resize
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.linear import Linear
from shapeopt.passes.patterns.resizes import upsampling_factors
from shapeopt.rewrite.choices import Gain
from shapeopt.rewrite.cost import nbytes
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.cpu import CPU
from shapeopt.targets.cpu_time import conv_time
from shapeopt.targets.ort_cpu.nchwc import CHANNELS_FIRST, CHANNELS_LAST, SAME_3X3, can_block, channelwise
from shapeopt.targets.ort_cpu.specialize.convolutions import ACTIVATIONS
from shapeopt.targets.ort_cpu.target import AnyCpu, OrtCpu
from shapeopt.targets.ort_cpu.weight_room import weight_bytes
from shapeopt.targets.ort_cpu.winograd.choice import Reserved, reserving

POINTWISE = Window.plain((1, 1))
# The phases' filters are 16/9 as large, and loading leaves copies of them. So the old ones must be this small.
MOST_GROWN_BYTES, MOST_GROWN_SHARE = 1 << 19, 0.02
PHASES_SAVE = 0.45  # of the Conv's time: 5/9 of its products, less the interleaving
# For each phase, which of a window's three taps fall on the first and on the second row of the small image.
DOUBLED_TAPS = np.array([[[1, 0], [1, 0], [0, 1]], [[1, 0], [0, 1], [0, 1]]])


def _is_plain(u: UOp) -> bool:
    is_dense = u.arg_as(Conv).group == 1 and u.src[1].op is Op.CONST and u.src[2].op in (Op.CONST, Op.ABSENT)
    return is_dense and can_block(u) and min(map(dim.high, u.shape)) > 0


def _halved(u: UOp) -> UOp | None:
    """The image that `u` doubles."""
    factors = upsampling_factors(u)
    if not factors or factors[2] % 2 or factors[3] % 2:
        return None
    x = u.src[0]
    return x if factors[2:] == (2, 2) else x.step(Resize(x.shape, (1, 1, factors[2] // 2, factors[3] // 2)))


@specialize.rule(Op.CONV, since=11, exact=False, target=AnyCpu)
def convolve_upsampled_parts_apart(u: UOp) -> Alternative | None:
    """The upsampled channels of a Concat, as in a feature pyramid, get a Conv of their own that can stay small."""
    joined, window = u.src[0], u.arg_as(Conv).window
    if joined.op is not Op.CONCAT or joined.attrs["axis"] != 1 or not _is_plain(u) or not (linear := Linear.of(u)):
        return None
    small = {index: half for index, part in enumerate(joined.src) if (half := _halved(part))}
    widths = dim.static(part.shape[1] for part in joined.src)
    if window not in (POINTWISE, SAME_3X3) or not widths or not (width := sum(widths[index] for index in small)):
        return None
    share = linear.of_parts([small.get(index, part) for index, part in enumerate(joined.src)], list(small))
    upsampled = replace(share, x=share.x.step(Resize(share.x.shape, (1, 1, 2, 2)))).build()
    if upsampled.shape != u.shape:
        return None
    if others := [index for index in range(len(widths)) if index not in small]:
        rest = replace(linear.of_parts(joined.src, others), bias=None).build()
        # The phases of a 3x3 Conv end outside the blocked layout, where the Add would be a pass of its own.
        upsampled = rest + (upsampled if window == POINTWISE else channelwise(upsampled))
    return Alternative({u: upsampled}, pays=width >= CPU.least_upsampled_channels)


@specialize.regional_rule(
    Op.CONV,
    since=11,
    pays=lambda u: dim.typical(u.src[0].shape[1]) >= CPU.least_upsampled_channels,
    exact=False,
    target=AnyCpu,
)
def convolve_rows_before_doubling(u: UOp, users: Users, target: AnyCpu) -> Iterator[Alternative]:
    """A 3x3 window over a doubled image sees only two different rows and columns, so a 2x2 Conv does its work."""
    x, filters, _ = u.src
    if u.arg_as(Conv).window != SAME_3X3 or not _is_plain(u) or not isinstance(x.shape[1], int) or not x.shape[1]:
        return
    if not isinstance(u.arg, Reserved) and (small := _halved(x)):
        # Left as an expression, the new filters take no more room in the file than the old.
        taps = u.constant(np.einsum("ait,bju->abijtu", DOUBLED_TAPS, DOUBLED_TAPS).reshape(4, 9, 4))
        merged = filters.reshape((filters.count // 9, 9)) @ taps
        merged = merged.reshape((4 * u.shape[1], x.shape[1], 2, 2))
        is_light = nbytes(filters) <= max(MOST_GROWN_BYTES, MOST_GROWN_SHARE * weight_bytes(users))
        gain = Gain(PHASES_SAVE * conv_time(u), nbytes(merged) - nbytes(filters))
        yield Alternative(lambda: _in_phases(u, small, merged, (2, 2), (1, 1), users), "phases", is_light, gain=gain)
        yield from reserving(u, users, target)


@specialize.regional_rule(Op.CONV_TRANSPOSE, since=11, exact=False, target=OrtCpu)
def convolve_instead_of_scattering(u: UOp, users: Users) -> Iterator[Proposal]:
    """A ConvTranspose whose windows overlap adds them up on one thread. A Conv of its phases need not."""
    (x, filters, _), conv, window = u.src, u.arg_as(Conv), u.arg_as(Conv).window
    if not _is_plain(u) or set(window.dilations) != {1} or not all(dim.at_most(1, size) for size in x.shape[2:]):
        return
    if any(size % stride or size == stride or stride == 1 for size, stride in zip(window.kernel, window.strides)):
        return
    if any(extra > cut for extra, cut in zip(conv.output_padding, window.after)):
        return
    (down, across), (rows, columns) = window.strides, (k // s for k, s in zip(window.kernel, window.strides))

    def by_phase(values: Array) -> Array:
        taps = values.reshape(*values.shape[:2], rows, down, columns, across)[:, :, ::-1, :, ::-1]
        return taps.transpose(3, 5, 1, 0, 2, 4)

    shape = (down * across * u.shape[1], filters.shape[0], rows, columns)
    phased = u.arena.derive(by_phase, (filters,), shape, ("phases", window.strides))
    yield _in_phases(u, x, phased, window.strides, window.before, users)


def _in_phases(u: UOp, x: UOp, filters: UOp, factors: Ints, crop: Ints, users: Users) -> Proposal:
    """`u`, from filters whose outputs are [row phase, column phase, channel]. `crop` pixels are left off its start."""
    (down, across), kernel, bias = factors, dim.static(filters.shape[2:]) or (), u.src[2]
    pads = tuple(size - 1 for size in kernel)
    if bias.op is Op.CONST:
        bias = u.constant(np.tile(bias.values, down * across))
    window = replace(Window.plain(kernel), before=pads, after=pads)
    phases = u.arena.make(Op.CONV, (x, filters, bias), Conv(window)).from_nodes_of(u)
    if (after := users.only(u)) and after.op in ACTIVATIONS:  # it stays next to the Conv that fuses it
        u, phases = after, after.redo(phases, *after.src[1:]).from_nodes_of(after)
    batch, _, height, width = phases.shape
    pixels = phases.transpose(CHANNELS_LAST).reshape((batch, height * width * down * across, u.shape[1]))
    rows = _places(u, 2, crop[0], down, width * down * across, across).reshape((u.shape[2], 1))
    places = rows + _places(u, 3, crop[1], across, down * across, 1)
    return {u: pixels.gather(places, axis=1).transpose(CHANNELS_FIRST)}


def _places(u: UOp, axis: int, start: int, factor: int, pixel_stride: dim.Dim, phase_stride: int) -> UOp:
    """Where each position along `axis` of `u` lies, if `factor` of them are the phases of one small pixel."""
    positions = u.arena.ramp(u.shape[axis], start)
    jumps = positions / factor * u.arena.sizes([pixel_stride - factor * phase_stride], ())
    return positions * phase_stride + jumps
