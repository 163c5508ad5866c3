"""ConvInteger, whose speed depends on the sign of its weights, and on the CPU."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Node, Window
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT32, INT32, Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import Declined, UOp
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import lower, specialize
from shapeopt.targets.cpu import repays_passes
from shapeopt.targets.ort_cpu.target import AnyCpu, OrtCpu

EXACT_IN_FLOAT32 = 1 << 24
BYTE_RANGE = 255


@lower.rule("ConvInteger", target=AnyCpu)
def convolve_unsigned_weights(u: UOp) -> UOp | None:
    """Signed weights get a scalar kernel. With 128 added to them and to their zero point, the results are the same."""
    x, filters, x_zero, filter_zero = (*u.src, u.arena.absent, u.arena.absent)[:4]
    # With signed inputs, AVX2's kernel for unsigned weights saturates.
    if x.type.dtype != np.uint8 or filters.op is not Op.CONST or filters.dtype != np.int8:
        return None
    if (zero := filters.constant(0) if filter_zero.op is Op.ABSENT else filter_zero).op is not Op.CONST:
        return None
    filters, zero = (u.arena.derive(_raised, (c,), c.shape, _raised, x.dtype) for c in (filters, zero))
    return u.with_sources((x, filters, x.constant(0) if x_zero.op is Op.ABSENT else x_zero, zero))


def _raised(values: Array) -> Array:
    return values.view(np.uint8) ^ 128


@specialize.regional_rule("ConvInteger", types=[INT32], pays=repays_passes, target=OrtCpu)
def convolve_integers_as_floats(u: UOp, users: Users) -> Iterator[Alternative]:
    """A float Conv gives ConvInteger's very results where no sum can pass 2^24.

    Only `--tune` picks it: it wins with AVX-512, and loses with AVX2.
    """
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
        yield Alternative({u: sums.cast(INT32)}, "floats", keeps_promise=False)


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
