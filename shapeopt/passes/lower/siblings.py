"""Products of one value as one product, where there are so few rows that each kernel's start is what costs."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate, pairwise

from shapeopt.ir import dim
from shapeopt.ir.args import Conv
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import ELEMENTWISE, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.linear import Linear
from shapeopt.passes.match import FURTHEST
from shapeopt.rewrite.cost import elements
from shapeopt.rewrite.registry import Proposal
from shapeopt.rewrite.stages import lower

FEW_ROWS = 4
LARGEST_PART = 1 << 19  # weights; a larger product keeps every thread busy on its own


@lower.regional_rule(Op.MATMUL, must_pay=False)
def merge_sibling_products(u: UOp, users: Users) -> Iterator[Proposal]:
    """The queries, keys and values of a decoding step come from one product and a Split."""
    x = u.src[0]
    if not u.arena.target.onnxruntime or x.is_constant or len(linears := _siblings(u, users)) < 2:
        return
    if is_step(linears, users) and min(elements(each.weight) for each in linears) <= LARGEST_PART:
        yield _merged(linears)


@lower.regional_rule(Op.CONV, exact=False, must_pay=False)
def merge_sibling_convolutions(u: UOp, users: Users) -> Iterator[Proposal]:
    """On the CPU, each Conv of a sequence first copies out its windows. Those with equal windows share one copy."""
    x, conv = u.src[0], u.arg_as(Conv)
    if not u.arena.target.cpu or u.rank != 3 or conv.group != 1 or conv.window.kernel == (1,) or x.is_constant:
        return
    if len(linears := _siblings(u, users)) > 1:
        yield _merged(linears)


def _merged(linears: list[Linear]) -> Proposal:
    whole, axis = Linear.side_by_side(linears).build(), linears[0].axis
    spans = pairwise(accumulate((linear.result.shape[axis] for linear in linears), initial=0))
    return {linear.result: whole.narrow(axis, *span) for linear, span in zip(linears, spans)}


def _siblings(u: UOp, users: Users) -> list[Linear]:
    """The products like `u` of the same value, for only the first of them that asks."""
    if (key := (_siblings, u.src[0], u.arg)) in users.tried:
        return []
    users.tried.add(key)
    return products_like(u, users)


def products_like(u: UOp, users: Users) -> list[Linear]:
    """Those that differ from `u` only in their weights."""
    x = u.src[0]
    found = (Linear.of(user, users) for user in users[x] if (user.op, user.arg) == (u.op, u.arg))
    return [linear for linear in found if linear and linear.x is x]


def is_step(linears: list[Linear], users: Users) -> bool:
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
