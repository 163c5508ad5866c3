"""What is known of the values that attention adds to its scores."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Move, Ramp
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import View
from shapeopt.passes.patterns.match import FURTHEST, either_order, traced

DROWNING = -1e30  # in float32, adding a score to this changes nothing
LARGEST_CAST = 2.0**64


def drowns_scores(fill: UOp) -> bool:
    """Whether adding `fill` to a score is the same as putting it in the score's place."""
    return fill.uniform is not None and fill.uniform <= (DROWNING if fill.dtype == FLOAT32 else -math.inf)


def magnitude(u: UOp, depth: int = FURTHEST, *, of_finite: bool = False) -> float:
    """A bound on the absolute values of `u`, or with `of_finite` on those that are not -inf."""
    if u.op is Op.CONST:
        values = u.values
        return float(np.abs(values).max(initial=0, where=values != -math.inf if of_finite else True))
    if u.op is Op.CAST and u.src[0].dtype.kind in "biu":
        return 1 if u.src[0].dtype.kind == "b" else LARGEST_CAST
    sources = {Op.VIEW: u.src, Op.EXPAND: u.src, Op.GATHER: u.src[:1], Op.WHERE: u.src[1:]}.get(u.op)
    if not depth or not (sources or u.op in (Op.ADD, Op.SUB, Op.MUL)):
        return math.inf
    bounds = np.array([magnitude(x, depth - 1, of_finite=of_finite) for x in sources or u.src])
    if not np.isfinite(bounds).all():
        return math.inf
    return float(bounds.max() if sources else bounds.prod() if u.op is Op.MUL else bounds.sum())


def leaves_a_key(bias: UOp) -> bool:
    """Whether the Softmax of no row is NaN: all of `bias` is finite, or it is causal and so shows the first key."""
    if bias.op is Op.CONST:
        return bool(np.isfinite(bias.values.max(-1, initial=-math.inf)).all())
    if magnitude(bias) <= float(np.finfo(bias.dtype).max):
        return True
    starts = _causal_starts(bias, _first_columns_of)
    return bool(starts and dim.at_most(*starts))


def blind_rows(bias: UOp) -> UOp:
    """Whether the Softmax of a row is NaN whatever the scores are. The last axis becomes 1."""
    is_nan = bias.apply(Op.SOFTMAX, axis=bias.rank - 1).apply(Op.IS_NAN).cast(bias.dtype)
    return is_nan.reduce("Max", [bias.rank - 1]).apply(Op.GREATER, 0)


def is_causal(bias: UOp, rows: Dim, length: Dim) -> bool:
    """Whether `bias` hides from each of the last `rows` of `length` tokens just those that follow it."""
    if bias.shape[-2:] != (rows, length):
        return False
    bias = _unexpanded(bias)
    if bias.op is Op.CONST and bias.shape[-2:] == (rows, length):
        values = bias.values
        queries, keys = values.shape[-2:]
        is_open = np.tri(queries, keys, keys - queries, bool)
        hides = values <= (DROWNING if bias.dtype == FLOAT32 else -math.inf)
        return bool(np.where(is_open, values == 0, hides).all()) and queries <= keys
    return _causal_starts(bias, _unexpanded, (rows, length)) == (0, length - rows)


def _causal_starts(bias: UOp, inner: Callable[[UOp], UOp], shape: Shape | None = None) -> tuple[Dim, Dim] | None:
    """The first key's position and the first query's, where a query sees the keys up to its own position."""
    if (bias := inner(bias)).op is not Op.WHERE:
        return None
    test, chosen, other = inner(bias.src[0]), *bias.src[1:]
    if chosen.uniform == 0 and drowns_scores(other):
        orders = {Op.LESS_EQUAL: test.src, Op.GREATER_EQUAL: test.src[::-1]}
    elif other.uniform == 0 and drowns_scores(chosen):
        orders = {Op.GREATER: test.src, Op.LESS: test.src[::-1]}
    else:
        return None
    if test.op not in orders or test.rank < 2 or shape not in (None, test.shape[-2:]):
        return None
    (keys, queries), (rows, length) = orders[test.op], test.shape[-2:]
    first_key, first_query = _start(keys, (length,)), _start(queries, (rows, 1))
    return None if first_key is None or first_query is None else (first_key, first_query)


def _first_columns_of(u: UOp) -> UOp:
    """Without the views and broadcasts in which each row starts where one of their source does."""
    while u.op in (Op.VIEW, Op.EXPAND) and u.src[0].rank:
        if isinstance(u.arg, Move):
            view, row = u.arg.view, u.src[0].shape[-1]
            steps = [sub.stride for axis in (view.axes or ())[:-1] for sub in axis]
            if not view.axes or any(dim.divide(step, row) is None for step in (view.offset, *steps)):
                break
        u = u.src[0]
    return u


def _unexpanded(u: UOp) -> UOp:
    """Without the views that only add leading axes, or repeat along them."""
    while u.op is Op.VIEW and u.src[0].shape[-2:] == u.shape[-2:]:
        view, source = u.arg_as(Move).view, u.src[0].shape
        if not view.is_reshape and (len(source) > u.rank or view != View.expand(source, u.shape)):
            break
        u = u.src[0]
    return u


def _start(u: UOp, shape: Shape) -> Dim | None:
    """What `u` counts up from, if it does, and has this shape after any axes of 1."""
    source, view = traced(u)
    if not view.is_reshape or u.shape != (1,) * (u.rank - len(shape)) + shape:
        return None
    for ramp, offset in ((source, u.arena.sizes([0])), *either_order(source, Op.ADD)):
        if isinstance(ramp.arg, Ramp) and ramp.arg.step == 1 and offset.dims and len(offset.dims) == 1:
            return ramp.arg.start + offset.dims[0]
    return None
