"""Linear layers that read the same value."""

from __future__ import annotations

from itertools import accumulate, pairwise

from shapeopt.ir import dim
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import ELEMENTWISE, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.linear import Linear
from shapeopt.passes.patterns.match import FURTHEST
from shapeopt.rewrite.ledger import Proposal

FEW_ROWS = 4


def merged(linears: list[Linear]) -> Proposal:
    whole, axis = Linear.side_by_side(linears).build(), linears[0].axis
    spans = pairwise(accumulate((linear.result.shape[axis] for linear in linears), initial=0))
    return {linear.result: whole.narrow(axis, *span) for linear, span in zip(linears, spans)}


def siblings_of(u: UOp, users: Users) -> list[Linear]:
    """The products like `u` of the same value, for only the first of them that asks."""
    if (key := (siblings_of, u.src[0], u.arg)) in users.tried:
        return []
    users.tried.add(key)
    return products_like(u, users)


def products_like(u: UOp, users: Users) -> list[Linear]:
    """Those that differ from `u` only in their weights."""
    x = u.src[0]
    found = (Linear.of(user, users) for user in users[x] if (user.op, user.arg) == (u.op, u.arg))
    return [linear for linear in found if linear and linear.x is x]


def is_decode_step(linears: list[Linear], users: Users) -> bool:
    """Whether these products of one value have few rows, or will in most runs."""
    if dim.at_most(dim.product(linears[0].x.shape[:-1]), FEW_ROWS):
        return True
    # A model that runs token by token appends one of them to an input, and hands that back.
    reached = {linear.result for linear in linears}
    for _ in range(FURTHEST):
        readers = {user for u in reached for user in users[u]}
        if any(u.op is Op.CONCAT and u.src[0].op is Op.PARAM and users.escapes(u) for u in readers):
            return True
        reached = {u for u in readers if u.op is Op.VIEW or u.op in ELEMENTWISE}
    return False
