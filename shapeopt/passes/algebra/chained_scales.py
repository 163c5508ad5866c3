"""Scales and shifts that follow one another, as one."""

from __future__ import annotations

from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.affine import AFFINE, Affine, affine_of
from shapeopt.passes.patterns.match import either_order, folded, is_wide_float
from shapeopt.rewrite.facts import local_facts
from shapeopt.rewrite.stages import algebra


def _longest_affine(u: UOp) -> Affine | None:
    """A shift together with the scale before it."""
    affine = affine_of(u, constant=False)
    inner = affine_of(affine.x, constant=False) if affine and not affine.scale else None
    return inner.then(affine) if affine and inner and not inner.shift else affine


@algebra.rule(*AFFINE, exact=False, must_pay=True)
def combine_small_operands(u: UOp) -> UOp | None:
    """Scales and shifts are combined before they meet a large value: (x * a) * b, or x + x * gate."""
    if outer := affine_of(u, constant=False):
        inner = _longest_affine(outer.x)
        if inner and not (inner.shift or outer.scale) and (first := affine_of(inner.x)):  # (x - mean) * scale + shift
            inner = first.then(inner)
        # A shift that is computed may be a mean or a max, which must be taken off before any scaling.
        if inner and (not inner.shift or inner.shift.op is Op.CONST) and not local_facts(inner.x).counted:
            return inner.then(outer).build()
    for x, other in either_order(u, Op.ADD) if is_wide_float(u) else ():
        if (affine := _longest_affine(other)) and affine.x is x and affine.scale and not local_facts(x).counted:
            return affine._replace(scale=folded(affine.scale + 1)).build()
    return None
