"""1-D convolutional networks in NCHWc, which only takes images."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Window
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.linear import Linear
from shapeopt.rewrite.choices import Gain
from shapeopt.rewrite.cost import elements, products
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.cpu import CPU
from shapeopt.targets.cpu_time import FILTERS_AT_ONCE, blocked_time, pass_time, unblocked_time
from shapeopt.targets.ort_cpu.sequence_region import Region, can_join, keeps_length
from shapeopt.targets.ort_cpu.sequence_rows import HaloRows, OneRow
from shapeopt.targets.ort_cpu.target import OrtCpu
from shapeopt.targets.ort_cpu.weight_room import has_room

LEAST_GAIN, LEAST_GAIN_ALONE = 1.05, 1.15  # of a region, and of a Conv that must pay for reorders of its own


def _shares_one_row(u: UOp) -> bool:
    """Whether two threads both have work in a Conv of a single row."""
    return u.op is not Op.CONV or u.arg_as(Conv).group > 1 or dim.number(u.shape[1]) > FILTERS_AT_ONCE


def _gains_in_one_row(u: UOp) -> bool:
    return u.op is not Op.CONV or LEAST_GAIN_ALONE * blocked_time(u, is_one_row=True) < unblocked_time(u)


def _saving(region: Region, layout: OneRow | HaloRows) -> float:
    passes = [*region.entries, *region.exits] * (2 if isinstance(layout, HaloRows) else 1) + region.copied
    blocked = sum(blocked_time(u, is_one_row=isinstance(layout, OneRow)) for u in region.convs)
    return sum(map(unblocked_time, region.convs)) - LEAST_GAIN * (blocked + sum(map(pass_time, passes)))


def _rows_for(region: Region) -> HaloRows | None:
    first, work = region.convs[0], sum(map(products, region.convs))
    is_narrow = 4 * sum(products(u) for u in region.convs if not _shares_one_row(u)) > work
    # Filters alone keep a few threads busy, and then rows are only for the sake of more.
    least = CPU.products_per_row_copy * (1 if is_narrow else 8) * sum(map(elements, (*region.entries, *region.exits)))
    if first.arena.dialect.opset < 12 or work < least or not dim.at_most(1, first.shape[2]):
        return None
    rows = HaloRows(first.arena, first.shape[2], region.halo, is_narrow)
    return rows if dim.high(rows.count) > 1 else None


def _as_images(u: UOp, users: Users, *, within_room: bool) -> Alternative | None:
    """For the largest region around `u` that gains, unless another of its Convs has stood for it."""

    def joins(fits: Callable[[UOp], bool], x: UOp) -> bool:
        return can_join(x) and fits(x) and (x.op is not Op.CONV or not within_room or has_room(x, users))

    name, doubted = "images" if within_room else "images, with more memory", None
    for fits in (keeps_length, _shares_one_row, _gains_in_one_row):
        if (fits, within_room, u) in users.tried or not joins(fits, u):
            continue
        region = Region.around(u, partial(joins, fits), users)
        users.tried.update((fits, within_room, conv) for conv in region.convs)
        if not within_room and all(has_room(conv, users) for conv in region.convs):
            continue
        layout = _rows_for(region) if fits is keeps_length else OneRow()
        if layout:
            saving = _saving(region, layout)
            found = Alternative(partial(region.as_images, layout), name, within_room, saving > 0, Gain(saving))
            if found.pays:
                return found
            doubted = doubted or found
    return doubted


@specialize.regional_rule(Op.CONV, exact=False, target=OrtCpu)
def convolve_sequences_as_images(u: UOp, users: Users) -> Iterator[Alternative]:
    """1-D Convs, and what lies between them, run in the blocked layout as images of one row or of overlapping rows."""
    yield from filter(None, (_as_images(u, users, within_room=within_room) for within_room in (True, False)))


@specialize.regional_rule(Op.CONV_TRANSPOSE, types=[FLOAT32], exact=False, target=OrtCpu)
def convolve_phases_of_sequence(u: UOp, users: Users) -> Iterator[Alternative]:
    """A 1-D ConvTranspose adds up its windows on one thread. A Conv of its phases runs in the blocked layout."""
    conv, linear = u.arg_as(Conv), Linear.of(u)
    if u.rank != 3 or not linear or conv.group != 1 or conv.window.dilations != (1,):
        return
    (kernel,), (stride,) = conv.window.kernel, conv.window.strides
    if kernel % stride or kernel == stride or conv.output_padding[0] > conv.window.after[0]:
        return
    inputs, outputs = map(dim.number, linear.weight.shape[:2])
    if not inputs % CPU.block and all(dim.at_most(1, x.shape[2]) for x in (u, linear.x)):
        pays, gain = stride * outputs > FILTERS_AT_ONCE, Gain(kernel // stride * pass_time(u))
        yield Alternative(lambda: {u: _in_phases(linear)}, "phases", has_room(u, users), pays, gain)


def _in_phases(linear: Linear) -> UOp:
    u, old = linear.result, linear.result.arg_as(Conv).window
    (inputs, outputs, kernel), (stride,), (crop,) = map(dim.number, linear.weight.shape), old.strides, old.before
    taps = kernel // stride

    def by_phase(values: Array) -> Array:
        return values.reshape(inputs, outputs, taps, stride)[:, :, ::-1].transpose(3, 1, 0, 2)

    filters = u.arena.derive(by_phase, (linear.weight,), (stride * outputs, inputs, taps), ("phases", stride))
    bias = u.constant(np.tile(linear.bias.values, stride)) if linear.bias else u.arena.absent
    window = replace(Window.plain((taps,)), before=(taps - 1,), after=(taps - 1,))
    phases = u.arena.make(Op.CONV, (linear.x, filters, bias), Conv(window))
    samples = phases.transpose((0, 2, 1)).reshape((u.shape[0], phases.shape[2] * stride, outputs))
    return samples.gather(u.arena.ramp(u.shape[2], crop), axis=1).transpose((0, 2, 1))
