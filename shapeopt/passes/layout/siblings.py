"""Several views of one value, decided together."""

from __future__ import annotations

from collections.abc import Iterator

from shapeopt.ir import dim
from shapeopt.ir.args import Move
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import IndexMap, View, strides_of
from shapeopt.passes.patterns.linear import Linear
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import layout


def _views_of(u: UOp, users: Users) -> dict[UOp, View] | None:
    """The views that read `u`, directly or through one that only views read. None if anything else reads it."""
    found: dict[UOp, View] = {}
    for user in users[u]:
        if not isinstance(user.arg, Move):
            return None
        found[user] = user.arg.view
        if not users.escapes(user) and all(reader.op is Op.VIEW for reader in users[user]):
            further = {reader: both for reader in users[user] if (both := user.arg.view.then(reader.arg_as(Move).view))}
            if len(further) == len(users[user]):
                del found[user]
                found |= further
    return None if users.escapes(u) else found


@layout.regional_rule(Op.VIEW, must_pay=True)
def compose_shared_view(u: UOp, users: Users) -> Iterator[Proposal]:
    """A view that only other views read, as a Transpose before a Split, goes into each of them."""
    if len(users[u]) > 1 and (views := _views_of(u, users)):
        composed = {old: both for old, view in views.items() if (both := u.arg_as(Move).view.then(view))}
        if len(composed) == len(views):
            yield {old: u.src[0].view(view) for old, view in composed.items()}


@layout.regional_rule(Op.MATMUL, Op.GEMM, Op.CONV, must_pay=True)
def pick_channels_in_weights(u: UOp, users: Users) -> Iterator[Proposal]:
    """Splitting or shuffling the output channels of a product is done to its weights instead."""
    linear = Linear.of(u, users)
    if not linear or linear.groups != 1 or not (views := _views_of(linear.result, users)):
        return
    proposal = {old: new for old, view in views.items() if (new := _picked(linear, view))}
    if len(proposal) == len(views):
        yield proposal


def _picked(linear: Linear, view: View) -> UOp | None:
    shape, axis = linear.result.shape, linear.axis
    placed = view.index_map(shape)
    if placed is None:
        return None
    start, channels = placed.offsets[axis], tuple(placed.on(axis))
    is_whole = View.of(shape[axis], start, channels, (shape[axis],)).is_reshape
    if is_whole or dim.static((start, *(size for sub in channels for size in sub))) is None:
        return None

    def pick(constant: UOp, axis: int) -> UOp:
        return constant.view(View.windows(constant.shape, {axis: (start, (channels,))}))

    result = linear.of_outputs(pick).build()
    steps = iter(strides_of(tuple(sub.length for sub in channels)))
    ranges = tuple(
        tuple(r._replace(stride=next(steps)) if r.axis == axis else r for r in group) for group in placed.ranges
    )
    strides = strides_of(result.shape)
    offset = dim.total(offset * stride for a, (offset, stride) in enumerate(zip(placed.offsets, strides)) if a != axis)
    return result.view(View.of(result.count, offset, IndexMap((), ranges).subs(strides), view.shape))
