"""Operators of the form `x * scale + shift`, and merging those that follow one another."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.ops import Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns import guards
from shapeopt.passes.patterns.match import either_order, folded, is_close, is_wide_float
from shapeopt.rewrite.facts import Exactness, local_facts
from shapeopt.rewrite.rounding.constants import peak

AFFINE = (Op.MUL, Op.DIV, Op.ADD, Op.SUB, Op.NEG, Op.BATCH_NORM)
# A constant beyond these is there for what it does to rounding or range, as in (x + 2**23) - 2**23.
LARGEST_SCALE, LARGEST_SHIFT = 1e9, 1e3
SMALLER_BY = 8


class Affine(NamedTuple):
    x: UOp
    scale: UOp | None = None
    shift: UOp | None = None

    def build(self) -> UOp:
        u = self.x * self.scale if self.scale and self.scale.uniform != 1 else self.x
        return u + self.shift if self.shift else u

    def then(self, outer: Affine) -> Affine:
        if self.shift and (outer.scale or outer.shift):
            guards.require_small_offset(self.shift, outer.scale)
        if self.shift and outer.shift and local_facts(self.x).exactness is Exactness.ALL:
            guards.require_unabsorbed(self.shift, outer.scale, outer.shift)
        shift = self.shift and _join(Op.MUL, self.shift, outer.scale)
        scale = _join(Op.MUL, self.scale, outer.scale)
        if self.scale and outer.scale and scale and scale.uniform and is_close(scale.uniform, 1, scale):
            scale = None  # as in (x * 9) / 9, where the ninth was rounded
        return Affine(self.x, scale, _join(Op.ADD, shift, outer.shift))


def _join(op: Op, a: UOp | None, b: UOp | None) -> UOp | None:
    return folded(a.apply(op, b)) if a and b else a or b


def is_moderate_shift(constant: UOp) -> bool:
    return constant.op is Op.CONST and peak(constant) <= LARGEST_SHIFT


def is_moderate_scale(constant: UOp) -> bool:
    return constant.op is Op.CONST and 1 / LARGEST_SCALE <= peak(constant) <= LARGEST_SCALE


def affine_of(u: UOp, *, constant: bool = True) -> Affine | None:
    """One operator as an affine map. Its scale and shift are constants, or with `constant=False` any small values."""
    if u.op not in AFFINE or not is_wide_float(u) or u.is_constant:
        return None
    if u.op is Op.NEG:
        return Affine(u.src[0], u.constant(-1))
    if u.op is Op.BATCH_NORM:
        found = batch_norm_constants(u)
        return found and Affine(u.src[0], *map(u.constant, found))
    for x, other in either_order(u, u.op):
        if x.shape != u.shape or x.is_constant:
            continue
        if other.op is Op.CONST:
            return _with_constant(u, x, other)
        if not constant and u.op in (Op.MUL, Op.ADD) and dim.typical(other.count * SMALLER_BY - u.count) <= 0:
            return Affine(x, other) if u.op is Op.MUL else Affine(x, None, other)
    return None


def _with_constant(u: UOp, x: UOp, constant: UOp) -> Affine | None:
    if u.op is Op.MUL or (u.op is Op.DIV and x is u.src[0]):
        scale = constant if u.op is Op.MUL else folded(constant.apply(Op.RECIPROCAL))
        return Affine(x, scale) if is_moderate_scale(scale) else None
    if u.op is Op.DIV or not is_moderate_shift(constant):
        return None
    if u.op is Op.ADD:
        return Affine(x, None, constant)
    return Affine(x, None, folded(-constant)) if x is u.src[0] else Affine(x, u.constant(-1), constant)


def batch_norm_constants(u: UOp) -> tuple[Array, Array] | None:
    """The scale and the shift of a BatchNormalization, in float64."""
    if any(parameter.op is not Op.CONST for parameter in u.src[1:]):
        return None
    gamma, beta, mean, variance = (p.values.astype(np.float64).reshape(-1, *[1] * (u.rank - 2)) for p in u.src[1:])
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + u.attrs["epsilon"])
        shift = beta - mean * scale
    return (scale, shift) if (np.abs([scale, shift]) <= LARGEST_SCALE).all() else None
