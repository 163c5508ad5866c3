"""Pools, found by index map, so that their spelling does not matter."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Pad, Pool, Reduce, Type, Window
from shapeopt.ir.dim import Dim, Shape, product
from shapeopt.ir.ops import FLOAT16, FLOAT32, FLOAT64, Op
from shapeopt.ir.tensor import DType
from shapeopt.ir.uop import Declined, UOp
from shapeopt.ir.view import Sub, View, lattice, strides_of
from shapeopt.passes.patterns.match import scaled, traced
from shapeopt.passes.patterns.maxima import require_poolable_values
from shapeopt.passes.recognize.windows import Axis, Walk, Windows, regrouped, window_over
from shapeopt.passes.simplify.pads import pad_into_window
from shapeopt.rewrite.facts import local_facts
from shapeopt.rewrite.stages import recognize

# For each kind of window, the element types that have a kernel, and from which opset.
KERNELS: dict[str, dict[DType, int]] = {
    "Max": {FLOAT32: 1, FLOAT16: 1, FLOAT64: 8, np.dtype(np.int8): 12, np.dtype(np.uint8): 12},
    "Min": {FLOAT32: 1, FLOAT16: 1, FLOAT64: 8},
    "Mean": {FLOAT32: 1, FLOAT16: 1},
    "Sum": {FLOAT32: 1},
}
FOLDS = {Op.MAX: "Max", Op.MIN: "Min", Op.ADD: "Sum", Op.SUM: "Sum"}
MOST_LANES = 4096
MOST_SPATIAL = 3


@recognize.rule(Op.REDUCE, Op.MAX, Op.MIN, outermost=True)
def recognize_max_pool(u: UOp) -> UOp | None:
    """The max or min over windows, as a reduction or a fold over slices. Misses a source that may hold -inf.

    With `--exact` that is any float that is not just picked from integers and constants.
    """
    return _recognize(u, ("Max", "Min"))


@recognize.rule(Op.REDUCE, Op.ADD, Op.SUM, exact=False, outermost=True)
def recognize_average_pool(u: UOp) -> UOp | None:
    """The mean or sum over windows, as a reduction or a fold over slices. Misses weighted lanes."""
    return _recognize(u, ("Mean", "Sum"))


def _recognize(u: UOp, kinds: tuple[str, ...]) -> UOp | None:
    if not isinstance(u.arg, Reduce):
        # The fold may go on with something else, such as a bias or a residual.
        return _from_fold(u) or u.redo(*((FOLDS.get(x.op) == FOLDS[u.op] and _from_fold(x)) or x for x in u.src))
    kind, source = u.arg.kind, u.src[0]
    if kind not in kinds:
        return None
    if source.op is Op.CONCAT and u.arg.axes == (source.attrs["axis"],):
        is_stack = all(lane.shape[u.arg.axes[0]] == 1 for lane in source.src)
        return _from_lanes(kind, source.src, u.shape) if is_stack else None
    x, view = traced(source)
    walk = None if x is source else Walk.of(view, u.arg.axes)
    return walk and _pool(kind, x, walk.forwards(), u.shape, lanes=0)


def _from_fold(u: UOp) -> UOp | None:
    lanes: list[UOp] = []
    left = [u]
    while left:
        node = left.pop()
        if FOLDS.get(node.op) == FOLDS[u.op] and len(lanes) + len(left) < MOST_LANES:
            left += node.src
        elif node.op is Op.VIEW and (not lanes or traced(node)[0] is traced(lanes[0])[0]):
            lanes.append(node)
        else:
            return None
    broadcasts = any(lane.shape != u.shape for lane in lanes)
    return None if broadcasts else _from_lanes(FOLDS[u.op], lanes, u.shape)


def _from_lanes(kind: str, lanes: Sequence[UOp], shape: Shape) -> UOp | None:
    """Each lane holds one tap of every window.

    They have `shape` whenever the model runs, though their sizes may be written otherwise: a Concat of `x[0::2]` and
    `x[1::2]` fails unless the length is even.
    """
    if not all(lane.op is Op.VIEW for lane in lanes):
        return None
    sources, views = zip(*map(traced, lanes))
    if len(set(sources)) > 1 or len(set(map(_stepping, views))) > 1:
        return None
    x, last = sources[0], max(views, key=lambda view: dim.generic(view.offset))  # the shortest: every tap fits it
    offsets = sorted((_unclamped_offset(view, x.shape) for view in views), key=dim.generic)
    if len(set(offsets)) < len(offsets):
        raise Declined("a lane is repeated")
    if (taps := lattice(offsets)) is None:
        raise Declined("a lane is missing")
    walk = Walk(last.extent, offsets[0], _kept(last), taps)
    if all(view.shape == shape for view in views):
        return _pool(kind, x, walk, shape, len(lanes))
    own = {view.shape: Walk(view.extent, view.offset, _kept(view), ()).windows(x.shape) for view in views}
    alike = list(filter(None, (own.get(shape), *own.values())))
    return _pool(kind, x, walk, shape, len(lanes), alike) if own.get(shape) else None


def _unclamped_offset(view: View, source: Shape) -> Dim:
    """`x[1:]` starts at `min(1, size)`, which is 1 unless there is nothing to read."""
    if isinstance(view.offset, int) or not (placed := view.index_map(source)):
        return view.offset
    numbers = map(dim.generic, placed.offsets)
    starts = (n if start == dim.minimum(n, size) else start for n, start, size in zip(numbers, placed.offsets, source))
    return dim.total(start * stride for start, stride in zip(starts, strides_of(source)))


def _kept(view: View) -> Sequence[Sub]:
    return view.subs if view.axes is None else [sub for axis in view.axes for sub in axis]


def _stepping(view: View) -> Hashable:
    """Two views of equal shapes that agree in this differ only in their offsets."""
    return view.subs if view.axes is None else tuple(tuple(s.stride for s in a) + a[1:] for a in view.axes)


def _pool(kind: str, x: UOp, walk: Walk, shape: Shape, lanes: int, alike: Sequence[Windows] = ()) -> UOp | None:
    """`lanes` is 0 for a reduction. `alike` has the positions in other terms, and first in those of `shape`."""
    found = map(walk.windows, [x.shape] if alike else walk.frames(x.shape))
    windows = next((w for w in found if w and _is_pool(w, x, lanes > 0)), None)
    if windows is None:
        return None
    alike = alike or [windows]
    for axis, *others in zip(windows.axes, *(each.axes for each in alike)):
        if axis.slides and not (axis.is_tiled or any(other.has_position for other in others)):
            raise Declined("the image may be smaller than the window, where a pool would still give a value")
    if x.arena.dialect.opset < KERNELS[kind].get(x.dtype, 99):
        raise Declined(f"there is no kernel for a {kind.lower()} pool of {x.dtype}")
    if kind == "Sum" and local_facts(x).counted and math.prod(axis.kernel for axis in windows.axes).bit_count() > 1:
        raise Declined("a mean times its length would not give whole sums exactly")
    framed = x if _is_same_unless_empty(x.shape, windows.axes) else x.reshape([axis.size for axis in windows.axes])
    groups = _image_axes(windows.axes)
    if len(groups) == 3 and x.arena.dialect.only_2d_pools:
        groups.insert(2, [])
    image, window = window_over(regrouped(framed, groups), [_joined(windows.axes, group) for group in groups[2:]])
    if set(window.dilations) != {1} and x.arena.dialect.opset < (10 if kind in ("Max", "Min") else 19):
        raise Declined("the model's opset has no dilated pool of this kind")
    order = alike[0].transposed([axis for group in groups for axis in group]).result_view(shape)
    positions = tuple(product(alike[0].axes[axis].positions for axis in group) for group in groups[2:])
    result = _apply(kind, image, window, positions).view(order)
    copies = not all(axis.is_tiled for axis in windows.axes)
    if not (lanes or copies) and sum(axis.slides for axis in windows.axes) == 1 and kind in ("Sum", "Min"):
        return None  # more operators than the Reshape and the reduction
    return result


def _is_pool(windows: Windows, x: UOp, is_fold: bool) -> bool:
    """A plain reduction over part of an axis is a window too, but gains nothing from being called one."""
    sliding = [axis for axis in windows.axes if axis.slides]
    if len(sliding) != 1:
        return bool(sliding)
    is_native = tuple(axis.size for axis in windows.axes) == x.shape and all(a.is_untouched for a in windows.axes[:2])
    return is_fold or is_native or (sliding[0].stride, sliding[0].dilation) != (sliding[0].kernel, 1)


def _is_same_unless_empty(shape: Shape, axes: Sequence[Axis]) -> bool:
    """[n, h] and [n, 2 * (h // 2)] have equal counts, so they differ only where there is nothing to pool."""
    return len(shape) == len(axes) and all(
        size == axis.size or (axis.stride == axis.kernel and size // axis.kernel == axis.positions)
        for size, axis in zip(shape, axes)
    )


def _image_axes(axes: Sequence[Axis]) -> list[list[int]]:
    """Share the axes out among a batch, channels and at most three spatial axes; in their own order if that can be."""
    touched = [index for index, axis in enumerate(axes) if not axis.is_untouched]
    if len(touched) > MOST_SPATIAL:
        raise Declined("a pool has at most three spatial axes")
    first = touched[0]
    if first >= 2 and len(axes) <= 2 + MOST_SPATIAL and not any(axis.may_be_empty for axis in axes[1:]):
        return [[index] for index in range(len(axes))]
    spatial = [[index] for index in range(first, len(axes)) if axes[index].size != 1]
    if len(spatial) > MOST_SPATIAL:  # untouched neighbours count as one
        runs = itertools.groupby(range(first, len(axes)), lambda index: index if index in touched else None)
        spatial = [list(run) for _, run in runs]
    if len(spatial) > MOST_SPATIAL or any(axis.may_be_empty for axis in axes[first:]):
        spatial = [[index] for index in touched]
    leading = [index for index in range(len(axes)) if not any(index in group for group in spatial)]
    has_channels = len(leading) == 2 and not axes[leading[1]].may_be_empty  # only the batch may be empty
    return [leading[:1], leading[1:], *spatial] if has_channels else [leading, [], *spatial]


def _joined(axes: Sequence[Axis], group: Sequence[int]) -> Axis:
    size = product(axes[index].size for index in group)
    return axes[group[0]] if len(group) == 1 else Axis(size, 0, size, stride=1, kernel=1, dilation=1)


def _apply(kind: str, x: UOp, window: Window, positions: Shape) -> UOp:
    if kind == "Min":
        is_padded = isinstance(x.arg, Pad) and x.src[1].uniform is not None
        negated = x.redo(-x.src[0], x.constant(-x.src[1].uniform)) if is_padded else -x
        return -_apply("Max", negated, window, positions)
    arg = Pool("Max" if kind == "Max" else "Mean", window, whole=True)
    pool = x.arena.make(Op.POOL, (x,), arg, Type(x.dtype, x.shape[:2] + positions))
    if kind != "Max":
        return scaled(pool, math.prod(window.kernel)) if kind == "Sum" else pool
    pool = pad_into_window(pool) or pool
    require_poolable_values(pool.src[0])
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
    if outer.kind == "Max":
        require_poolable_values(u.src[0].src[0])
    kernel = tuple(m * n for m, n in zip(a.kernel, b.kernel))
    return u.arena.make(Op.POOL, u.src[0].src, replace(outer, window=replace(b, kernel=kernel, strides=kernel)), u.type)
