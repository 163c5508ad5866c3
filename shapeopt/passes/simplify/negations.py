"""A Neg or a Not that its neighbour can do for free."""

from __future__ import annotations

from dataclasses import replace

from shapeopt.ir.args import Node
from shapeopt.ir.operators import op_type
from shapeopt.ir.ops import INT32, INT64, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.match import either_order, folded, operand_pairs
from shapeopt.rewrite.cost import nbytes
from shapeopt.rewrite.stages import simplify

OPPOSITE = {Op.LESS: Op.GREATER_EQUAL, Op.GREATER_EQUAL: Op.LESS, Op.GREATER: Op.LESS_EQUAL, Op.LESS_EQUAL: Op.GREATER}
OTHER_BRANCH = {"then_branch": "else_branch", "else_branch": "then_branch"}


@simplify.rule(Op.ADD, Op.SUB, must_pay=True)
def subtract_negated(u: UOp) -> UOp | None:
    """a + -b is a - b, and a - -b is a + b."""
    for a, b in operand_pairs(u, u.op):
        if b.op is Op.NEG:
            return a.apply(Op.ADD if u.op is Op.SUB else Op.SUB, b.src[0])
    return None


@simplify.rule(Op.NEG, Op.MUL, must_pay=True)
def negate_smaller_factor(u: UOp) -> UOp | None:
    """The sign of a product goes to the factor that is constant, smaller, or negated already."""
    if u.op is Op.NEG:
        factors = either_order(u.src[0], Op.MUL)
    else:
        factors = [(a.src[0], b) for a, b in either_order(u, Op.MUL) if a.op is Op.NEG]
    for a, b in factors:
        if b.op is Op.NEG:
            return a * b.src[0]
        if b.op is Op.CONST or nbytes(b) < nbytes(a):
            return a * folded(-b)
    return None


@simplify.rule(Op.NOT, since=16, must_pay=True)
def invert_comparison(u: UOp) -> UOp | None:
    """`not a < b` is `a >= b` for integers. For floats it is not: either may be NaN."""
    test = u.src[0]
    is_able = test.op in OPPOSITE and test.src[0].dtype in (INT32, INT64)
    return test.src[0].apply(OPPOSITE[test.op], test.src[1]) if is_able else None


@simplify.rule(Op.WHERE, Op.NODE, must_pay=True)
def swap_branches(u: UOp) -> UOp | None:
    """A Where or an If on `not c` is one on `c` with its branches swapped."""
    if (u.op is Op.NODE and op_type(u) != "If") or u.src[0].op is not Op.NOT:
        return None
    condition = u.src[0].src[0]
    if not isinstance(node := u.arg, Node):
        return u.redo(condition, u.src[2], u.src[1])
    bodies = tuple(body._replace(attribute=OTHER_BRANCH[body.attribute]) for body in node.bodies)
    return u.arena.make(Op.NODE, (condition, *u.src[1:]), replace(node, bodies=bodies), u.type)
