"""Scatters that assign to slices, as `x[:, a:b] = y` is exported."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from shapeopt.ir import dim
from shapeopt.ir.args import Move
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.graph import Users, toposort
from shapeopt.ir.operators import opaque_type
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp, memoized
from shapeopt.ir.view import Sub, View, by_stride, strides_of
from shapeopt.passes.patterns.indices import addresses, coordinates, is_indexing, reduction_of
from shapeopt.passes.patterns.match import is_wide_float
from shapeopt.passes.patterns.patchwork import Patchwork
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import simplify

SCATTERS = ("ScatterND", "ScatterElements")
COMBINED_BY = {"none": None, "add": Op.ADD, "mul": Op.MUL}


class Assignment(NamedTuple):
    frame: Shape  # of the data, in which the slice is a box: an axis that it steps through is split at that step
    corner: Shape
    updates: View  # of the scatter's own, in the shape of that box


@simplify.regional_rule(*SCATTERS, must_pay=True)
def assign_by_joining(u: UOp, users: Users) -> Iterator[Proposal]:
    """Scatters at evenly stepped indices assign to slices. A chain of them is one Concat or Pad of what it leaves."""
    if not _assignment(u):
        return
    if u not in users.tried:
        chain = _patchworks(_linked(u, users))
        users.tried.update(chain)
        yield {x: chain[x].assembled().reshape(x.shape) for x in users.exits(chain, chain)}
    if alone := _patchworks([u]).get(u):
        yield {u: alone.assembled().reshape(u.shape)}


@memoized
def _assignment(u: UOp) -> Assignment | None:
    if opaque_type(u) not in SCATTERS or not is_indexing(u) or reduction_of(u) not in COMBINED_BY:
        return None
    if COMBINED_BY[reduction_of(u)] and not is_wide_float(u):
        return None
    view = (walks := coordinates(u)) and addresses(walks, u.shape)
    if not view or view.broadcasts or not (placed := view.index_map(u.shape)):
        return None
    frame = tuple(size for axis in range(u.rank) for size in _split(u.shape[axis], placed.on(axis)))
    if not (placed := view.index_map(frame)):
        return None
    ranges = [each for group in placed.ranges for each in group]
    strides = strides_of(tuple(each.length for each in ranges))
    box = {each.axis: [Sub(each.length, stride)] for each, stride in zip(ranges, strides) if each.stride == 1}
    if len(box) < len(ranges):
        return None
    return Assignment(frame, placed.offsets, View.of_axes(u.src[2].count, [box.get(a, []) for a in range(len(frame))]))


def _split(size: Dim, subs: list[Sub]) -> Iterator[Dim]:
    for _, stride in by_stride(subs):
        if stride != 1 and dim.at_most(1, stride) and (outer := dim.divide(size, stride)):
            yield outer
            size = stride
    yield size


def _linked(start: UOp, users: Users) -> list[UOp]:
    """The assignments that build on `start` or share an index, and the views of them, each after its sources."""

    def is_patched(u: UOp) -> bool:
        while u.op is Op.VIEW:
            u = u.src[0]
        return bool(_assignment(u))

    def near(u: UOp) -> Iterator[UOp]:
        return filter(is_patched, (*u.src, *users[u], *(() if u.op is Op.VIEW else users[u.src[1]])))

    members = dict.fromkeys(toposort([start], sources=near))
    return toposort(members, sources=lambda u: [x for x in u.src if x in members])


def _patchworks(members: list[UOp]) -> dict[UOp, Patchwork]:
    """Each has the elements of its member in their order, though maybe not in its shape."""
    known: dict[UOp, Patchwork] = {}

    def seen_as(u: UOp, view: View) -> Patchwork:
        if u in known:
            if (found := known[u].through(view)) and found.shape == view.shape:
                return found
            u = known[u].assembled()
        return Patchwork.of(u.view(view), view.shape)

    def assigned(u: UOp, frame: Shape, corner: Shape, arranged: View) -> Patchwork | None:
        data, updates = seen_as(u.src[0], View.identity(frame)), seen_as(u.src[2], arranged)
        if op := COMBINED_BY[reduction_of(u)]:
            box = {axis: (start, ((Sub(size, 1),),)) for axis, (start, size) in enumerate(zip(corner, updates.shape))}
            old = seen_as(u.src[0], View.windows(frame, dict(box))).assembled()
            updates = Patchwork.of(old.apply(op, updates.assembled()), updates.shape)
        return data.with_box(corner, updates)

    for u in members:
        if isinstance(u.arg, Move):
            found = known[u.src[0]].through(u.arg.view) if u.src[0] in known else None
        else:
            found = assigned(u, *assignment) if (assignment := _assignment(u)) else None
        if found:
            known[u] = found
    return known
