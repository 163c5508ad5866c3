"""Reductions that have less to do than they say."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.args import Move, Reduce
from shapeopt.ir.ops import Op
from shapeopt.ir.relayout import Relayout
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import Range, Sub, View, strides_of
from shapeopt.passes.patterns.match import WIDE_FLOATS, is_close, is_wide_float, reduced, scaling
from shapeopt.passes.patterns.maxima import require_no_nan, require_poolable_values
from shapeopt.rewrite.stages import simplify

PLAIN = ("Sum", "Mean", "Max", "Min", "Prod")  # of one element, these are that element
CHOOSING = ("Max", "Min")


@simplify.rule(Op.REDUCE)
def drop_unit_axes(u: UOp) -> UOp | None:
    """Reducing an axis of length 1 changes nothing, unless it joins two other reduced axes."""
    x, reduction = u.src[0], u.arg_as(Reduce)
    axes = tuple(axis for axis in reduction.axes if x.shape[axis] != 1)
    if axes == reduction.axes or (reduction.pooled and axes) or not (axes or reduction.kind in PLAIN):
        return None
    if any(x.shape[axis] == 1 and axes[0] < axis < axes[-1] for axis in reduction.axes if axes):
        return None  # runtimes vectorize only over neighbouring axes
    _require_same_unpooled(u)
    return x.reduce(reduction.kind, axes)


def _require_same_unpooled(u: UOp) -> None:
    """A GlobalMaxPool that becomes a plain reduction, or nothing, must give what it gave."""
    if isinstance(u.arg, Reduce) and u.arg.pooled and u.arg.kind == "Max":
        require_poolable_values(u.src[0])


def _merged(u: UOp, kinds: tuple[str, ...]) -> UOp | None:
    outer, between = u.arg_as(Reduce), u.src[0]
    first = between.src[0] if isinstance(between.arg, Move) else between
    if outer.kind not in kinds or not isinstance(inner := first.arg, Reduce) or inner.kind != outer.kind:
        return None
    view = between.arg.view if isinstance(between.arg, Move) else View.identity(first.shape)
    if not (relayout := Relayout.of(view, first.shape)) or not relayout.axes:
        return None
    if outer.kind in CHOOSING:
        require_no_nan(first.src[0])
        _require_same_unpooled(first)
        _require_same_unpooled(u)
    # The source gets an axis for each piece that the view cuts a kept axis into.
    x, pieces = first.src[0], [piece for axis in relayout.axes for piece in axis]
    frame: list[Range] = []
    for axis, size in enumerate(x.shape):
        own = sorted((piece for piece in pieces if piece.axis == axis), key=lambda piece: -dim.generic(piece.stride))
        frame += own or [Range(size, axis, 1)]
    gone = {piece for axis in outer.axes for piece in relayout.axes[axis]}
    axes = [index for index, piece in enumerate(frame) if piece in gone or piece.axis in inner.axes]
    result = x.reshape([piece.length for piece in frame]).reduce(outer.kind, axes)
    strides = dict(zip(frame, strides_of(result.shape)))
    return result.view(View.of(result.count, 0, (Sub(p.length, strides[p]) for p in pieces if p not in gone), u.shape))


@simplify.rule(Op.REDUCE)
def merge_choices(u: UOp) -> UOp | None:
    """The Max of a Max is one reduction, and so is the Min of a Min."""
    return _merged(u, CHOOSING)


@simplify.rule(Op.REDUCE, types=WIDE_FLOATS, exact=False)
def merge_totals(u: UOp) -> UOp | None:
    """The sum of a sum, or the mean of a mean, is one reduction. An integer mean rounds each time, and stays."""
    return _merged(u, ("Sum", "Mean", "Prod", "L2", "LogSumExp"))


@simplify.rule(Op.REDUCE, exact=False, must_pay=True)
def reduce_before_broadcast(u: UOp) -> UOp | None:
    """A broadcast leaves a reduction: a sum over it becomes a product, and a max or a mean the value itself."""
    wide, reduction = u.src[0], u.arg_as(Reduce)
    if not isinstance(wide.arg, Move) or not (view := wide.arg.view).broadcasts or view.axes is None:
        return None
    kind = reduction.kind
    repeats = dim.product(sub.length for axis in reduction.axes for sub in view.axes[axis] if sub.stride == 0)
    if repeats != 1 and not (_can_skip_repeats(u, kind) and dim.at_most(1, repeats)):
        return None
    _require_same_unpooled(u)
    axes = [
        [sub for sub in subs if sub.stride != 0] if axis in reduction.axes or not any(s.stride for s in subs) else subs
        for axis, subs in enumerate(view.axes)
    ]
    result = wide.src[0].view(View.of_axes(view.extent, axes, view.offset)).reduce(kind, reduction.axes)
    if kind == "Sum" and repeats != 1:
        factor = u.arena.sizes([repeats], ())
        result = result * (repeats if isinstance(repeats, int) else factor.cast(u.dtype))
    return result.expand(u.shape)


def _can_skip_repeats(u: UOp, kind: str) -> bool:
    if is_wide_float(u):
        return kind in (*CHOOSING, "Sum", "Mean")
    return kind in CHOOSING or (kind == "Sum" and u.dtype.kind == "i")


@simplify.rule(Op.MUL, Op.DIV, types=WIDE_FLOATS, exact=False)
def sum_as_mean(u: UOp) -> UOp | None:
    """A sum that is divided by its length is a mean."""
    if not (found := scaling(u)):
        return None
    scale, x = found
    total = x.src[0] if x.op is Op.VIEW else x
    if not (summed := reduced(total, "Sum")):
        return None
    terms, axes = summed
    length = dim.product(terms.shape[axis] for axis in axes)
    if not isinstance(length, int) or not is_close(scale * length, 1, u):
        return None
    mean = terms.reduce("Mean", axes)
    return mean if x is total else x.redo(mean)
