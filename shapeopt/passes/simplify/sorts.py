"""Sorts of which only one end is read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from shapeopt.ir import dim
from shapeopt.ir.args import Attrs, Move, Node, Type
from shapeopt.ir.dim import Dim
from shapeopt.ir.graph import Users
from shapeopt.ir.operators import op_type
from shapeopt.ir.ops import Op
from shapeopt.ir.steps import END, Cut, Slice
from shapeopt.ir.uop import Declined, UOp
from shapeopt.ir.view import IndexMap
from shapeopt.passes.simplify.joins import within
from shapeopt.rewrite.facts import may_make_nan
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import simplify

LEAST_TAILS = 4  # in a sort, for one of them to repay the flips


@simplify.regional_rule(Op.NODE, since=10)
def sort_only_what_is_read(u: UOp, users: Users) -> Iterator[Proposal]:
    """A sort of which only the head or the tail is read is a TopK of that many. Equal elements keep their order."""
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
    size, (firsts, ends) = shape[axis], zip(*(_span(placed, axis) for placed in places.values()))
    head, tail = reduce(dim.maximum, ends), size - reduce(dim.minimum, firsts)
    is_whole = u.src[0].type.shape == shape and all(node.outputs)
    is_tail = is_whole and u.arena.dialect.opset >= 11 and LEAST_TAILS * dim.high(tail) <= dim.high(head)
    count = tail if is_tail else head
    if count == size or not (dim.at_most(0, count) and dim.at_most(count, size)):
        return
    if u.src[1].op is Op.CONST and not isinstance(count, int):
        return  # some runtimes take only a constant
    if not u.arena.finite_inputs and may_make_nan(u.src[0]):
        raise Declined("where a NaN ends up depends on how many are sorted")
    outputs = tuple(type and Type(type.dtype, (*shape[:axis], count, *shape[axis + 1 :])) for type in node.outputs)
    kept = (_tails if is_tail else _heads)(replace(node, outputs=outputs), u.src[0], axis, count)
    corner = {axis: size - count if is_tail else 0}
    read = {x: within(kept[x.src[0].arg_as(int)], corner, placed, x.shape) for x, placed in places.items()}
    if all(read.values()):
        yield {old: new for old, new in read.items() if new}


def _heads(node: Node, x: UOp, axis: int, count: Dim) -> list[UOp]:
    return x.arena.node(node, (x, x.arena.sizes([count])))


def _tails(node: Node, x: UOp, axis: int, count: Dim) -> list[UOp]:
    """A TopK puts the earlier of equal elements first, so it has to meet them from the back."""
    given = Attrs(axis=axis, largest=int(not node.given.get("largest", 1)))
    opposite = Node("TopK", node.outputs, tuple(given.items()), given=given)
    values, places = (_flipped(each, axis) for each in _heads(opposite, _flipped(x, axis), axis, count))
    return [values, x.arena.sizes([x.shape[axis] - 1]) - places]


def _flipped(x: UOp, axis: int) -> UOp:
    return x.step(Slice(x.shape, (Cut(axis, -1, -END, -1),)))


def _span(placed: IndexMap, axis: int) -> tuple[Dim, Dim]:
    """From the first index that is read to behind the last, for strides of known signs."""
    moves = [((length - 1) * stride, dim.at_most(0, stride)) for length, stride in placed.on(axis)]
    back, ahead = (dim.total(move for move, is_ahead in moves if is_ahead == side) for side in (False, True))
    return placed.offsets[axis] + back, placed.offsets[axis] + ahead + 1
