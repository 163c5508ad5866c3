"""Fold a scale or a shift into the weights before it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import accumulate, pairwise

from shapeopt.ir import dim
from shapeopt.ir.args import Move, Node, Pool, Reduce
from shapeopt.ir.operators import opaque_type
from shapeopt.ir.ops import NORMS, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns import guards
from shapeopt.passes.patterns.affine import AFFINE, affine_of, is_moderate_scale, is_moderate_shift
from shapeopt.passes.patterns.linear import Linear
from shapeopt.passes.patterns.match import (
    FURTHEST,
    along,
    folded,
    is_broadcast_along,
    through,
    without_leading_ones,
)
from shapeopt.rewrite.facts import Exactness, local_facts
from shapeopt.rewrite.rounding.constants import is_trained
from shapeopt.rewrite.stages import algebra

Absorb = Callable[[UOp, UOp, int], UOp | None]


@algebra.rule(*AFFINE, exact=False, must_pay=True)
def fold_into_producer(u: UOp) -> UOp | None:
    """A constant scale or shift, or a BatchNormalization, goes into the weights, bias or norm before it."""
    if not (affine := affine_of(u)) or local_facts(affine.x).counted:
        return None
    x = scaled_for_free(affine.x, affine.scale) if affine.scale else affine.x
    if not x or not affine.shift:
        return x
    return _shifted(x, affine.shift, FURTHEST) or (x + affine.shift if affine.scale else None)


@algebra.rule(*AFFINE, exact=False, must_pay=True)
def fold_into_joined_producers(u: UOp) -> UOp | None:
    """A scale and shift of the channels of a Concat go into the layers that it joins, if each takes its share."""
    if (
        not (affine := affine_of(u))
        or (whole := affine.x).op is not Op.CONCAT
        or any(local_facts(x).counted for x in whole.src)
    ):
        return None
    axis, parts = whole.attrs["axis"], []
    if not (widths := dim.static(part.shape[axis] for part in whole.src)):
        return None
    for part, span in zip(whole.src, pairwise(accumulate(widths, initial=0))):
        scale, shift = (constant and _share(constant, axis - whole.rank, *span) for constant in affine[1:])
        scaled = scaled_for_free(part, scale) if scale else part
        if not (new := _shifted(scaled, shift, FURTHEST) if scaled and shift else scaled):
            return None
        parts.append(new)
    return whole.redo(*parts).from_nodes_of(whole)


def _share(constant: UOp, axis: int, start: int, end: int) -> UOp:
    """What a range of a negative `axis` meets of a constant that is broadcast."""
    if constant.rank < -axis or constant.shape[axis] == 1:
        return constant
    return folded(constant.narrow(constant.rank + axis, start, end))


def scaled_for_free(x: UOp, scale: UOp) -> UOp | None:
    """`x * scale`, with no more operators than `x` has."""

    @cache
    def absorb(u: UOp, scale: UOp, depth: int) -> UOp | None:
        result = _scaled(u, scale, depth - 1, absorb) if depth else None
        return result and result.from_nodes_of(u)

    return absorb(x, scale, FURTHEST)


def _before_view(u: UOp, constant: UOp) -> UOp | None:
    view, source = u.arg_as(Move).view, u.src[0]
    if constant.count == 1:
        return constant.reshape(())
    return through(constant, view.inverse(source.shape), u.shape) if view.is_permutation else None


def _parameter(norm: UOp, constant: UOp) -> UOp | None:
    """`constant` in the shape of the norm's own scale and shift."""
    if any(p.op not in (Op.CONST, Op.ABSENT) or (p.op is Op.CONST and p.dtype != norm.dtype) for p in norm.src[1:3]):
        return None
    if norm.op in (Op.INSTANCE_NORM, Op.BATCH_NORM):
        return along(constant, norm, 1)
    fits = is_broadcast_along(constant, norm, range(norm.attrs["axis"]))
    return folded(without_leading_ones(constant).expand(norm.src[1].shape)) if fits else None


def _scaled(u: UOp, scale: UOp, depth: int, absorb: Absorb) -> UOp | None:
    def each(*operands: UOp) -> UOp | None:
        done = [new for x in operands if (new := absorb(x, scale, depth))]
        return u.redo(*done, *u.src[len(done) :]) if len(done) == len(operands) else None

    if u.op is Op.CONST:
        return folded(u * (scale.reshape(()) if scale.count == 1 else without_leading_ones(scale)))
    if not _broadcasts_to(scale, u) or _has_extreme_constant(u):
        return None
    if u.is_constant:  # the runtime computes it as it loads the model
        return u * scale.reshape(()) if scale.count == 1 else None
    if linear := Linear.of(u):
        vector = along(scale.reshape(()) if scale.count == 1 else scale, u, linear.axis)
        if vector and linear.bias and not is_trained(linear.weight):
            guards.require_small_offset(linear.bias, vector)
        return vector and linear.scale_outputs(vector).build()
    match u.op:
        case Op.VIEW:
            before = _before_view(u, scale)
            source = before and absorb(u.src[0], before, depth)
            return source and u.redo(source)
        case Op.NEG:
            return each(*u.src)
        case Op.ADD | Op.SUB:
            result = each(*u.src)
            return result if result and _distributes(u, scale) else None
        case Op.CONCAT if is_broadcast_along(scale, u, [u.attrs["axis"]]):
            return each(*u.src)
        case Op.MUL | Op.MATMUL if u.op is Op.MUL or scale.count == 1:
            for index in sorted((0, 1), key=lambda index: u.src[index].op is not Op.CONST):
                if u.src[0] is not u.src[1] and (new := absorb(u.src[index], scale, depth)):
                    return u.redo(*(new if i == index else x for i, x in enumerate(u.src)))
        case Op.NODE if opaque_type(u) == "GatherElements" and scale.count == 1:
            source = absorb(u.src[0], scale.reshape(()), depth) if u.src[0].is_typed else None
            return source and u.arena.node(u.arg_as(Node), (source, u.src[1]))[0]
        case Op.DIV:
            return each(u.src[0])
        case op if op in NORMS and (vector := _parameter(u, scale)):
            parameters = (p if p.op is Op.ABSENT else folded(p * vector) for p in u.src[1:3])
            return u.redo(u.src[0], *parameters, *u.src[3:])
    return each(u.src[0]) if _commutes(u, scale) else None


def _distributes(total: UOp, scale: UOp) -> bool:
    """Whether the terms of a sum can be scaled one by one. Those that may be exact could cancel exactly."""
    terms = [x for x in total.src if x.op is not Op.CONST]
    if any(local_facts(x).exactness is not Exactness.ALL for x in terms):
        return True
    for shift in set(total.src) - set(terms):
        guards.require_small_offset(shift, scale)
    return len(terms) == 1


def _broadcasts_to(scale: UOp, u: UOp) -> bool:
    fits = scale.rank <= u.rank and all(n in (1, m) for n, m in zip(scale.shape[::-1], u.shape[::-1]))
    return fits or scale.count == 1


def _has_extreme_constant(u: UOp) -> bool:
    if u.op not in (Op.ADD, Op.SUB, Op.MUL, Op.DIV):
        return False
    is_moderate = is_moderate_shift if u.op in (Op.ADD, Op.SUB) else is_moderate_scale
    return any(x.op is Op.CONST and not is_moderate(x) for x in u.src)


def _commutes(u: UOp, scale: UOp) -> bool:
    """Whether scaling the source scales the result."""
    match u.arg:
        case Pool("Mean"):
            return is_broadcast_along(scale, u, range(2, u.rank))
        case Reduce("Sum" | "Mean"):
            return True
    return u.op in (Op.RELU, Op.LEAKY_RELU) and bool((scale.values > 0).all())


def _shifted(u: UOp, shift: UOp, depth: int) -> UOp | None:
    result = None
    if (linear := Linear.of(u)) and u.op is not Op.MATMUL and (vector := along(shift, u, linear.axis)):
        if linear.bias and not is_trained(linear.weight):
            guards.require_unabsorbed(linear.bias, None, vector)
        result = linear.shift_outputs(vector).build()
    elif u.op in NORMS and u.op is not Op.RMS_NORM and (vector := _parameter(u, shift)):
        bias = vector if u.src[2].op is Op.ABSENT else folded(u.src[2] + vector)
        result = u.redo(*u.src[:2], bias, *u.src[3:])
    elif u.op is Op.VIEW and depth and (before := _before_view(u, shift)):
        source = _shifted(u.src[0], before, depth - 1)
        result = source and u.redo(source)
    elif (affine := affine_of(u)) and affine.shift and not affine.scale and shift.count in (1, affine.shift.count):
        if local_facts(affine.x).exactness is Exactness.ALL:
            guards.require_small_offset(affine.shift, None)
            guards.require_unabsorbed(affine.shift, None, shift)
        result = affine.x + folded(affine.shift + shift)
    return result and result.from_nodes_of(u)
