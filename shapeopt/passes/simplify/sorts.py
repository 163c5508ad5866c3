"""Sorts of which only the head is read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from shapeopt.ir import dim
from shapeopt.ir.args import Move, Node, Type
from shapeopt.ir.graph import Users
from shapeopt.ir.operators import op_type
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.ir.view import IndexMap
from shapeopt.passes.simplify.joins import within
from shapeopt.rewrite.facts import may_make_nan
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import simplify


@simplify.regional_rule(Op.NODE, since=10)
def sort_only_what_is_read(u: UOp, users: Users) -> Iterator[Proposal]:
    """A sort of which only the head is read is a TopK of that many. Both put the earlier of equal elements first."""
    node, picks = u.arg_as(Node), users[u]
    if op_type(u) != "TopK" or u.is_constant or not node.given.get("sorted", 1) or users.escapes(u):
        return
    if not all(pick.op is Op.PICK and pick.is_typed and not users.escapes(pick) for pick in picks):
        return
    shape, readers = picks[0].shape, [reader for pick in picks for reader in users[pick]]
    places = {x: at for x in readers if isinstance(x.arg, Move) and (at := x.arg.view.index_map(shape))}
    if len(places) < len(readers):
        return
    axis = node.given.get("axis", -1) % len(shape)
    count = reduce(dim.maximum, (_reach(placed, axis) for placed in places.values()))
    if count == shape[axis] or not (dim.at_most(0, count) and dim.at_most(count, shape[axis])):
        return
    if u.src[1].op is Op.CONST and not isinstance(count, int):
        return  # some runtimes take only a constant
    if not u.arena.finite_inputs and may_make_nan(u.src[0]):
        raise Declined("where a NaN ends up depends on how many are sorted")
    outputs = tuple(type and Type(type.dtype, (*shape[:axis], count, *shape[axis + 1 :])) for type in node.outputs)
    heads = u.arena.node(replace(node, outputs=outputs), (u.src[0], u.arena.sizes([count])))
    read = {x: within(heads[x.src[0].arg_as(int)], {axis: 0}, placed, x.shape) for x, placed in places.items()}
    if all(read.values()):
        yield {old: new for old, new in read.items() if new}


def _reach(placed: IndexMap, axis: int) -> dim.Dim:
    ahead = (sub for sub in placed.on(axis) if dim.at_most(0, sub.stride))
    return placed.offsets[axis] + dim.total((length - 1) * stride for length, stride in ahead) + 1
