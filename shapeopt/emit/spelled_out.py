"""Operators that the model's opset lacks, in the spellings that the target fuses back."""

from __future__ import annotations

import math

from shapeopt.ir.operators import is_spelled_out
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.gelu import TANH_CUBIC, TANH_SCALE
from shapeopt.passes.patterns.match import folded


def spelled_out(u: UOp) -> UOp | None:
    if not is_spelled_out(u):
        return None
    x = u.src[0]
    if u.op is Op.HARD_SWISH and u.arena.dialect.for_converters:  # OpenVINO fuses this form, and not the other
        return x.apply(Op.MUL, x.apply(Op.ADD, 3).apply(Op.CLIP, 0, 6)).apply(Op.DIV, 6)
    if u.op is Op.HARD_SWISH:
        return x.apply(Op.MUL, x.apply(Op.HARD_SIGMOID, alpha=1 / 6, beta=0.5))
    if u.op is not Op.GELU:
        return _norm(u)
    if u.attrs.get("approximate", "none") == "none":
        return x.apply(Op.MUL, x.apply(Op.DIV, math.sqrt(2)).apply(Op.ERF).apply(Op.ADD, 1)).apply(Op.MUL, 0.5)
    inside = x.apply(Op.ADD, x.apply(Op.POW, 3).apply(Op.MUL, TANH_CUBIC)).apply(Op.MUL, TANH_SCALE)
    return x.apply(Op.MUL, 0.5).apply(Op.MUL, inside.apply(Op.TANH).apply(Op.ADD, 1))


def _norm(u: UOp) -> UOp:
    (x, scale, shift), axes = u.src, range(u.attrs["axis"], u.rank)
    is_fused = u.arena.dialect.fuses_norms
    if u.op is Op.LAYER_NORM:
        x = x.apply(Op.SUB, x.reduce("Mean", axes))
        if is_fused and shift.op is Op.ABSENT:
            shift = folded(scale.constant(0).expand(scale.shape))
    variance = x.apply(Op.POW, 2).reduce("Mean", axes)
    result = x.apply(Op.DIV, variance.apply(Op.ADD, u.attrs["epsilon"]).apply(Op.SQRT))
    result = result.apply(Op.MUL, scale) if is_fused or scale.uniform != 1 else result
    return result if shift.op is Op.ABSENT else result.apply(Op.ADD, shift)
