"""Concats that join nothing, repeat or only rearrange, and joins that are only partly read."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from shapeopt.ir import dim
from shapeopt.ir.args import Move, Node, Pad
from shapeopt.ir.graph import Users
from shapeopt.ir.operators import op_type
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import SMALL_BYTES, UOp, concat
from shapeopt.ir.view import IndexMap, Sub, View, fits, lattice, strides_of
from shapeopt.passes.patterns.match import folded, traced
from shapeopt.rewrite.cost import nbytes
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import fold, simplify


@fold.rule(Op.CONCAT, Op.PAD)
def drop_empty_joins(u: UOp) -> UOp | None:
    """An empty operand adds nothing to a Concat; a Concat of one value, or a Pad of no width, is that value."""
    if isinstance(u.arg, Pad):
        return None if u.arg.axes else u.src[0]
    return concat([x for x in u.src if x.shape[u.attrs["axis"]] != 0] or u.src[:1], u.attrs["axis"])


@simplify.regional_rule(Op.NODE)
def drop_empty_pieces(u: UOp, users: Users) -> Iterator[Proposal]:
    """A Split with an empty piece that nothing reads, as Keras's GRU has, is a slice for each of the others."""
    if op_type(u) != "Split" or len(types := u.arg_as(Node).outputs) < 2 or not u.src[0].is_typed:
        return
    x, axis = u.src[0], u.arg_as(Node).given.get("axis", 0)
    lengths = dim.static(type.shape[axis] for type in types if type and type.shape) or ()
    if len(lengths) == len(types) and 0 in lengths and sum(lengths) == x.shape[axis]:
        spans = list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))
        if all(lengths[piece.arg_as(int)] for piece in users[u]):
            yield {piece: x.narrow(axis % x.rank, *spans[piece.arg_as(int)]) for piece in users[u]}


@simplify.rule(Op.CONCAT, must_pay=True, outermost=True)
def merge_concats(u: UOp) -> UOp | None:
    """A Concat of Concats along the same axis is one."""
    parts: list[UOp] = []
    left = list(reversed(u.src))
    while left and len(parts) < 4096:
        part = left.pop()
        if part.op is Op.CONCAT and part.arg == u.arg:
            left += reversed(part.src)
        else:
            parts.append(part)
    return None if left else u.redo(*parts)


@simplify.rule(Op.CONCAT)
def join_constant_parts(u: UOp) -> UOp | None:
    """Small constants that stand side by side in a Concat are one."""
    parts: list[UOp] = []
    for is_small, run in itertools.groupby(u.src, lambda x: x.op is Op.CONST and nbytes(x) <= SMALL_BYTES):
        neighbours = list(run)
        parts += [folded(u.redo(*neighbours))] if is_small and len(neighbours) > 1 else neighbours
    return u.redo(*parts) if len(parts) > 1 else None


@simplify.rule(Op.CONCAT, must_pay=True)
def concat_as_view(u: UOp) -> UOp | None:
    """Equal views of one source, evenly spaced and joined, are one view: an `unfold`, or a Split undone."""
    if all(part.op is not Op.VIEW for part in u.src):
        return None
    axis, (sources, views) = u.attrs["axis"], zip(*map(traced, u.src))
    first: View = views[0]
    if len(set(sources)) > 1 or first.axes is None:
        return None
    if len({(view.subs, view.shape) for view in views}) == 1 and (spacing := lattice([v.offset for v in views])):
        joined = (*spacing, *first.axes[axis])
    elif stride := _continued_stride(views, axis):
        joined = (Sub(u.shape[axis], stride),)
    else:
        return None
    axes = (*first.axes[:axis], joined, *first.axes[axis + 1 :])
    source: UOp = sources[0]
    return source.view(View.of_axes(first.extent, axes, first.offset))


def _continued_stride(views: tuple[View, ...], axis: int) -> dim.Dim | None:
    """The stride along `axis`, if each view goes on where the one before ends."""
    grouped = [view.axes for view in views if view.axes is not None]
    strides = {sub.stride for axes in grouped for sub in axes[axis]}
    if len(grouped) < len(views) or len(strides) != 1 or len({axes[:axis] + axes[axis + 1 :] for axes in grouped}) > 1:
        return None
    (stride,) = strides
    ends_meet = all(a.offset + a.shape[axis] * stride == b.offset for a, b in itertools.pairwise(views))
    return stride if ends_meet and all(len(axes[axis]) <= 1 for axes in grouped) else None


@simplify.rule(Op.VIEW)
def read_one_part(u: UOp) -> UOp | None:
    """A view that reads only one operand of a Concat reads that operand."""
    whole, view = u.src[0], u.arg_as(Move).view
    if whole.op is not Op.CONCAT or view.covers or not (placed := view.index_map(whole.shape)):
        return None
    axis = whole.attrs["axis"]
    starts = itertools.accumulate((part.shape[axis] for part in whole.src), initial=0)
    inside = (within(part, {axis: start}, placed, u.shape) for part, start in zip(whole.src, starts))
    return next(filter(None, inside), None)


@simplify.regional_rule(Op.PAD, must_pay=True)
def drop_unread_padding(u: UOp, users: Users) -> Iterator[Proposal]:
    """A Pad goes if all its readers crop it off again."""
    pad, proposal = u.arg_as(Pad), {}
    for user in users[u]:
        placed = user.arg.view.index_map(u.shape) if isinstance(user.arg, Move) else None
        if not placed or not (inside := within(u.src[0], {a: pad.before[a] for a in pad.axes}, placed, user.shape)):
            return
        proposal[user] = inside
    yield proposal


def within(part: UOp, corner: dict[int, dim.Dim], placed: IndexMap, shape: dim.Shape) -> UOp | None:
    """A view of a whole as one of its `part`, which starts at `corner` along the axes that it does not fill."""
    starts = [offset - corner.get(axis, 0) for axis, offset in enumerate(placed.offsets)]
    if not all(fits(starts[axis], placed.on(axis), part.shape[axis]) for axis in corner):
        return None
    strides = strides_of(part.shape)
    offset = dim.total(start * stride for start, stride in zip(starts, strides))
    return part.view(View.of(part.count, offset, placed.subs(strides), shape))
