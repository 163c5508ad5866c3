"""Indexing that is a slice, or a lookup, in disguise."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from shapeopt.ir import dim, generate
from shapeopt.ir.args import Move, Node, Type
from shapeopt.ir.operators import op_type, opaque_type
from shapeopt.ir.ops import ELEMENTWISE, INT32, INT64, Op
from shapeopt.ir.steps import Cut, Reshape, Slice
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import UOp, concat, opaque
from shapeopt.ir.view import Sub, View
from shapeopt.passes.patterns.evaluation import constant_value
from shapeopt.passes.patterns.indices import (
    addresses,
    axis_of,
    coordinates,
    in_blocks,
    is_indexing,
    only_repeats,
    progression,
    repeated_axes,
    without_repeats,
)
from shapeopt.passes.patterns.match import folded, traced
from shapeopt.rewrite.cost import nbytes
from shapeopt.rewrite.stages import algebra, simplify

LARGEST_TABLE = 1 << 22


@simplify.rule(Op.MATMUL, since=12)
def one_hot_as_gather(u: UOp) -> UOp | None:
    """The product of `Cast(Equal(ids, 0..n))` with a matrix picks its rows. Other ids pick a row of zeros."""
    hot, table = u.src
    if hot.op is not Op.CAST or (equal := hot.src[0]).op is not Op.EQUAL:
        return None
    if table.op is not Op.CONST or table.rank != 2 or not isinstance(rows := table.shape[0], int):
        return None
    for ids, classes in (equal.src, equal.src[::-1]):
        is_ramp = classes.op is Op.CONST and classes.shape[-1:] == (rows,) and classes.count == rows
        is_column = ids.shape == (*hot.shape[:-1], 1) and ids.dtype in (INT32, INT64)
        if is_ramp and is_column and (classes.values == np.arange(rows)).all() and np.isfinite(table.values).all():
            padded = u.arena.derive(_with_zero_row, (table,), (rows + 1, table.shape[1]), key=_with_zero_row)
            return padded.gather(ids.reshape(ids.shape[:-1]).apply(Op.CLIP, -1, rows), axis=0)
    return None


def _with_zero_row(table: Array) -> Array:
    return np.pad(table, ((0, 1), (0, 0)))


@algebra.rule(*ELEMENTWISE - {Op.CAST}, must_pay=True)
def compute_in_table(u: UOp) -> UOp | None:
    """Elementwise work on rows looked up in a small table is done once, on the table."""
    lookups = [x for x in u.src if not x.is_constant]
    if not lookups or not all(x.op is Op.GATHER and x.attrs["axis"] == 0 and x.shape == u.shape for x in lookups):
        return None
    table, indices = lookups[0].src
    if not all(x.src[0].op is Op.CONST and x.src[0].shape == table.shape and x.src[1] is indices for x in lookups):
        return None
    if nbytes(table) > LARGEST_TABLE or any(x.rank >= table.rank for x in u.src if x.is_constant):
        return None
    mapped = constant_value(u.redo(*(x if x.is_constant else x.src[0] for x in u.src)))
    return mapped and lookups[0].redo(mapped, indices)


@simplify.rule(Op.GATHER, must_pay=True)
def merge_gathers(u: UOp) -> UOp | None:
    """Picking among what a Gather picked is picking among its indices."""
    inner, picks = u.src
    if inner.op is not Op.GATHER:
        return None
    (x, indices), axis = inner.src, u.attrs["axis"] - inner.attrs["axis"]
    return inner.redo(x, folded(indices.gather(picks, axis=axis))) if 0 <= axis < indices.rank else None


@simplify.rule(Op.VIEW, must_pay=True)
def gather_only_what_is_read(u: UOp) -> UOp | None:
    """A slice of what was gathered is a gather by that slice of the index."""
    if not (listed := _listed_axes(picked := u.src[0])) or not (steps := u.arg_as(Move).steps):
        return None
    (data, index), (first, *rest) = picked.src, steps
    if not isinstance(first, Slice) or first.source != picked.shape or 0 in first.shape:
        return None
    if not all(cut.axis in listed and index.shape[listed[cut.axis]] == picked.shape[cut.axis] for cut in first.cuts):
        return None
    cutting = Slice(index.shape, tuple(cut._replace(axis=listed[cut.axis]) for cut in first.cuts))
    part = folded(index.step(cutting))
    return reduce(UOp.step, rest, _gathered_like(picked, data, part, first.shape))


def _listed_axes(u: UOp) -> dict[int, int]:
    """The axes of a gather that only its index decides, and which of the index's each one is."""
    if (u.op is not Op.GATHER and opaque_type(u) not in ("GatherElements", "GatherND")) or not is_indexing(u):
        return {}
    if u.op is Op.GATHER:
        return {u.attrs["axis"] + axis: axis for axis in range(u.src[1].rank)}
    if opaque_type(u) == "GatherElements":
        return {axis_of(u): axis_of(u)} if u.src[1].rank == u.rank else {}
    (data, index), batch = u.src, u.arg_as(Node).given.get("batch_dims", 0)
    return {axis: axis for axis in range(batch, index.rank - 1)} if data.shape[:batch] == index.shape[:batch] else {}


def _gathered_like(u: UOp, data: UOp, index: UOp, shape: dim.Shape) -> UOp:
    if u.op is Op.GATHER:
        return u.redo(data, index)
    return u.arena.node(replace(u.arg_as(Node), outputs=(Type(u.dtype, shape),)), (data, index))[0]


@simplify.rule(Op.GATHER, "GatherElements", "GatherND", must_pay=True)
def index_as_view(u: UOp) -> UOp | None:
    """Gathering at indices that step evenly, as Ranges and their sums, Expands and Concats do, only moves data."""
    data, index = u.src
    if not is_indexing(u) or (u.op is Op.GATHER and _is_meant_as_gather(data, index)) or not (walks := coordinates(u)):
        return None
    if view := addresses(walks, data.shape):
        return data.view(view) if generate.cheapest(view, data.shape, u.arena.dialect) is not None else None
    return None if u.op is Op.GATHER else _box(data, walks)


def _is_meant_as_gather(data: UOp, index: UOp) -> bool:
    """A constant index is `gather_as_view`'s. After a Transpose, a Slice would be joined with it into a slow one."""
    return index.op is Op.CONST or (isinstance(data.arg, Move) and not data.arg.view.is_reshape)


def _box(data: UOp, walks: list[View]) -> UOp | None:
    """The Slice for coordinates that fill a box in order, though it is not known that the data reach so far."""
    lengths = tuple(dim.product(sub.length for sub in walk.subs if sub.stride) for walk in walks)
    view = addresses([replace(walk, offset=0) for walk in walks], lengths)
    if not view or not view.is_reshape or not all(dim.at_most(0, walk.offset) for walk in walks):
        return None
    cuts = (Cut(axis, walk.offset, walk.offset + size) for axis, (walk, size) in enumerate(zip(walks, lengths)))
    box = data.step(Slice(data.shape, tuple(cuts)))
    # An index past the end is an error, unless the box is empty. So the Slice is cut short only then.
    short = [axis for axis, size in enumerate(lengths) if box.shape[axis] != size]
    is_whole = all(dim.at_most(1, size) for axis, size in enumerate(lengths) if short not in ([], [axis]))
    return box.step(Reshape(lengths if is_whole else box.shape, view.shape))


@simplify.rule(Op.GATHER)
def gather_runs_whole(u: UOp) -> UOp | None:
    """Overlapping windows along the last axis, as `unfold` is exported, are gathered in blocks and not one by one."""
    (data, index), axis = u.src, u.attrs["axis"]
    if dim.product(data.shape[axis + 1 :]) != 1 or not is_indexing(u) or not (walk := progression(index)):
        return None
    *outer, last = walk.subs or (Sub(1, 1),)
    steps = dim.static((walk.offset, *(sub.stride for sub in outer), last.length))
    if not outer or not steps or last.stride != 1 or min(steps) < 0:
        return None
    return in_blocks(data, axis, walk, block) if (block := math.gcd(*steps)) >= generate.SHORTEST_BLOCK else None


@simplify.rule("GatherElements", must_pay=True)
def gather_before_repeating(u: UOp) -> UOp | None:
    """Data that are expanded to match their index, as for each point's neighbours, are read where they lie."""
    if not is_indexing(u) or u.src[1].rank != u.src[0].rank:
        return None
    (data, index), axis = u.src, axis_of(u)
    for other in (axis - 1, axis + 1):
        if 0 <= other < u.rank and data.shape[other] != 1 and data.op is not Op.CONST and only_repeats(data, other):
            shape = list(index.shape)
            shape[axis], shape[other] = shape[axis] * shape[other], 1
            picks = index.view(View.identity(tuple(shape)), compose=True)
            return _gathered_like(u, without_repeats(data, [other]), picks, picks.shape).reshape(u.shape)
    return None


@simplify.rule("GatherElements", must_pay=True)
def gather_whole_rows(u: UOp) -> UOp | None:
    """An index that only repeats along the last axes picks whole rows, and is never expanded."""
    if not is_indexing(u) or u.src[1].rank != u.src[0].rank:
        return None
    (data, index), axis, repeated = u.src, axis_of(u), repeated_axes(u)
    row = range(axis + 1, u.rank)
    if not set(row) <= set(repeated):
        return None
    if dim.product(u.shape[axis + 1 :]) == 1:
        return _columns_as_rows(u, [each for each in repeated if each < axis])
    if len(repeated) == u.rank - 1 and _has_elements_at_each(data, axis):
        return data.gather(without_repeats(index, repeated).reshape((u.shape[axis],)), axis)
    listed = (*u.shape[: axis + 1], 1)
    picks = without_repeats(index, row).reshape(listed[:-1])  # arithmetic is slow where the last axis has length 1
    picks = _from_start(picks if picks.dtype == INT64 else picks.cast(INT64), data.shape[axis]).reshape(listed)
    if not axis:
        return opaque("GatherND", (data, picks), u.type)
    if listed[:axis] == data.shape[:axis] and u.arena.dialect.opset >= 12:
        return opaque("GatherND", (data, picks), u.type, batch_dims=axis)
    # The index may be for fewer samples than the data have.
    ramps = (u.arena.ramp(size).reshape((size, *[1] * (axis + 1 - a))) for a, size in enumerate(listed[:axis]))
    return opaque("GatherND", (data, concat([*(ramp.expand(listed) for ramp in ramps), picks], axis + 1)), u.type)


def _columns_as_rows(u: UOp, repeated: list[int]) -> UOp | None:
    """With the channels first, Transposes pay if there are more picks than columns, as for each point's neighbours."""
    (data, index), axis = u.src, axis_of(u)
    channels = [each for each in repeated if dim.at_most(2 * generate.SHORTEST_BLOCK, u.shape[each])]
    if not channels or not dim.at_most(2 * data.shape[axis], u.shape[axis]):
        return None
    order = sorted(range(u.rank), key=channels.__contains__)
    wide = without_repeats(index, channels).transpose(order).expand(tuple(u.shape[each] for each in order))
    swapped = opaque("GatherElements", (data.transpose(order), wide), Type(u.dtype, wide.shape), axis=order.index(axis))
    rows = gather_whole_rows(swapped)
    return rows and rows.transpose(np.argsort(order).tolist())


def _has_elements_at_each(data: UOp, axis: int) -> bool:
    """Only a Gather checks the indices of an empty result."""
    return all(dim.at_most(1, size) for each, size in enumerate(data.shape) if each != axis)


def _from_start(index: UOp, size: dim.Dim) -> UOp:
    """OpenCV's GatherND takes no negative index."""
    source = traced(index)[0]
    is_order = source.op is Op.PICK and source.arg == 1 and op_type(source.src[0]) == "TopK"
    if is_order or op_type(source) in ("ArgMax", "ArgMin", "NonZero"):
        return index
    return folded(index.apply(Op.LESS, 0).apply(Op.WHERE, index + index.arena.sizes([size], ()), index))


@simplify.rule("GatherND")
def gather_along_one_axis(u: UOp) -> UOp | None:
    """A GatherND with one coordinate, as `x[i]` is exported, is a Gather."""
    if not is_indexing(u) or u.src[1].shape[-1:] != (1,):
        return None
    (data, index), axis = u.src, u.arg_as(Node).given.get("batch_dims", 0)
    is_one_sample = set(data.shape[:axis] + index.shape[:axis]) <= {1}
    return (
        data.gather(index.reshape(index.shape[axis:-1]), axis)
        if is_one_sample and _has_elements_at_each(data, axis)
        else None
    )
