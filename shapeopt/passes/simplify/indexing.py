"""Indexing that is a slice, or a lookup, in disguise."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from shapeopt.ir import dim, generate
from shapeopt.ir.args import Move, Node
from shapeopt.ir.operators import op_type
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
    """A slice of what a Gather picked by a constant list is a Gather by that slice of the list."""
    if (picked := u.src[0]).op is not Op.GATHER or not (steps := u.arg_as(Move).steps):
        return None
    first, *rest = steps
    if not isinstance(first, Slice) or first.source != picked.shape:
        return None
    (x, indices), (cut, *other_cuts) = picked.src, first.cuts
    if indices.op is not Op.CONST or indices.rank != 1 or cut.axis != picked.attrs["axis"] or other_cuts:
        return None
    part = Slice(indices.shape, (cut._replace(axis=0),)).view
    return reduce(UOp.step, rest, picked.redo(x, indices.view(part))) if part.is_static else None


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
def gather_whole_rows(u: UOp) -> UOp | None:
    """An index that only repeats along the last axes picks whole rows, and is never expanded."""
    if not is_indexing(u) or u.src[1].rank != u.src[0].rank:
        return None
    (data, index), axis, repeated = u.src, axis_of(u), repeated_axes(u)
    row = range(axis + 1, u.rank)
    if not set(row) <= set(repeated) or dim.product(u.shape[axis + 1 :]) == 1:
        return None
    if len(repeated) == u.rank - 1 and _has_elements_at_each(data, axis):
        return data.gather(without_repeats(index, repeated).reshape((u.shape[axis],)), axis)
    listed = (*u.shape[: axis + 1], 1)
    picks = without_repeats(index, row).reshape(listed)
    picks = _from_start(picks if picks.dtype == INT64 else picks.cast(INT64), data.shape[axis])
    if not axis:
        return opaque("GatherND", (data, picks), u.type)
    if listed[:axis] == data.shape[:axis] and u.arena.dialect.opset >= 12:
        return opaque("GatherND", (data, picks), u.type, batch_dims=axis)
    # The index may be for fewer samples than the data have.
    ramps = (u.arena.ramp(size).reshape((size, *[1] * (axis + 1 - a))) for a, size in enumerate(listed[:axis]))
    return opaque("GatherND", (data, concat([*(ramp.expand(listed) for ramp in ramps), picks], axis + 1)), u.type)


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
