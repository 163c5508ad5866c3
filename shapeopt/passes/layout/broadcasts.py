"""Broadcasts stay implicit, or sink below their readers."""

from __future__ import annotations

from typing import NamedTuple

from shapeopt.ir.args import Conv, Move
from shapeopt.ir.dim import Dim, Shape, product
from shapeopt.ir.generate import PORTABLE_RANK
from shapeopt.ir.ops import ELEMENTWISE, Op
from shapeopt.ir.steps import Resize
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import Axes, Range, Sub, View, strides_of
from shapeopt.passes.patterns.broadcasts import can_repeat
from shapeopt.passes.patterns.match import traced
from shapeopt.passes.patterns.resizes import upsampling_factors
from shapeopt.rewrite.stages import layout


@layout.rule(*ELEMENTWISE - {Op.IDENTITY}, Op.CONV, must_pay=True)
def compute_before_repeating(u: UOp) -> UOp | None:
    """Work that treats all positions alike is done before an upsampling or a Tile."""
    x = u.src[0]
    if not isinstance(x.arg, Move) or not (view := x.arg.view).broadcasts or u.is_constant:
        return None
    if not isinstance(u.arg, Conv):
        is_alike = x.shape == u.shape and all(other.count == 1 and other.rank <= x.src[0].rank for other in u.src[1:])
        if not is_alike or not can_repeat(u, x.arg.steps):
            return None
        return x.redo(u.redo(x.src[0], *u.src[1:]).from_nodes_of(u))
    factors = upsampling_factors(x)
    if not factors or u.arg.window != u.arg.window.plain((1,) * len(factors[2:])):
        return None
    small = u.redo(x.src[0], *u.src[1:]).from_nodes_of(u)
    step = Resize(small.shape, factors)
    return small.step(step) if step.is_safe(u.arena.dialect) and view.covers else None


class ViewedOperand(NamedTuple):
    source: UOp
    view: View
    columns: Dim | None = None  # what the last axis is asked to broadcast to, where it is not known whether it does


def _as_view(u: UOp) -> ViewedOperand:
    """Like `traced`, but also through an EXPAND whose one unsure axis ends up last."""
    x, view = traced(u)
    if x.op is not Op.EXPAND or view.axes is None or not view.is_permutation or len(view.axes[-1]) != 1:
        return ViewedOperand(x, view)
    small, asked = ((1,) * (x.rank - len(shape)) + shape for shape in (x.src[0].shape, x.attrs["shape"]))
    unsure = [axis for axis, (old, new) in enumerate(zip(small, x.shape)) if old not in (1, new)]
    wide = tuple(asked[axis] if axis in unsure else size for axis, size in enumerate(x.shape))
    placed = view.index_map(wide, [sub for subs in view.axes for sub in subs])
    if len(unsure) != 1 or not placed or placed.ranges[-1] != (Range(wide[unsure[0]], unsure[0], 1),):
        return ViewedOperand(x, view)
    *leading, last = placed.subs(tuple(0 if size == 1 else stride for size, stride in zip(small, strides_of(small))))
    length = small[unsure[0]]
    narrow = View.of(product(small), 0, (*leading, Sub(length, last.stride)), (*u.shape[:-1], length))
    return ViewedOperand(x.src[0], narrow, wide[unsure[0]])


@layout.rule(Op.MATMUL)
def share_repeated_operand(u: UOp) -> UOp | None:
    """Repeated keys and values are never copied: the other operand is regrouped around them."""
    for side in (1, 0):
        repeated, other = u.src[side], u.src[1 - side]
        if repeated.op is not Op.VIEW or repeated.rank != u.rank or other.rank != u.rank or u.rank < 3:
            continue
        x, view, columns = _as_view(repeated)
        if view.axes is None or (columns and not side) or not any(_is_partly_repeated(subs) for subs in view.axes[:-2]):
            continue
        axes, sizes = _common_batch(view.axes[:-2], repeated.shape, other.shape)
        if sizes is None or len(sizes) + 2 > max(PORTABLE_RANK, u.rank):
            continue
        rows = other.shape[-2]
        if side and axes[-1] and axes[-1][0].stride == 0:  # the repeats become further rows
            rows, axes, sizes = sizes[-1] * rows, axes[:-1], sizes[:-1]
        narrow = [subs if any(sub.stride for sub in subs) else () for subs in axes]
        once = x.view(View.of_axes(view.extent, (*narrow, *view.axes[-2:]), view.offset))
        regrouped = other.reshape((*sizes, rows, other.shape[-1]))
        result = (regrouped @ once if side else once @ regrouped).from_nodes_of(u)
        shape = (*u.shape[:-1], result.shape[-1])
        if result.count == product(shape):
            return result.reshape(shape).expand((columns,)).reshape(u.shape) if columns else result.reshape(u.shape)
    return None


def _is_partly_repeated(subs: tuple[Sub, ...]) -> bool:
    return len({sub.stride == 0 for sub in subs}) == 2


def _common_batch(batch: Axes, own: Shape, other: Shape) -> tuple[Axes, Shape | None]:
    """The batch axes, cut where repeats begin and end, and the other operand's size along each."""
    axes: list[tuple[Sub, ...]] = []
    sizes: list[Dim] = []
    for subs, size, theirs in zip(batch, own, other):
        if all(sub.stride for sub in subs):
            axes, sizes = [*axes, subs], [*sizes, theirs]
        elif theirs == size:
            axes, sizes = axes + [(sub,) for sub in subs], sizes + [sub.length for sub in subs]
        else:
            return (), None
    return tuple(axes), tuple(sizes)
