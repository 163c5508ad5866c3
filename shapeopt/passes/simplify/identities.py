"""Exact algebra: operators that do nothing, or undo or repeat one another."""

from __future__ import annotations

import math

from shapeopt.ir.ops import BOOL, ELEMENTWISE, ROUNDINGS, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.match import folded, is_all, operand_pairs, without_leading_ones
from shapeopt.rewrite.stages import fold, simplify

NEUTRAL = {
    **dict.fromkeys((Op.ADD, Op.SUB, Op.OR, Op.XOR), 0),
    **dict.fromkeys((Op.MUL, Op.DIV, Op.POW, Op.AND, Op.EQUAL), 1),
    Op.MAX: -math.inf,
    Op.MIN: math.inf,
}
ABSORBING = {Op.MUL: 0, Op.AND: False, Op.OR: True}


@simplify.rule(*NEUTRAL)
def drop_neutral_operand(u: UOp) -> UOp | None:
    """x + 0, x - 0, x * 1, x / 1, x ** 1 and their kin are x, unless the constant broadcasts it."""
    if u.op is Op.EQUAL and u.src[0].dtype != BOOL:
        return None
    for x, other in operand_pairs(u, u.op):
        if x.count == u.count and is_all(other, NEUTRAL[u.op]):
            return x.expand(u.shape)
    return None


@simplify.rule(*ABSORBING)
def absorb_operand(u: UOp) -> UOp | None:
    """x * 0 is 0 for integers, and `x and false` is false. For floats it is not: x may be NaN."""
    if u.dtype.kind in "biu" and any(source.uniform == ABSORBING[u.op] for source in u.src):
        return u.constant(ABSORBING[u.op]).expand(u.shape)
    return None


@simplify.rule(Op.NOT, Op.NEG, Op.RELU, Op.ABS, Op.AND, Op.OR, Op.MAX, Op.MIN, Op.MAP)
def drop_repetition(u: UOp) -> UOp | None:
    """Negating twice does nothing; nor does a second Relu, Abs or rounding, or the Max of a value with itself."""
    x = u.src[0]
    if u.op is Op.MAP and u.attrs["op_type"] not in ROUNDINGS:
        return None
    if len(u.src) > 1:
        return x if len(set(u.src)) == 1 else None
    if (x.op, x.arg) != (u.op, u.arg):
        return None
    return x.src[0] if u.op in (Op.NOT, Op.NEG) else x


@simplify.rule(Op.ADD, Op.SUB, Op.MUL, must_pay=True)
def merge_integer_constants(u: UOp) -> UOp | None:
    """(x + a) + b is x + (a + b) for integers, also where they wrap around; likewise for products."""
    if u.dtype.kind not in "iu" or u.is_constant:
        return None
    for inner, b in operand_pairs(u, u.op):
        if b.op is Op.CONST and (inner.op is Op.MUL if u.op is Op.MUL else inner.op in (Op.ADD, Op.SUB)):
            for x, a in operand_pairs(inner, inner.op):
                if a.op is Op.CONST:
                    join = Op.MUL if u.op is Op.MUL else Op.ADD if u.op is inner.op else Op.SUB
                    return inner.redo(x, folded(a.apply(join, b)))
    return None


@fold.rule(Op.WHERE)
def decide_where(u: UOp) -> UOp | None:
    """A Where whose condition is the same everywhere, or whose branches are, is one branch."""
    condition, yes, no = u.src
    if u.is_constant or (yes is not no and condition.uniform is None):
        return None
    taken = (no if condition.uniform is False else yes).expand(u.shape)
    return taken if taken.op is not Op.EXPAND or taken in u.src else None  # working out its sizes would cost more


@simplify.rule(Op.WHERE)
def merge_wheres(u: UOp) -> UOp | None:
    """A Where inside a branch of another with the same condition has only one of its own to give."""
    condition, *branches = u.src
    for side, inner in enumerate(branches):
        if inner.op is Op.WHERE and inner.src[0] is condition:
            branches[side] = inner.src[1 + side]
    merged = u.redo(condition, *branches)
    return merged if merged.shape == u.shape else None


@simplify.rule(*ELEMENTWISE - {Op.CLIP, Op.IDENTITY})
def drop_leading_ones(u: UOp) -> UOp | None:
    """Broadcasting puts axes of length 1 in front of an operand by itself."""
    # Max, Min, Sum and Mean broadcast from opset 8, and PRelu broadcasts only its slope.
    if len(u.src) < 2 or u.arena.dialect.opset < 8:
        return None
    sources = list(u.src)
    for index in range(u.attrs.get("op_type") == "PRelu", len(sources)):
        if any(other.rank == u.rank for other in sources[:index] + sources[index + 1 :]):
            sources[index] = _before_leading_ones(sources[index])
    return u.redo(*sources)


def _before_leading_ones(u: UOp) -> UOp:
    if u.op is Op.CONST and sum(size != 1 for size in u.shape) <= 1:
        return without_leading_ones(u)
    return u.src[0] if u.is_reshape and u.shape == (1,) * (u.rank - u.src[0].rank) + u.src[0].shape else u
