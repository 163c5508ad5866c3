"""Where a fast convolution would round too badly. Its error in a pixel follows the largest value of the whole tile."""

from __future__ import annotations

from shapeopt.ir.graph import toposort
from shapeopt.ir.operators import floats, is_float
from shapeopt.ir.ops import NORMS, PRODUCTS, Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.guards import LARGEST_OFFSET
from shapeopt.rewrite.facts import is_finite
from shapeopt.rewrite.rounding.constants import is_trained, peak
from shapeopt.rewrite.rounding.magnifiers import MOST_CANCELLED, MOST_GAIN, factor_of

BOUNDED = (Op.SIGMOID, Op.TANH, Op.ERF, Op.SOFTMAX, Op.HARD_SIGMOID)


def require_even_values(conv: UOp) -> None:
    """This reads weights, so it waits until the convolution is picked."""
    if not _has_trained_filters(conv):
        raise Declined("its filters are a formula, whose results may be exact")
    if not is_finite(conv):
        raise Declined("the graph may make an infinity or a NaN, which would spoil the other pixels of its tile")
    if any(_largest_constant(u) > LARGEST_OFFSET for u in toposort([conv], sources=_unscaled)):
        raise Declined("a large constant before it would drown the other pixels of its tile")
    nearby = toposort(conv.src[:1], sources=lambda u: [] if _is_layer(u) else _unscaled(u))
    if any(_offset(u) > (MOST_GAIN if _is_layer(u) or u.op in NORMS else MOST_CANCELLED) for u in nearby):
        raise Declined("its input has a large offset, whose rounding would show")


def _has_trained_filters(conv: UOp) -> bool:
    return any(map(is_trained, toposort(conv.src[1:2])))


def _is_layer(u: UOp) -> bool:
    return u.op in PRODUCTS and u.src[1].is_constant and _has_trained_filters(u)


def _unscaled(u: UOp) -> list[UOp]:
    """The operands whose size shows in that of `u`."""
    forgets = u.op in BOUNDED or (u.op in NORMS and u.op is not Op.BATCH_NORM)
    return [] if forgets else [x for x in floats(u) if not x.is_constant]


def _largest_constant(u: UOp) -> float:
    if not is_float(u):
        return 0
    return max(factor_of(u), _offset(u), _peak(u.src[1:2]) if u.op in (*PRODUCTS, *NORMS) else 0)


def _offset(u: UOp) -> float:
    """The largest constant that `u` adds to its elements or puts among them."""
    if u.op in (Op.MUL, Op.DIV, Op.POW) or u.op in BOUNDED:
        return 0
    if u.op in (Op.CLIP, Op.MIN):  # a limit is no larger than what it replaces, unless it lies beyond zero
        lows, highs = (u.src[1:2], u.src[2:]) if u.op is Op.CLIP else ((), u.src)
        signed = [(1, x) for x in lows] + [(-1, x) for x in highs]
        return max((float((sign * x.values).max(initial=0)) for sign, x in signed if x.op is Op.CONST), default=0)
    return _peak(u.src[2:4] if u.op in (*PRODUCTS, *NORMS) else u.src)


def _peak(operands: tuple[UOp, ...]) -> float:
    """Of the constants among `operands`, also where they are broadcast to sizes that are not known."""
    sources = (x.src[0] if x.op in (Op.VIEW, Op.EXPAND) else x for x in operands)
    constants = toposort(x for x in sources if x.is_constant)
    return max((peak(x) for x in constants if x.op is Op.CONST and x.dtype.kind == "f"), default=0)
