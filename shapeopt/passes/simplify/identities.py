"""Exact algebra: operators that do nothing, or undo or repeat one another."""

from __future__ import annotations

import math

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Move
from shapeopt.ir.ops import BOOL, ELEMENTWISE, Op
from shapeopt.ir.tensor import DType
from shapeopt.ir.uop import UOp
from shapeopt.passes.match import either_order, with_number, without_leading_ones
from shapeopt.passes.stages import fold, simplify

NEUTRAL = {
    **dict.fromkeys((Op.ADD, Op.SUB, Op.OR, Op.XOR), 0),
    **dict.fromkeys((Op.MUL, Op.DIV, Op.POW, Op.AND), 1),
    Op.MAX: -math.inf,
    Op.MIN: math.inf,
}
ABSORBING = {Op.MUL: 0, Op.AND: False, Op.OR: True}
OPPOSITE = {Op.LESS: Op.GREATER_EQUAL, Op.GREATER_EQUAL: Op.LESS, Op.GREATER: Op.LESS_EQUAL, Op.LESS_EQUAL: Op.GREATER}


@simplify.rule(*NEUTRAL)
def drop_neutral_operand(u: UOp) -> UOp | None:
    """x + 0, x - 0, x * 1, x / 1, x ** 1 and their kin are x, unless the constant broadcasts it."""
    for x, other in either_order(u, u.op)[: 1 if u.op in (Op.SUB, Op.DIV, Op.POW) else 2]:
        if x.count == u.count and other.uniform == NEUTRAL[u.op]:
            return x.expand(u.shape)
    return None


@simplify.rule(*ABSORBING)
def absorb_operand(u: UOp) -> UOp | None:
    """x * 0 is 0 for integers, and `x and false` is false. For floats it is not: x may be NaN."""
    if u.dtype.kind in "biu" and any(source.uniform == ABSORBING[u.op] for source in u.src):
        return u.constant(ABSORBING[u.op]).expand(u.shape)
    return None


@simplify.rule(Op.NOT, Op.NEG, Op.RELU, Op.ABS, Op.AND, Op.OR, Op.MAX, Op.MIN)
def drop_repetition(u: UOp) -> UOp | None:
    """Negating twice does nothing; nor does a second Relu or Abs, or the Max of a value with itself."""
    x = u.src[0]
    if len(u.src) > 1:
        return x if len(set(u.src)) == 1 else None
    if x.op is not u.op:
        return None
    return x.src[0] if u.op in (Op.NOT, Op.NEG) else x


@simplify.rule(Op.ADD, Op.SUB, Op.WHERE, Op.NOT, must_pay=True)
def absorb_negation(u: UOp) -> UOp | None:
    """a + -b is a - b, a Where on `not c` swaps its branches, and `not a < b` is `a >= b` for integers."""
    first = u.src[0]
    if u.op is Op.WHERE:
        return u.redo(first.src[0], u.src[2], u.src[1]) if first.op is Op.NOT else None
    if u.op is Op.NOT:
        is_able = first.op in OPPOSITE and u.arena.dialect.opset >= 16 and first.src[0].dtype in (np.int32, np.int64)
        return first.src[0].apply(OPPOSITE[first.op], first.src[1]) if is_able else None
    for a, b in either_order(u, u.op)[: 1 if u.op is Op.SUB else 2]:
        if b.op is Op.NEG:
            return a.apply(Op.ADD if u.op is Op.SUB else Op.SUB, b.src[0])
    return None


@fold.rule(Op.WHERE)
def decide_where(u: UOp) -> UOp | None:
    """A Where whose condition is the same everywhere, or whose branches are, is one branch."""
    condition, yes, no = u.src
    if u.is_constant or (yes is not no and condition.uniform is None):
        return None
    taken = no if condition.uniform is False else yes
    return taken if taken.shape == u.shape else taken.expand(u.shape) if u.arena.dialect.opset >= 9 else None


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every `narrow` value is a `wide` one. numpy thinks that a double holds an int64."""
    if narrow == BOOL:
        return True
    if narrow.kind in "iu" and wide.kind == "f":
        return 8 * narrow.itemsize <= int(np.finfo(wide).nmant) + 1
    return bool(np.can_cast(narrow, wide)) and (wide.kind in "iuf" or wide == narrow)


@fold.rule(Op.CAST)
def drop_cast(u: UOp) -> UOp | None:
    """A Cast to the type that a value has does nothing."""
    return u.src[0] if u.dtype == u.src[0].dtype else None


@simplify.rule(Op.CAST)
def merge_casts(u: UOp) -> UOp | None:
    """A Cast that loses nothing need not come before another."""
    middle = u.src[0]
    if middle.op is not Op.CAST or not _holds(middle.dtype, (x := middle.src[0]).dtype):
        return None
    # An integer that is out of range wraps around; a float that is does not.
    wraps = x.dtype.kind in "iu" and middle.dtype.kind == "f" and u.dtype.kind in "iu" and not _holds(u.dtype, x.dtype)
    return None if wraps else x if x.dtype == u.dtype else u.redo(x)


def clamp_of(u: UOp) -> tuple[UOp, float, float] | None:
    """`x`, `low` and `high` where `u` is `min(max(x, low), high)`."""
    if u.op is Op.RELU:
        return u.src[0], 0, math.inf
    if found := with_number(u, Op.MAX):
        return found[0], found[1], math.inf
    if found := with_number(u, Op.MIN):
        return found[0], -math.inf, found[1]
    if u.op is not Op.CLIP:
        return None
    low, high = (far if b.op is Op.ABSENT else b.uniform for b, far in zip(u.src[1:], (-math.inf, math.inf)))
    return None if low is None or high is None else (u.src[0], low, high)


@simplify.rule(Op.CLIP, Op.RELU, Op.MAX, Op.MIN)
def merge_clamps(u: UOp) -> UOp | None:
    """Clip, Relu, and Max or Min with a number, one after another, are one Clip or one Relu."""
    if u.dtype not in (np.float16, np.float32) or not (outer := clamp_of(u)):
        return None
    x, low, high = outer
    if inner := clamp_of(x):
        x, low, high = inner[0], *(min(max(bound, low), high) for bound in (min(inner[1:]), inner[2]))
        # A missing bound of a Clip is the largest finite number, which an infinity would not survive.
        is_open = Op.CLIP in (u.op, u.src[0].op) and not (math.isfinite(low) and math.isfinite(high))
        if is_open:
            low, high = max(low, float(np.finfo(u.dtype).min)), min(high, float(np.finfo(u.dtype).max))
    elif u.op is Op.CLIP and Op.ABSENT in (u.src[1].op, u.src[2].op):
        return None
    if (low, high) == (-math.inf, math.inf):
        return x
    if (low, high) == (0, math.inf):
        return x.apply(Op.RELU)
    return x.apply(Op.CLIP, low, high) if inner else None


@simplify.rule(*ELEMENTWISE - {Op.CLIP, Op.IDENTITY})
def drop_leading_ones(u: UOp) -> UOp | None:
    """Broadcasting puts axes of length 1 in front of an operand by itself."""
    if len(u.src) < 2:
        return None
    sources = list(u.src)
    for index, source in enumerate(u.src):
        if not any(other.rank == u.rank for other in sources[:index] + sources[index + 1 :]):
            continue
        if source.op is Op.CONST and dim.typical(source.count) == max(map(dim.typical, source.shape), default=1):
            sources[index] = without_leading_ones(source)
        elif isinstance(source.arg, Move) and source.arg.view.is_reshape:
            inner = source.src[0]
            if source.shape == (1,) * (source.rank - inner.rank) + inner.shape:
                sources[index] = inner
    return u.redo(*sources)
