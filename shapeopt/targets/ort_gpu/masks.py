"""Masks in fewer kernels."""

from __future__ import annotations

from shapeopt.ir.ops import BOOL, INT32, INT64, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.formula import match
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.ort_gpu.target import OrtGpu


@specialize.rule(Op.WHERE, must_pay=True, target=OrtGpu)
def select_by_mask(u: UOp) -> UOp | None:
    """Filling `1 - mask` wherever it is not 0 is a choice between 0 and the fill, by whether the mask is 1."""
    found = match(u, lambda cast, fill: (1 - cast).cast(BOOL).apply(Op.WHERE, fill, 1 - cast))
    if not found or (cast := found[0]).op is not Op.CAST or cast.dtype.kind != "f":
        return None
    if (mask := cast.src[0]).dtype not in (BOOL, INT32, INT64):  # no other whole number rounds to 1
        return None
    fill = found[1]
    is_open = mask if mask.dtype == BOOL else mask.apply(Op.EQUAL, 1)
    return is_open.apply(Op.WHERE, fill.constant(0), fill)
