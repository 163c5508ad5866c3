"""Small matchers that several families of rules share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Move
from shapeopt.ir.dim import Shape
from shapeopt.ir.ops import FLOAT32, FLOAT64, Op
from shapeopt.ir.relayout import Relayout
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import View
from shapeopt.passes.simplify.constants import constant_value

MOST_SPREAD = 4096  # elements that a constant may be repeated to on its way through a view


def is_wide_float(u: UOp) -> bool:
    """Narrower floats overflow too easily for their arithmetic to be regrouped."""
    return u.dtype in (FLOAT32, FLOAT64)


def either_order(u: UOp, op: Op) -> list[tuple[UOp, UOp]]:
    """The operands of a commutative operator, both ways round."""
    return [(u.src[0], u.src[1]), (u.src[1], u.src[0])] if u.op is op and len(u.src) == 2 else []


def with_number(u: UOp, op: Op) -> tuple[UOp, float] | None:
    """`x` and `c` where `u` is `op(x, c)` for one number `c`, and has the shape of `x`."""
    pairs = either_order(u, op)[: 1 if op in (Op.SUB, Op.DIV, Op.POW) else 2]
    return next(((x, c.uniform) for x, c in pairs if x.shape == u.shape and c.uniform is not None), None)


def scalings(u: UOp) -> Iterator[tuple[float, UOp]]:
    """Each `(c, x)` with `u == c * x`, starting with `(1, u)`."""
    scale = 1.0
    for _ in range(4):
        yield scale, u
        if found := with_number(u, Op.MUL):
            u, scale = found[0], scale * found[1]
        elif (found := with_number(u, Op.DIV)) and found[1]:
            u, scale = found[0], scale / found[1]
        elif u.op is Op.NEG:
            u, scale = u.src[0], -scale
        else:
            return


def is_close(value: float, exact: float, like: UOp, roundings: int = 1) -> bool:
    return math.isclose(value, exact, rel_tol=roundings * float(np.finfo(like.dtype).eps))


def scaled(u: UOp, factor: float) -> UOp:
    return u if is_close(factor, 1, u) else u.apply(Op.MUL, factor)


def traced(u: UOp) -> tuple[UOp, View]:
    """The furthest value that `u` is one view of, whoever else reads the views between."""
    view = View.identity(u.shape)
    while isinstance(u.arg, Move) and (both := u.arg.view.then(view)):
        u, view = u.src[0], both
    return u, view


def through(constant: UOp, view: View, source: Shape) -> UOp | None:
    """A constant that broadcasts to `source`, rearranged so that it broadcasts to `view` of it."""
    if constant.count == 1:
        return constant.reshape(())
    relayout = Relayout.of(view, source)
    rebased = relayout and relayout.rebase(constant.shape)
    if not rebased or not rebased.is_static:
        return None
    if rebased.broadcasts and dim.typical(dim.product(rebased.shape)) > MOST_SPREAD:
        return None
    return without_leading_ones(constant.arena.derive(rebased.apply, (constant,), rebased.shape, key=rebased))


def without_leading_ones(u: UOp) -> UOp:
    return u.reshape(u.shape[next((axis for axis, size in enumerate(u.shape) if size != 1), u.rank) :])


def along(constant: UOp, like: UOp, axis: int) -> UOp | None:
    """A constant that broadcasts to `like`, as one value for each index of `axis`, if it varies along no other."""
    size, own = like.shape[axis], axis - like.rank + constant.rank
    if not isinstance(size, int) or any(n != 1 for index, n in enumerate(constant.shape) if index != own):
        return None
    return folded(constant.reshape((constant.count,)).expand((size,)))


def is_level(constant: UOp, like: UOp, axes: Iterable[int]) -> bool:
    """Whether a value that broadcasts to `like` is the same all along `axes`."""
    shape = (1,) * (like.rank - constant.rank) + constant.shape
    return all(shape[axis] == 1 for axis in axes)


def folded(u: UOp) -> UOp:
    """`u` as a constant, if it is one."""
    return (u.is_constant and constant_value(u)) or u
