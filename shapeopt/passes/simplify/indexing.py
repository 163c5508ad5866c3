"""Indexing that is a slice, or a lookup, in disguise."""

from __future__ import annotations

from functools import reduce

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Move, Ramp
from shapeopt.ir.ops import ELEMENTWISE, INT32, INT64, Op
from shapeopt.ir.steps import Cut, Reshape, Slice
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import Sub, View
from shapeopt.passes.patterns.evaluation import constant_value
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


@simplify.rule("GatherND", since=10, must_pay=True)
def grid_as_slice(u: UOp) -> UOp | None:
    """A GatherND at a grid of ranges from 0, as `mask[arange(b)[:, None], arange(t)]` is exported, is a Slice."""
    if not u.is_typed:
        return None
    data, grid = u.src
    if not data.is_typed or grid.op is not Op.CONCAT or grid.attrs["axis"] != grid.rank - 1:
        return None
    # With batch axes, the indices would have fewer coordinates than the data has axes.
    lengths = [size for size in grid.shape[:-1] if size != 1]
    if not data.rank == len(grid.src) == len(lengths) == grid.shape[-1]:
        return None
    for axis, (ramp, view) in enumerate(map(traced, grid.src)):
        counting = View.of_axes(lengths[axis], [[Sub(size, int(a == axis))] for a, size in enumerate(lengths)])
        if ramp.arg != Ramp(0, 1, lengths[axis], INT64) or view != counting.reshape(view.shape):
            return None
    corner = data.step(Slice(data.shape, tuple(Cut(axis, 0, size) for axis, size in enumerate(lengths))))
    # An index past the end is an error, unless the grid is empty. So the Slice is cut short only then.
    short = [axis for axis, size in enumerate(lengths) if corner.shape[axis] != size]
    is_whole = all(dim.at_most(1, size) for axis, size in enumerate(lengths) if short not in ([], [axis]))
    return corner.step(Reshape(tuple(lengths) if is_whole else corner.shape, u.shape))


@simplify.rule(Op.GATHER, must_pay=True)
def look_up_in_place(u: UOp) -> UOp | None:
    """Looking rows up by a view of `0..n`, as position embeddings do, is that view of the rows."""
    table, indices = u.src
    if not isinstance(indices.arg, Move) or (ramp := indices.src[0]).op is not Op.CONST or u.attrs["axis"] != 0:
        return None
    if table.shape[0] != ramp.count or not (ramp.values.reshape(-1) == np.arange(dim.number(ramp.count))).all():
        return None
    view, row = indices.arg.view, dim.product(table.shape[1:])
    subs = (*(Sub(sub.length, sub.stride * row) for sub in view.subs), Sub(row, 1))
    rows = table.reshape((*ramp.shape, *table.shape[1:])) if table.op is Op.CONST else table
    return rows.view(View.of(table.count, view.offset * row, subs, u.shape))
