"""Concat and Pad: those that join or add nothing, those that repeat, and those that are only partly read."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Move, Pad, Pool, Window
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.ir.view import Sub, View, fits, lattice, strides_of
from shapeopt.passes.match import traced
from shapeopt.passes.stages import fold, simplify


@fold.rule(Op.CONCAT, Op.PAD)
def drop_empty_joins(u: UOp) -> UOp | None:
    """An empty operand adds nothing to a Concat; a Concat of one value, or a Pad of no width, is that value."""
    if isinstance(u.arg, Pad):
        return None if u.arg.axes else u.src[0]
    parts = [x for x in u.src if x.shape[u.attrs["axis"]] != 0] or [u.src[0]]
    return parts[0] if len(parts) == 1 else u.redo(*parts)


@simplify.rule(Op.CONCAT, must_pay=True, outermost=True)
def merge_concats(u: UOp) -> UOp | None:
    """A Concat of Concats along the same axis is one."""
    parts: list[UOp] = []
    left = list(reversed(u.src))
    while left and len(parts) < 4096:
        part = left.pop()
        if part.op is Op.CONCAT and part.arg == u.arg:
            left += reversed(part.src)
        else:
            parts.append(part)
    return None if left else u.redo(*parts)


@simplify.rule(Op.CONCAT, must_pay=True)
def concat_as_view(u: UOp) -> UOp | None:
    """Equal views of one source, evenly spaced and joined, are one view: an `unfold`, or a Split undone."""
    if all(part.op is not Op.VIEW for part in u.src):
        return None
    axis, (sources, views) = u.attrs["axis"], zip(*map(traced, u.src))
    first: View = views[0]
    if len(set(sources)) > 1 or first.axes is None:
        return None
    if len({(view.subs, view.shape) for view in views}) == 1 and (spacing := lattice([v.offset for v in views])):
        joined = (*spacing, *first.axes[axis])
    elif stride := _continued_stride(views, axis):
        joined = (Sub(u.shape[axis], stride),)
    else:
        return None
    axes = (*first.axes[:axis], joined, *first.axes[axis + 1 :])
    source: UOp = sources[0]
    return source.view(View.of_axes(first.extent, axes, first.offset))


def _continued_stride(views: tuple[View, ...], axis: int) -> dim.Dim | None:
    """The stride along `axis`, if each view goes on where the one before ends."""
    grouped = [view.axes for view in views if view.axes is not None]
    strides = {sub.stride for axes in grouped for sub in axes[axis]}
    if len(grouped) < len(views) or len(strides) != 1 or len({axes[:axis] + axes[axis + 1 :] for axes in grouped}) > 1:
        return None
    (stride,) = strides
    ends_meet = all(a.offset + a.shape[axis] * stride == b.offset for a, b in itertools.pairwise(views))
    return stride if ends_meet and all(len(axes[axis]) <= 1 for axes in grouped) else None


@simplify.rule(Op.VIEW)
def read_one_part(u: UOp) -> UOp | None:
    """A view that reads only one operand of a Concat reads that operand."""
    whole, view = u.src[0], u.arg_as(Move).view
    if whole.op is not Op.CONCAT or view.covers or not (placed := view.index_map(whole.shape)):
        return None
    axis, offsets = whole.attrs["axis"], list(placed.offsets)
    for part in whole.src:
        if fits(offsets[axis], placed.on(axis), part.shape[axis]):
            strides = strides_of(part.shape)
            offset = dim.total(start * stride for start, stride in zip(offsets, strides))
            return part.view(View.of(part.count, offset, placed.subs(strides), view.shape))
        offsets[axis] -= part.shape[axis]
    return None


@simplify.rule(Op.PAD)
def merge_pads(u: UOp) -> UOp | None:
    """Two Pads with the same constant are one."""
    inner, outer = u.src[0].arg, u.arg_as(Pad)
    if not isinstance(inner, Pad) or {inner.mode, outer.mode} != {"constant"} or u.src[0].src[1] is not u.src[1]:
        return None
    before, after = (
        tuple(a + b for a, b in zip(*side)) for side in ((inner.before, outer.before), (inner.after, outer.after))
    )
    return u.arena.make(Op.PAD, u.src[0].src, Pad(before, after))


@simplify.rule(Op.CONV, Op.POOL)
def pad_into_window(u: UOp) -> UOp | None:
    """Zeros around a Conv's or an AveragePool's input, or -inf around a MaxPool's, become its own padding."""
    padded, arg = u.src[0], u.arg
    assert isinstance(arg, Conv | Pool)
    if not isinstance(pad := padded.arg, Pad) or pad.mode != "constant" or min(pad.axes, default=0) < 2:
        return None
    window, before, after = arg.window, dim.static(pad.before[2:]), dim.static(pad.after[2:])
    if before is None or after is None or window.auto_pad or padded.src[1].uniform != _blank(u):
        return None
    window = replace(window, before=_added(before, window.before), after=_added(after, window.after))
    if isinstance(arg, Pool):
        _require_poolable(arg, window)
        arg = replace(arg, counts_pads=arg.kind == "Mean")
    return u.arena.make(u.op, (padded.src[0], *u.src[1:]), replace(arg, window=window), u.type)


def _added(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(sum, zip(a, b)))


def _blank(u: UOp) -> float:
    """The value that a window's own padding acts as."""
    if not isinstance(u.arg, Pool) or u.arg.kind == "Mean":
        return 0
    return -np.inf if u.dtype.kind == "f" else np.iinfo(u.dtype).min


def _require_poolable(pool: Pool, window: Window) -> None:
    if pool.kind == "Mean" and pool.window.is_padded and not pool.counts_pads:
        raise Declined("the pool's own padding does not count in its divisor, and the Pad's does")
    for kernel, dilation, before, after in zip(window.kernel, window.dilations, window.before, window.after):
        if max(before, after) >= (kernel if dilation == 1 else 1):
            raise Declined("a window could hold nothing but padding")
