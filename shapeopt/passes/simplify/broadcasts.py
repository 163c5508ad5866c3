"""Broadcasts that an operator does by itself."""

from __future__ import annotations

from shapeopt.ir.args import Move
from shapeopt.ir.ops import ELEMENTWISE, Op
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import View
from shapeopt.passes.patterns.broadcasts import can_repeat, is_strict
from shapeopt.rewrite.stages import simplify


def _narrowed(u: UOp, kept: int = 0) -> UOp:
    """`u` with length 1 along each axis that only repeats, the last `kept` axes aside."""
    if u.op is Op.EXPAND and not kept:
        return u.src[0]
    if not isinstance(u.arg, Move) or not (view := u.arg.view).broadcasts or view.axes is None:
        return u
    axes = [
        subs if index >= u.rank - kept or any(s.stride for s in subs) else () for index, subs in enumerate(view.axes)
    ]
    return u.src[0].view(View.of_axes(view.extent, axes, view.offset)) if tuple(axes) != view.axes else u


def _renames_expansion(u: UOp) -> bool:
    """Whether `u` reshapes an EXPAND to the very sizes that it was asked for."""
    if not u.is_reshape or (wide := u.src[0]).op is not Op.EXPAND:
        return False
    asked = (1,) * (wide.rank - len(wide.attrs["shape"])) + wide.attrs["shape"]
    return u.rank == wide.rank and all(size in pair for size, *pair in zip(u.shape, wide.shape, asked))


@simplify.rule(*ELEMENTWISE - {Op.IDENTITY}, Op.MATMUL, must_pay=True)
def leave_broadcast_implicit(u: UOp) -> UOp | None:
    """An operator that broadcasts by itself needs no Expand before it, and works on less."""
    if is_strict(u) or u.is_constant or not can_repeat(u) or (u.op is Op.MATMUL and min(x.rank for x in u.src) < 2):
        return None
    for index, x in enumerate(u.src if u.op is not Op.MATMUL else ()):
        if _renames_expansion(x) and x.shape == u.shape:
            wide = u.redo(*u.src[:index], x.src[0].src[0], *u.src[index + 1 :]).from_nodes_of(u)
            return x.redo(wide) if wide.shape == x.src[0].shape else None
    sources = tuple(_narrowed(x, 2 * (u.op is Op.MATMUL)) for x in u.src)
    return u.redo(*sources).from_nodes_of(u).expand(u.shape) if sources != u.src else None
