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
    if u.op is Op.HARD_SWISH and u.arena.dialect.hard_swish_by_clip:
        return x * (x + 3).apply(Op.CLIP, 0, 6) / 6
    if u.op is Op.HARD_SWISH:
        return x * x.apply(Op.HARD_SIGMOID, alpha=1 / 6, beta=0.5)
    if u.op is not Op.GELU:
        return _norm(u)
    if u.attrs.get("approximate", "none") == "none":
        return x * ((x / math.sqrt(2)).apply(Op.ERF) + 1) * 0.5
    inside = (x + x**3 * TANH_CUBIC) * TANH_SCALE
    return x * 0.5 * (inside.apply(Op.TANH) + 1)


def _norm(u: UOp) -> UOp:
    (x, scale, shift), axes = u.src, range(u.attrs["axis"], u.rank)
    is_fused = u.arena.dialect.fuses_norms
    if u.op is Op.LAYER_NORM:
        x = x - x.reduce("Mean", axes)
        if is_fused and shift.op is Op.ABSENT:
            shift = folded(scale.constant(0).expand(scale.shape))
    variance = (x**2).reduce("Mean", axes)
    result = x / (variance + float(u.attrs["epsilon"])).sqrt()
    result = result * scale if is_fused or scale.uniform != 1 else result
    return result if shift.op is Op.ABSENT else result + shift
