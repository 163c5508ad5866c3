"""Products of one value as one product, where there are so few rows that each kernel's start is what costs."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate, pairwise

from shapeopt.ir import dim
from shapeopt.ir.args import Conv
from shapeopt.ir.cost import elements
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import ELEMENTWISE, Op
from shapeopt.ir.rules import Proposal
from shapeopt.ir.uop import UOp
from shapeopt.passes.linear import Linear
from shapeopt.passes.match import FURTHEST
from shapeopt.passes.stages import lower

FEW_ROWS = 4
LARGEST_PART = 1 << 19  # weights; a larger product keeps every thread busy on its own


@lower.regional_rule(Op.MATMUL, must_pay=False)
def merge_sibling_products(u: UOp, users: Users) -> Iterator[Proposal]:
    """The queries, keys and values of a decoding step come from one product and a Split."""
    x = u.src[0]
    if not u.arena.target.onnxruntime or x.is_constant or u is not next(user for user in users[x] if user.op is u.op):
        return
    linears = _products(x, users)
    if len(linears) < 2 or not is_step(x, users) or min(elements(each.weight) for each in linears) > LARGEST_PART:
        return
    yield _merged(linears)


@lower.regional_rule(Op.CONV, must_pay=False)
def merge_sibling_convolutions(u: UOp, users: Users) -> Iterator[Proposal]:
    """On the CPU, each Conv of a sequence first copies out its windows. Those with equal windows share one copy."""
    x, conv = u.src[0], u.arg_as(Conv)
    if not u.arena.target.cpu or u.rank != 3 or conv.group != 1 or conv.window.kernel == (1,) or x.is_constant:
        return
    found = (Linear.of(user) for user in users[x] if user.op is Op.CONV and user.arg == conv)
    if len(linears := [linear for linear in found if linear and linear.x is x]) > 1 and u is linears[0].product:
        yield _merged(linears)


def _merged(linears: list[Linear]) -> Proposal:
    whole, axis = Linear.side_by_side(linears).build(), linears[0].axis
    spans = pairwise(accumulate((linear.result.shape[axis] for linear in linears), initial=0))
    return {linear.result: whole.narrow(axis, *span) for linear, span in zip(linears, spans)}


def _products(x: UOp, users: Users) -> list[Linear]:
    found = (Linear.of(user, users) for user in users[x] if user.op is Op.MATMUL)
    return [linear for linear in found if linear and linear.x is x]


def is_step(x: UOp, users: Users) -> bool:
    """Whether `x` has few rows, or will in most runs."""
    is_short = dim.at_most(dim.product(x.shape[:-1]), FEW_ROWS)
    return is_short or any(_is_cached(linear.result, users) for linear in _products(x, users))


def _is_cached(u: UOp, users: Users, depth: int = FURTHEST) -> bool:
    """Whether `u` is appended to an input, and that is handed back: the mark of a model that runs token by token."""
    for user in users[u] if depth else ():
        if user.op is Op.CONCAT and user.src[0].op is Op.PARAM and users.escapes(user):
            return True
        if (user.op is Op.VIEW or user.op in ELEMENTWISE) and _is_cached(user, users, depth - 1):
            return True
    return False
