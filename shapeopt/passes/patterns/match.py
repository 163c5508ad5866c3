"""Small matchers that several families of rules share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import reduce

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Ints, Move, Reduce
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.ops import FLOAT32, FLOAT64, Op
from shapeopt.ir.relayout import Relayout
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import Sub, View
from shapeopt.passes.patterns.evaluation import constant_value

WIDE_FLOATS = (FLOAT32, FLOAT64)  # narrower ones overflow too easily for their arithmetic to be regrouped
MOST_SPREAD = 4096  # elements that a constant may be repeated to on its way through a view
FURTHEST = 8  # operators that a search passes on its way from the root


def is_wide_float(u: UOp) -> bool:
    return u.dtype in WIDE_FLOATS


def either_order(u: UOp, op: Op) -> list[tuple[UOp, UOp]]:
    """The operands of a commutative operator, both ways round."""
    return [(u.src[0], u.src[1]), (u.src[1], u.src[0])] if u.op is op and len(u.src) == 2 else []


def operand_pairs(u: UOp, op: Op) -> list[tuple[UOp, UOp]]:
    """Each `(a, b)` with `u == op(a, b)`."""
    return either_order(u, op)[: 1 if op in (Op.SUB, Op.DIV, Op.POW) else 2]


def with_number(u: UOp, op: Op) -> tuple[UOp, float] | None:
    """`x` and `c` where `u` is `op(x, c)` for one number `c`, and has the shape of `x`."""
    return next(((x, c.uniform) for x, c in operand_pairs(u, op) if x.shape == u.shape and c.uniform is not None), None)


def scaling(u: UOp) -> tuple[float, UOp] | None:
    """`c` and `x` where `u` is `c * x` in one operator."""
    if found := with_number(u, Op.MUL):
        return found[1], found[0]
    if (found := with_number(u, Op.DIV)) and found[1]:
        return 1 / found[1], found[0]
    return (-1, u.src[0]) if u.op is Op.NEG else None


def scalings(u: UOp) -> Iterator[tuple[float, UOp]]:
    """Each `(c, x)` with `u == c * x`, starting with `(1, u)`."""
    scale = 1.0
    for _ in range(4):
        yield scale, u
        if not (found := scaling(u)):
            return
        scale, u = scale * found[0], found[1]


def reduced(u: UOp, kind: str) -> tuple[UOp, Ints] | None:
    """The source and the axes, where `u` is a reduction of this kind."""
    return (u.src[0], u.arg.axes) if isinstance(u.arg, Reduce) and u.arg.kind == kind else None


def quotients(u: UOp) -> list[tuple[UOp, UOp]]:
    """Each `(a, b)` with `u == a / b`."""
    return operand_pairs(u, Op.DIV) + [(a, below) for a, b in either_order(u, Op.MUL) if (below := inverse_of(b))]


def inverse_of(u: UOp) -> UOp | None:
    """`x` where `u` is `1 / x`."""
    if u.op is Op.DIV and u.src[0].uniform == 1 and u.shape == u.src[1].shape:
        return u.src[1]
    return u.src[0] if u.op is Op.RECIPROCAL else None


def is_all(u: UOp, value: float) -> bool:
    """Unlike `uniform`, this reads a large constant too, such as an attention mask that hides nothing."""
    if u.op is Op.CONST and u.dtype.kind in "biuf" and u.uniform is None and (values := u.values).size:
        return bool(values.flat[0] == value and (values == value).all())
    return bool(u.uniform == value)


def is_close(value: float, exact: float, like: UOp, roundings: int = 1) -> bool:
    return math.isclose(value, exact, rel_tol=roundings * float(np.finfo(like.dtype).eps))


def scaled(u: UOp, factor: float) -> UOp:
    return u if is_close(factor, 1, u) else u * factor


def total(terms: Iterable[UOp]) -> UOp:
    """Each term is the first operand of its Add, which is the one that onnxruntime fuses with it."""
    return reduce(lambda before, term: term + before, terms)


def traced(u: UOp) -> tuple[UOp, View]:
    """The furthest value that `u` is one view of, whoever else reads the views between."""
    view = View.identity(u.shape)
    while isinstance(u.arg, Move) and (both := u.arg.view.then(view)):
        u, view = u.src[0], both
    return u, view


def has_row_constants(norm: UOp) -> bool:
    """Whether a norm's scale and any shift are constants with one value for each index of the last axis."""
    return all(p.op is Op.ABSENT or (p.op is Op.CONST and p.shape == norm.shape[-1:]) for p in norm.src[1:])


def keeps_rows(u: UOp) -> bool:
    """Whether `u` only picks or rearranges whole rows, along the last axis, of its first source."""
    if u.op not in (Op.VIEW, Op.GATHER) or not u.rank or u.shape[-1:] != u.src[0].shape[-1:]:
        return False
    if not isinstance(u.arg, Move):
        return bool(u.attrs["axis"] < u.src[0].rank - 1)
    return moves_rows(u.arg.view, u.shape[-1])


def moves_rows(view: View, row: Dim) -> bool:
    """Whether each run of `row` elements of the result is such a run of the source."""
    *outer, last = view.subs or (Sub(1, 1),)
    steps = (view.offset, last.length, *(sub.stride for sub in outer))
    return last.stride == 1 and all(dim.divide(step, row) is not None for step in steps)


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


def is_broadcast_along(constant: UOp, like: UOp, axes: Iterable[int]) -> bool:
    """Whether a value that broadcasts to `like` is the same all along `axes`."""
    shape = (1,) * (like.rank - constant.rank) + constant.shape
    return all(shape[axis] == 1 for axis in axes)


def folded(u: UOp) -> UOp:
    """`u` as a constant, if it is one."""
    return (u.is_constant and constant_value(u)) or u
