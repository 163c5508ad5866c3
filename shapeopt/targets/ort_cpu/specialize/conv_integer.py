"""ConvInteger, which the CPU runs several times as slowly as a float Conv."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Node, Window
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT32, INT32, Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.rewrite.cost import elements
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.cpu import repays_passes
from shapeopt.targets.ort_cpu.target import OrtCpu

EXACT_IN_FLOAT32 = 1 << 24
BYTE_RANGE = 255


@specialize.regional_rule("ConvInteger", types=[INT32], pays=repays_passes, target=OrtCpu)
def convolve_integers_as_floats(u: UOp, users: Users) -> Iterator[Alternative]:
    """A float Conv gives ConvInteger's very results, and sooner, where no sum can pass 2^24."""
    if not u.src[0].is_typed:
        return
    x, filters, x_zero, filter_zero = (*u.src, u.arena.absent, u.arena.absent)[:4]
    if filters.op is not Op.CONST or filter_zero.op not in (Op.CONST, Op.ABSENT) or not (conv := _conv_of(u)):
        return
    if not all(zero.op is Op.ABSENT or (zero.is_typed and zero.count == 1) for zero in (x_zero, filter_zero)):
        return
    taps = filters.values.reshape(dim.number(filters.shape[0]), -1).astype(np.int16)
    taps -= 0 if filter_zero.op is Op.ABSENT else filter_zero.values.item()
    # The inputs span one byte's range around 0, so no part of a sum passes that times the weights of one sign.
    if BYTE_RANGE * max(np.maximum(sign * taps, 0).sum(1).max() for sign in (1, -1)) > EXACT_IN_FLOAT32:
        raise Declined("its sums may be too large for float32 to hold exactly")
    sums = u.arena.make(Op.CONV, (_centred(x, x_zero), _centred(filters, filter_zero), u.arena.absent), conv)
    if sums.shape == u.shape:
        # The file keeps its bytes, but once they are loaded the weights take four times the room.
        is_light = elements(filters) <= elements(u)
        yield Alternative({u: sums.cast(INT32)}, "floats", keeps_promise=is_light)


def _centred(x: UOp, zero: UOp) -> UOp:
    real = x.cast(FLOAT32)
    return real if zero.op is Op.ABSENT else real - zero.reshape(()).cast(FLOAT32)


def _conv_of(u: UOp) -> Conv | None:
    given, kernel = u.arg_as(Node).given, tuple(map(dim.number, u.src[1].shape[2:]))
    if given.get("auto_pad", "NOTSET") != "NOTSET" or not kernel or 0 in u.src[1].shape:
        return None
    ones, pads = (1,) * len(kernel), given.get("pads") or (0,) * 2 * len(kernel)
    strides, dilations = given.get("strides") or ones, given.get("dilations") or ones
    return Conv(Window(kernel, strides, dilations, pads[: len(kernel)], pads[len(kernel) :]), given.get("group", 1))
