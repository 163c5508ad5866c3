"""What is known of an index tensor: that it steps evenly, or that it only repeats along some axes.

A tensor that steps evenly is a View of the whole numbers, so it composes with the views that it passes through.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Move, Node, Ramp
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.operators import opaque_type
from shapeopt.ir.ops import INT64, Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import Arena, UOp
from shapeopt.ir.view import Sub, View, fits, lattice, merged, strides_of
from shapeopt.passes.patterns.match import FURTHEST

BY_ELEMENTS = ("GatherElements", "ScatterElements")


def axis_of(u: UOp) -> int:
    """Of a GatherElements or a ScatterElements."""
    return int(u.arg_as(Node).given.get("axis", 0) % u.rank)


def reduction_of(scatter: UOp) -> str:
    return str(scatter.arg_as(Node).given.get("reduction", "none"))


def is_indexing(u: UOp) -> bool:
    """Whether a gather or a scatter has to run, with operands of known ranks."""
    return not u.is_constant and all(x.is_typed and 0 not in x.shape for x in (u, *u.src)) and u.src[0].rank > 0


def progression(u: UOp, depth: int = FURTHEST) -> View | None:
    """The integer tensor `u` as a View of the whole numbers, if it is one."""
    if isinstance(u.arg, Ramp):
        return _walk(u.arg.start, [Sub(u.arg.length, u.arg.step)], u.shape)
    if u.op is Op.CONST and u.count != 0:
        return _of_values(u.values)
    if u.op is Op.SIZES and u.count == 1 and u.dims:
        return _walk(u.dims[0], (), u.shape)
    if not depth or u.op not in (Op.VIEW, Op.EXPAND, Op.CAST, Op.ADD, Op.SUB, Op.MUL):
        return None
    if any(x.dtype.kind != "i" for x in u.src) or (u.op is not Op.VIEW and u.dtype != INT64):
        return None  # narrower integers may wrap around
    given = [found for x in u.src if (found := progression(x, depth - 1))]
    if len(given) < len(u.src):
        return None
    if isinstance(u.arg, Move):
        return given[0].then(u.arg.view)
    if not all(old in (1, new) for x in u.src for old, new in zip(reversed(x.shape), reversed(u.shape))):
        return None
    a, b = (each.then(View.expand(each.shape, u.shape)) for each in (given[0], given[-1]))
    if not a or not b or len(given) == 1:
        return a
    if u.op is not Op.MUL:
        return _sum(a, _scaled(b, 1 if u.op is Op.ADD else -1))
    return next((_scaled(x, by.offset) for x, by in ((a, b), (b, a)) if not any(s.stride for s in by.subs)), None)


def _walk(start: Dim, subs: Sequence[Sub], shape: Shape) -> View:
    return View(dim.LARGEST, start, merged(subs), shape)


def _of_values(values: Array) -> View | None:
    flat = values.reshape(-1).tolist()
    return None if (subs := lattice(flat)) is None else _walk(flat[0], subs, values.shape)


def _scaled(walk: View, factor: Dim) -> View:
    return _walk(walk.offset * factor, [Sub(length, stride * factor) for length, stride in walk.subs], walk.shape)


def _sum(a: View | None, b: View) -> View | None:
    """The sub-axes of each are cut where one of the other's ends."""
    if a is None:
        return None
    sides, subs = (list(a.subs), list(b.subs)), list[Sub]()
    while all(sides):
        short, long = sides if dim.divide(sides[1][-1].length, sides[0][-1].length) else sides[::-1]
        inner, whole = short.pop(), long.pop()
        if not (rest := dim.divide(whole.length, inner.length)):
            return None
        long += merged([Sub(rest, whole.stride * inner.length)])
        subs.insert(0, Sub(inner.length, inner.stride + whole.stride))
    return None if any(sides) else _walk(a.offset + b.offset, subs, a.shape)


def _counting(shape: Shape, axis: int) -> View:
    return _walk(0, [Sub(size, int(each == axis)) for each, size in enumerate(shape)], shape)


def _columns(index: UOp) -> list[View | None]:
    """Each coordinate of the tuples along the last axis."""
    if index.op is Op.CONST:
        return [_of_values(column) for column in np.moveaxis(index.values, -1, 0)]
    return [progression(x) if x.shape == (*index.shape[:-1], 1) else None for x in index.parts(index.rank - 1)]


def coordinates(u: UOp) -> list[View] | None:
    """For each axis of the data, the index of each element that a gather reads or that a scatter writes."""
    (data, index), before = u.src[:2], 0
    if u.op is Op.GATHER:
        first = before = u.attrs["axis"]
        given, listed = [progression(index)], index.shape
    elif opaque_type(u) in BY_ELEMENTS:
        first, given, listed = axis_of(u), [progression(index)], index.shape
    else:
        first, given, listed = u.arg_as(Node).given.get("batch_dims", 0), _columns(index), index.shape[:-1]
    end = first + len(given)
    if not all(given) or end > data.rank:
        return None
    after = () if opaque_type(u) in BY_ELEMENTS else data.shape[end:]
    shape = (*data.shape[:before], *listed, *after)
    if shape != (u.src[2] if len(u.src) > 2 else u).shape or len(shape) < first + data.rank - end:
        return None
    outer, inner = Sub(dim.product(shape[:before]), 0), Sub(dim.product(after), 0)
    return [
        *(_counting(shape, axis) for axis in range(first)),
        *(_walk(walk.offset, (outer, *walk.subs, inner), shape) for walk in given if walk),
        *(_counting(shape, len(shape) - data.rank + axis) for axis in range(end, data.rank)),
    ]


def addresses(walks: Sequence[View], shape: Shape) -> View | None:
    """The view of a tensor of `shape` that has these coordinates, if they provably lie inside it."""
    inside = []
    for walk, size, stride in zip(walks, shape, strides_of(shape)):
        start = next((at for at in (walk.offset, walk.offset + size) if fits(at, walk.subs, size)), None)
        if start is None:
            return None
        inside.append(_scaled(replace(walk, offset=start), stride))
    flat = reduce(_sum, inside[1:], inside[0] if inside else None)
    return flat and View.of(dim.product(shape), flat.offset, flat.subs, flat.shape)


def in_blocks(data: UOp, axis: int, walk: View, block: int) -> UOp:
    """The Gather at `walk`, which ends in runs of `block` neighbours that start at multiples of that."""
    before, blocks, after = data.shape[:axis], data.shape[axis] // block, data.shape[axis + 1 :]
    rows = data.narrow(axis, 0, blocks * block).reshape((*before, blocks, block, *after))
    *outer, last = walk.subs
    subs = (*(Sub(length, stride // block) for length, stride in outer), Sub(last.length // block, 1))
    index = numbered(data.arena, subs, walk.offset // block)
    return rows.gather(index, axis).reshape((*before, *walk.shape, *after))


def numbered(arena: Arena, subs: Sequence[Sub], start: Dim = 0) -> UOp:
    """The index tensor that takes these steps, with an axis for each."""
    index = arena.sizes([start], ())
    for axis, (length, stride) in enumerate(subs):
        index = index + (arena.ramp(length) * arena.sizes([stride], ())).reshape((length, *[1] * len(subs[axis + 1 :])))
    return index


def repeated_axes(u: UOp) -> list[int]:
    """Those along which a GatherElements or a ScatterElements takes all of its data at one index."""
    data, index = u.src[:2]
    whole = (axis for axis, size in enumerate(index.shape) if axis != axis_of(u) and size == data.shape[axis])
    return [axis for axis in whole if index.shape[axis] == 1 or only_repeats(index, axis)]


def only_repeats(index: UOp, axis: int) -> bool:
    if isinstance(index.arg, Move):
        return bool((axes := index.arg.view.axes) and not any(sub.stride for sub in axes[axis]))
    if index.op is Op.EXPAND:
        return ((1,) * index.rank + index.src[0].shape)[axis - index.rank] == 1
    return index.op is Op.CONST and bool((index.values == index.values.take([0], axis)).all())


def without_repeats(index: UOp, axes: Sequence[int]) -> UOp:
    """`index` with length 1 along some of its repeated axes."""
    if index.op is Op.EXPAND:
        return index.src[0].expand(tuple(1 if axis in axes else size for axis, size in enumerate(index.shape)))
    if isinstance(index.arg, Move) and (subs := (view := index.arg.view).axes):
        kept = [() if axis in axes else each for axis, each in enumerate(subs)]
        return index.src[0].view(View.of_axes(view.extent, kept, view.offset))
    return index.view(View.windows(index.shape, dict.fromkeys(axes, (0, ((),)))))
