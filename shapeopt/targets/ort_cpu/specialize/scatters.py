"""Scatters of whole rows, as in message passing. ScatterElements takes each element on its own.

ScatterND copies rows, but its threads share the result without a lock: with repeated indices it loses terms.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Type
from shapeopt.ir.dim import Dim
from shapeopt.ir.graph import Users, toposort
from shapeopt.ir.operators import is_float, opaque_type
from shapeopt.ir.ops import FLOAT32, INT64, Op
from shapeopt.ir.steps import Reshape
from shapeopt.ir.uop import Declined, UOp, opaque
from shapeopt.ir.view import Sub, strides_of
from shapeopt.passes.patterns.indices import (
    axis_of,
    is_indexing,
    numbered,
    reduction_of,
    repeated_axes,
    without_repeats,
)
from shapeopt.passes.patterns.match import traced
from shapeopt.rewrite.facts import may_make_nan
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.cpu import CPU
from shapeopt.targets.ort_cpu.target import AnyCpu

# For each reduction: its neutral element, its kind, and the operator that joins two of its results.
REDUCTIONS = {"add": (0, "Sum", Op.ADD), "max": (-math.inf, "Max", Op.MAX), "min": (math.inf, "Min", Op.MIN)}
LEAST_WIDTH = 32  # of a row, to repay the work on its index
MOST_ROWS_PER_UPDATE = 4  # otherwise the passes over the result count for more


@specialize.regional_rule("ScatterElements", types=[FLOAT32], exact=False, target=AnyCpu)
def gather_rows_to_scatter(u: UOp, users: Users) -> Iterator[Alternative]:
    """Each row of the result gathers the rows that a ScatterElements would send to it, from a table of their places."""
    if not is_indexing(u) or u.src[1].rank != u.src[2].rank or _is_left_over(u.src[1]):
        return
    across, axis = repeated_axes(u), axis_of(u)
    width = dim.product(u.shape[each] for each in across)
    if not isinstance(width, int) or width == 1 or reduction_of(u) not in ("none", *REDUCTIONS):
        return
    if reduction_of(u) in ("max", "min") and (may_make_nan(u.src[0]) or may_make_nan(u.src[2])):
        raise Declined("whether a NaN is kept depends on the order")
    sent, held = (dim.generic(x.count) for x in (u.src[1], u))  # a first axis that is free here is no small batch
    pays = width >= LEAST_WIDTH and MOST_ROWS_PER_UPDATE * sent >= held and sent >= CPU.least_for_passes
    yield Alternative(lambda: {u: _by_rows(u, axis, across, width, users)}, pays=pays)


def _is_left_over(index: UOp) -> bool:
    """Whether it is for the rows that found no place in a table."""
    before = toposort([index], sources=lambda u: [x for x in u.src if not is_float(x)])
    return any(opaque_type(u) == "ScatterElements" for u in before)


def _by_rows(u: UOp, axis: int, across: list[int], width: int, users: Users) -> UOp:
    (data, index, updates), arena = u.src, u.arena
    if updates.shape != index.shape:  # they must agree, though that is not known of their sizes
        updates = updates.step(Reshape(updates.shape, index.shape))
    kept = [each for each in range(u.rank) if each not in across]
    order, shape = [*kept, *across], tuple(u.shape[each] for each in kept)
    rows, count = dim.product(shape), dim.product(index.shape[each] for each in kept)
    numbers = numbered(arena, list(map(Sub, shape, strides_of(shape))))
    # Looking the indices up resolves the negative ones, and refuses those that are out of range.
    picks = without_repeats(index, across).reshape([index.shape[each] for each in kept])
    targets = opaque("GatherElements", (numbers, picks), Type(INT64, picks.shape), axis=kept.index(axis))
    targets, sent = targets.reshape((count,)), updates.transpose(order).reshape((count, width))
    if (reduction := reduction_of(u)) == "none":
        last = _scattered(arena.ramp(rows), targets, arena.ramp(count) + arena.sizes([rows], ()))
        result = data.transpose(order).reshape((rows, width)).apply(Op.CONCAT, sent, axis=0).gather(last, axis=0)
    else:
        turns, spread = index.shape[axis], dim.maximum(u.shape[axis], 1)
        slots = dim.minimum(2 * (turns // spread) + 1, turns + 1)  # an odd number has no period in common with most
        result = _reduced(reduction, rows, slots, targets, sent, is_only_reader=users.only(u.src[2]) is u)
    result = result.reshape((rows, *(u.shape[each] for each in across)))
    # A Reshape may have no way to say several sizes that can be 0. Where it has, this Gather becomes one.
    result = (result.gather(numbers, axis=0) if len(kept) > 1 else result).transpose(np.argsort(order).tolist())
    if reduction == "none" or traced(data)[0].uniform == REDUCTIONS[reduction][0]:
        return result
    return data.apply(REDUCTIONS[reduction][2], result)


def _reduced(reduction: str, rows: Dim, slots: Dim, targets: UOp, sent: UOp, *, is_only_reader: bool) -> UOp:
    """Those that find no slot in the table of their target are scattered as before."""
    (neutral, kind, _), arena, width = REDUCTIONS[reduction], sent.arena, sent.shape[1]
    table, is_placed = _table(rows, slots, targets)
    found = opaque("NonZero", [is_placed.apply(Op.NOT)], Type(INT64))
    left = opaque("Transpose", [found], Type(INT64), perm=(1, 0))
    left_targets = opaque(
        "Expand", (opaque("Gather", (targets, left), Type(INT64)), arena.sizes([1, width])), left.type
    )
    if is_only_reader and sent.op is Op.GATHER and sent.src[0].rank == 2 and not sent.attrs["axis"]:
        sent, sources = sent.src  # they are read where they lie
        sources = arena.ramp(sent.shape[0]).gather(sources, axis=0).apply(Op.CONCAT, arena.sizes([-1]), axis=0)
        table, left = sources.gather(table, axis=0), opaque("Gather", (sources, left), left.type)
    padded = sent.apply(Op.CONCAT, sent.constant(neutral).expand((1, width)), axis=0)
    result = padded.gather(table.reshape((rows, slots)), axis=0).reduce(kind, [1]).reshape((rows, width))
    left_rows = opaque("GatherND", (sent, left), Type(sent.dtype))
    return opaque("ScatterElements", (result, left_targets, left_rows), result.type, reduction=reduction)


def _table(rows: Dim, slots: Dim, targets: UOp) -> tuple[UOp, UOp]:
    """A hash table with the number of an update, or -1, in each of a row's slots, and which updates are in it.

    An update that loses its slot tries another. It does not matter which of several wins.
    """
    arena = targets.arena
    numbers, size, empty = (
        arena.ramp(targets.count),
        arena.sizes([slots], ()),
        arena.sizes([-1]).expand((rows * slots,)),
    )

    def filled(places: UOp) -> tuple[UOp, UOp]:
        table = _scattered(empty, places, numbers)
        return table, table.gather(places, axis=0).apply(Op.EQUAL, numbers)

    first, second = (targets * size + key.apply(Op.MOD, size) for key in (numbers, numbers / size))
    return filled(filled(first)[1].apply(Op.WHERE, first, second))


def _scattered(data: UOp, places: UOp, values: UOp) -> UOp:
    return opaque("ScatterElements", (data, places, values), data.type)
