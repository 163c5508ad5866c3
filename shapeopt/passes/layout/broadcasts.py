"""Broadcasts stay implicit, or sink below their readers."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Move
from shapeopt.ir.dim import Shape, product
from shapeopt.ir.ops import ELEMENTWISE, Op
from shapeopt.ir.steps import Resize
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import Axes, Sub, View
from shapeopt.passes.match import traced
from shapeopt.passes.stages import layout, simplify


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


@simplify.rule(*ELEMENTWISE - {Op.IDENTITY}, Op.MATMUL, must_pay=True)
def leave_broadcast_implicit(u: UOp) -> UOp | None:
    """An operator that broadcasts by itself needs no Expand before it, and works on less."""
    is_strict = u.attrs.get("op_type") == "PRelu" or u.arena.dialect.opset < 8
    if is_strict or u.is_constant or (u.op is Op.MATMUL and min(x.rank for x in u.src) < 2):
        return None
    sources = tuple(_narrowed(x, 2 * (u.op is Op.MATMUL)) for x in u.src)
    return u.redo(*sources).from_nodes_of(u).expand(u.shape) if sources != u.src else None


@layout.rule(*ELEMENTWISE - {Op.IDENTITY}, Op.CONV, must_pay=True)
def compute_before_repeating(u: UOp) -> UOp | None:
    """Work that treats all positions alike is done before an upsampling or a Tile."""
    x = u.src[0]
    if not isinstance(x.arg, Move) or not (view := x.arg.view).broadcasts or u.is_constant:
        return None
    if not isinstance(u.arg, Conv):
        is_alike = x.shape == u.shape and all(other.count == 1 and other.rank <= x.src[0].rank for other in u.src[1:])
        return x.redo(u.redo(x.src[0], *u.src[1:]).from_nodes_of(u)) if is_alike else None
    factors = upsampling_factors(x)
    if not factors or u.arg.window != u.arg.window.plain((1,) * len(factors[2:])):
        return None
    small = u.redo(x.src[0], *u.src[1:]).from_nodes_of(u)
    step = Resize(small.shape, factors)
    return small.step(step) if step.is_safe(u.arena.dialect) and view.covers else None


def upsampling_factors(u: UOp) -> tuple[int, ...] | None:
    """The factor for each axis, where `u` repeats each position of an image."""
    if not isinstance(u.arg, Move) or (source := u.src[0].shape)[:2] != u.shape[:2] or len(source) != u.rank:
        return None
    factors = dim.static(dim.divide(new, old) or 0 for new, old in zip(u.shape, source))
    return factors if factors and min(factors) > 0 and Resize(source, factors).view == u.arg.view else None


def _as_view(u: UOp) -> tuple[UOp, View]:
    """Like `traced`, but also through the axes of an EXPAND that surely broadcast."""
    x, view = traced(u)
    if x.op is not Op.EXPAND:
        return x, view
    small = (1,) * (x.rank - x.src[0].rank) + x.src[0].shape
    asked = (1,) * (x.rank - len(x.attrs["shape"])) + x.attrs["shape"]
    unsure = x.src[0].expand(tuple(1 if old in (1, new) else size for old, new, size in zip(small, x.shape, asked)))
    # A reshape may have renamed the unsure size; the view's own terms then say what it is.
    known = product(new for old, new in zip(small, x.shape) if old in (1, new))
    wide = x.shape
    if sum(old not in (1, new) for old, new in zip(small, x.shape)) == 1 and (size := dim.divide(view.extent, known)):
        wide = tuple(new if old in (1, new) else size for old, new in zip(small, x.shape))
    both = View.expand(tuple(1 if old == 1 else new for old, new in zip(small, wide)), wide).then(view)
    return (unsure, both) if both and unsure is not x else (x, view)


@layout.rule(Op.MATMUL, must_pay=True)
def share_repeated_operand(u: UOp) -> UOp | None:
    """Repeated keys and values are never copied: the other operand is regrouped around them."""
    for side in (1, 0):
        repeated, other = u.src[side], u.src[1 - side]
        if repeated.op is not Op.VIEW or repeated.rank != u.rank or other.rank != u.rank or u.rank < 3:
            continue
        x, view = _as_view(repeated)
        if view.axes is None or not any(sub.stride == 0 for subs in view.axes[:-2] for sub in subs):
            continue
        axes, sizes = _common_batch(view.axes[:-2], repeated.shape, other.shape)
        if sizes is None:
            continue
        rows = other.shape[-2]
        if side and axes and not any(sub.stride for sub in axes[-1]):  # the repeats become further rows
            rows, axes, sizes = sizes[-1] * rows, axes[:-1], sizes[:-1]
        narrow = [subs if any(sub.stride for sub in subs) else () for subs in axes]
        once = x.view(View.of_axes(view.extent, (*narrow, *view.axes[-2:]), view.offset))
        regrouped = other.reshape((*sizes, rows, other.shape[-1]))
        result = regrouped.apply(Op.MATMUL, once) if side else once.apply(Op.MATMUL, regrouped)
        if result.count == u.count:
            return result.from_nodes_of(u).reshape(u.shape)
    return None


def _common_batch(batch: Axes, own: Shape, other: Shape) -> tuple[Axes, Shape | None]:
    """The batch axes, cut where repeats begin and end, and the other operand's size along each."""
    axes: list[tuple[Sub, ...]] = []
    sizes: list[dim.Dim] = []
    for subs, size, theirs in zip(batch, own, other):
        if all(sub.stride for sub in subs):
            axes, sizes = [*axes, subs], [*sizes, theirs]
        elif theirs == size:
            axes, sizes = axes + [(sub,) for sub in subs], sizes + [sub.length for sub in subs]
        else:
            return (), None
    return tuple(axes), tuple(sizes)
