"""Pools, found by index map, so that their spelling does not matter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Pad, Pool, Reduce, Window
from shapeopt.ir.dim import Shape, product
from shapeopt.ir.ops import FLOAT16, FLOAT32, FLOAT64, Op
from shapeopt.ir.tensor import DType
from shapeopt.ir.uop import Declined, UOp
from shapeopt.ir.view import Sub, View, lattice
from shapeopt.passes.match import scaled, traced
from shapeopt.passes.recognize.infinities import may_be_infinite
from shapeopt.passes.recognize.windows import Axis, Windows, frames, window_over, windows_in
from shapeopt.passes.simplify.joins import pad_into_window
from shapeopt.passes.stages import recognize

# For each kind of window, the element types that have a kernel, and from which opset.
KERNELS: dict[str, dict[DType, int]] = {
    "Max": {FLOAT32: 1, FLOAT16: 1, FLOAT64: 8, np.dtype(np.int8): 12, np.dtype(np.uint8): 12},
    "Min": {FLOAT32: 1, FLOAT16: 1, FLOAT64: 8},
    "Mean": {FLOAT32: 1, FLOAT16: 1},
    "Sum": {FLOAT32: 1},
}
FOLDS = {Op.MAX: "Max", Op.MIN: "Min", Op.ADD: "Sum", Op.SUM: "Sum"}
MOST_LANES = 4096


@recognize.rule(Op.REDUCE, Op.MAX, Op.MIN, outermost=True)
def recognize_max_pool(u: UOp) -> UOp | None:
    """The max or min over windows, as a reduction or a fold over slices. Misses a source that may hold -inf."""
    return _recognize(u, ("Max", "Min"))


@recognize.rule(Op.REDUCE, Op.ADD, Op.SUM, exact=False, outermost=True)
def recognize_average_pool(u: UOp) -> UOp | None:
    """The mean or sum over windows, as a reduction or a fold over slices. Misses weighted lanes."""
    return _recognize(u, ("Mean", "Sum"))


def _recognize(u: UOp, kinds: tuple[str, ...]) -> UOp | None:
    if not isinstance(u.arg, Reduce):
        return _from_fold(u)
    if u.arg.kind not in kinds or u.src[0].op is not Op.VIEW:
        return None
    x, view = traced(u.src[0])
    if view.axes is None:
        return None
    kept, taps = (
        [s for a, subs in enumerate(view.axes) if (a in u.arg.axes) is side for s in subs] for side in (False, True)
    )
    return _pool(u.arg.kind, x, view, kept, taps, u.shape, is_fold=False)


def _from_fold(u: UOp) -> UOp | None:
    lanes: list[UOp] = []
    left = [u]
    while left:
        node = left.pop()
        if FOLDS.get(node.op) == FOLDS[u.op] and len(lanes) + len(left) < MOST_LANES:
            left += node.src
        elif node.op is Op.VIEW and node.shape == u.shape:
            lanes.append(node)
        else:
            return None
    sources, views = zip(*map(traced, lanes))
    if len(set(sources)) > 1 or len({view.subs for view in views}) > 1:
        return None
    offsets = sorted((view.offset for view in views), key=dim.typical)
    if len(set(offsets)) < len(offsets):
        raise Declined("a lane is repeated")
    if (taps := lattice(offsets)) is None:
        raise Declined("a lane is missing")
    first: View = views[0]
    kept = first.subs if first.axes is None else [sub for axis in first.axes for sub in axis]
    view = View.of(first.extent, offsets[0], (*kept, *taps), (*u.shape, len(lanes)))
    return _pool(FOLDS[u.op], sources[0], view, kept, taps, u.shape, is_fold=True)


def _pool(
    kind: str, x: UOp, view: View, kept: Sequence[Sub], taps: Sequence[Sub], shape: Shape, *, is_fold: bool
) -> UOp | None:
    found = (windows_in(view, kept, taps, frame) for frame in frames(view, kept, taps, x.shape))
    windows = next((w for w in found if w and _is_pool(w, x, is_fold)), None)
    if windows is None:
        return None
    if x.arena.dialect.opset < KERNELS[kind].get(x.dtype, 99):
        raise Declined(f"there is no kernel for a {kind.lower()} pool of {x.dtype}")
    first = next(index for index, axis in enumerate(windows.axes) if not axis.is_untouched)
    sizes = tuple(axis.size for axis in windows.axes)
    if _is_same_unless_empty(x.shape, windows.axes, first):
        sizes = x.shape
    first = 2 if first > 2 and len(sizes) <= 5 and all(dim.at_most(1, size) for size in sizes[1:first]) else first
    batch = sizes[:first] if first == 2 and dim.at_most(1, sizes[1]) else (product(sizes[:first]), 1)
    axes = _spatial(windows.axes[first:])
    x, window = window_over(
        x.reshape((*batch, *(sizes[first:] if len(axes) == len(sizes[first:]) else (a.size for a in axes)))), axes
    )
    if set(window.dilations) != {1} and x.arena.dialect.opset < (10 if kind in ("Max", "Min") else 19):
        raise Declined("the model's opset has no dilated pool of this kind")
    result = windows.result_view(shape)
    return _apply(kind, x, window).view(View.of(result.extent, 0, result.subs, shape))


def _is_pool(windows: Windows, x: UOp, is_fold: bool) -> bool:
    """A plain reduction over part of an axis is a window too, but gains nothing from being called one."""
    sliding = [axis for axis in windows.axes if axis.kernel > 1 and axis.positions != 1]
    if len(sliding) != 1:
        return bool(sliding)
    is_native = tuple(axis.size for axis in windows.axes) == x.shape and all(a.is_untouched for a in windows.axes[:2])
    return is_fold or is_native or (sliding[0].stride, sliding[0].dilation) != (sliding[0].kernel, 1)


def _is_same_unless_empty(shape: Shape, axes: Sequence[Axis], first: int) -> bool:
    """[n, h] and [n, 2 * (h // 2)] have equal counts, so they differ only where there is nothing to pool."""
    return len(shape) == len(axes) and all(
        size == axis.size or (index >= first and axis.stride == axis.kernel and size // axis.kernel == axis.positions)
        for index, (size, axis) in enumerate(zip(shape, axes))
    )


def _spatial(axes: Sequence[Axis]) -> list[Axis]:
    """At most three axes: untouched neighbours count as one."""
    result: list[Axis] = []
    for axis in axes:
        if len(axes) > 3 and result and axis.is_untouched and result[-1].is_untouched:
            size = result.pop().size * axis.size
            axis = axis._replace(size=size, positions=size)
        result.append(axis)
    if len(result) > 3:
        raise Declined("a pool has at most three spatial axes")
    if not all(dim.at_most(1, axis.size) for axis in result if axis.is_untouched):
        raise Declined("an axis that would become spatial may be empty")
    return result


def _apply(kind: str, x: UOp, window: Window) -> UOp:
    if kind == "Min":
        is_padded = isinstance(x.arg, Pad) and x.src[1].uniform is not None
        negated = x.redo(x.src[0].apply(Op.NEG), x.constant(-x.src[1].uniform)) if is_padded else x.apply(Op.NEG)
        return _apply("Max", negated, window).apply(Op.NEG)
    pool = x.arena.make(Op.POOL, (x,), Pool("Max" if kind == "Max" else "Mean", window, whole=True))
    if kind != "Max":
        return scaled(pool, dim.typical(product(window.kernel))) if kind == "Sum" else pool
    pool = pad_into_window(pool) or pool
    if x.dtype.kind == "f" and may_be_infinite(pool.src[0]):
        raise Declined("the graph may fill a window with -inf, which MaxPool turns into a finite number")
    return pool


@recognize.rule(Op.POOL, exact=False, must_pay=True)
def merge_pools(u: UOp) -> UOp | None:
    """Pools of one kind along different axes are one, where their windows do not overlap."""
    inner, outer = u.src[0].arg, u.arg_as(Pool)
    if not isinstance(inner, Pool) or inner.kind != outer.kind or not (inner.whole and outer.whole):
        return None
    a, b = inner.window, outer.window
    if any(w.is_padded or w.kernel != w.strides or set(w.dilations) != {1} for w in (a, b)):
        return None
    kernel = tuple(m * n for m, n in zip(a.kernel, b.kernel))
    return u.arena.make(Op.POOL, u.src[0].src, replace(outer, window=replace(b, kernel=kernel, strides=kernel)), u.type)
