"""Kernels that pay for each run along the last axis, given longer runs."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.args import Type
from shapeopt.ir.ops import FLOAT32, PRODUCTS, Op
from shapeopt.ir.uop import SMALL_BYTES, UOp
from shapeopt.passes.patterns.match import folded
from shapeopt.rewrite.cost import elements, nbytes
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import repays_passes
from shapeopt.targets.ort_cpu.target import AnyCpu

LONGEST_SHORT_RUN = 8
LEAST_ROWS = 32
MOST_REPEATED = 1 << 16  # elements
MOST_DISCARDED = 2  # times what a Gather keeps


@lower.rule(Op.ADD, Op.SUB, Op.MUL, Op.DIV, types=[FLOAT32], since=8, pays=repays_passes, target=AnyCpu)
def repeat_short_constant(u: UOp) -> UOp | None:
    """The CPU broadcasts one run at a time, so a constant for a few last channels is repeated along a whole row."""
    if u.rank < 3 or not isinstance(run := u.shape[-1], int):
        return None
    row = u.shape[-2:]
    if not 1 < run <= LONGEST_SHORT_RUN or not LEAST_ROWS <= dim.typical(row[0]) <= MOST_REPEATED // run:
        return None
    for x, constant in (u.src, u.src[::-1]):
        # A product's bias stays as it is, for the runtime to fuse.
        if constant.op is Op.CONST and constant.count == run == constant.shape[-1] and x.op not in PRODUCTS:
            repeated = constant.reshape((run,)).expand(row)
            repeated = folded(repeated) if nbytes(repeated) <= SMALL_BYTES else repeated
            return u.redo(*(repeated if each is constant else x for each in u.src)) if x.shape == u.shape else None
    return None


def _has_large_matrices(u: UOp) -> bool:
    """Whether the last two axes of its operand are large enough for a fast Transpose."""
    x = u.src[0]
    is_large = repays_passes(u) and x.is_typed and x.rank > 1 and u.rank > 0 and not x.is_constant
    return is_large and min(map(dim.typical, (*x.shape[-2:], u.shape[-1]))) >= LEAST_ROWS


@lower.rule("CumSum", types=[FLOAT32], pays=_has_large_matrices, target=AnyCpu)
def accumulate_down_columns(u: UOp) -> UOp | None:
    """The CPU's CumSum is scalar along the last axis, and vectorized along the one before it."""
    if u.rank < 2 or not u.src[0].is_typed or u.src[1].dims not in ((-1,), (u.rank - 1,)):
        return None
    columns, axis = _swapped(u.src[0]), u.src[1].constant(u.rank - 2)
    return _swapped(u.arena.make(Op.NODE, (columns, axis), u.arg, Type(u.dtype, columns.shape)))


@lower.rule(
    Op.GATHER,
    types=[FLOAT32],
    pays=lambda u: _has_large_matrices(u) and elements(u.src[0]) <= MOST_DISCARDED * elements(u),
    target=AnyCpu,
)
def gather_rows_of_transpose(u: UOp) -> UOp | None:
    """The CPU's Gather copies one element at a time along the last axis. Between two Transposes it copies rows."""
    x, indices = u.src
    if x.rank < 2 or u.attrs["axis"] != x.rank - 1 or indices.rank != 1:
        return None
    return _swapped(_swapped(x).gather(indices, axis=x.rank - 2))


def _swapped(x: UOp) -> UOp:
    return x.transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2))
