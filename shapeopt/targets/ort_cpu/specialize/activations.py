"""Activations that are applied to fewer values."""

from __future__ import annotations

from dataclasses import replace

from shapeopt.ir import dim
from shapeopt.ir.args import Reduce
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.facts import is_finite
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.ort_cpu.target import AnyCpu

LEAST_REDUCED = 64


def _reduces_many(u: UOp) -> bool:
    return dim.at_most(LEAST_REDUCED, dim.product(u.src[0].shape[axis] for axis in u.arg_as(Reduce).axes))


@specialize.rule(Op.REDUCE, types=[FLOAT32], pays=_reduces_many, exact=False, target=AnyCpu)
def activate_extremes_only(u: UOp) -> UOp | None:
    """Gelu falls and then rises, so its largest value over an axis is at the largest or at the smallest input."""
    reduction, activation = u.arg_as(Reduce), u.src[0]
    if reduction.kind != "Max" or activation.op is not Op.GELU:
        return None
    x, axes = activation.src[0], reduction.axes
    if axes != tuple(range(axes[0], u.rank)) or not dim.at_most(1, dim.product(x.shape[axes[0] :])):
        return None
    if not is_finite(x):
        return None
    smallest = u.arena.make(Op.REDUCE, (x,), replace(reduction, kind="Min", pooled=False))
    return activation.redo(u.redo(x)).apply(Op.MAX, activation.redo(smallest))
