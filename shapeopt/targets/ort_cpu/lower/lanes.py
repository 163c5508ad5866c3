"""Kernels that pay for each run along the last axis, given longer runs."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.args import Type
from shapeopt.ir.ops import PRODUCTS, Op
from shapeopt.ir.uop import SMALL_BYTES, UOp
from shapeopt.passes.patterns.match import folded, standard_type
from shapeopt.rewrite.cost import elements, nbytes
from shapeopt.rewrite.stages import lower
from shapeopt.targets.ort_cpu.elementwise import is_worth_passes
from shapeopt.targets.ort_cpu.target import OrtCpu

LONGEST_SHORT_RUN = 8
LEAST_ROWS = 32
MOST_REPEATED = 1 << 16  # elements
MOST_DISCARDED = 2  # times what a Gather keeps


@lower.rule(Op.ADD, Op.SUB, Op.MUL, Op.DIV, target=OrtCpu)
def repeat_short_constant(u: UOp) -> UOp | None:
    """The CPU broadcasts one run at a time, so a constant for a few last channels is repeated along a whole row."""
    if u.rank < 3 or not is_worth_passes(u) or not isinstance(run := u.shape[-1], int):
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


@lower.rule(Op.NODE, target=OrtCpu)
def accumulate_down_columns(u: UOp) -> UOp | None:
    """The CPU's CumSum is scalar along the last axis, and vectorized along the one before it."""
    if standard_type(u) != "CumSum" or not u.is_typed or u.src[1].dims not in ((-1,), (u.rank - 1,)):
        return None
    if not (columns := _as_columns(u)):
        return None
    axis = u.src[1].constant(u.rank - 2)
    return _swapped(u.arena.make(Op.NODE, (columns, axis), u.arg, Type(u.dtype, columns.shape)))


@lower.rule(Op.GATHER, target=OrtCpu)
def gather_rows_of_transpose(u: UOp) -> UOp | None:
    """The CPU's Gather copies one element at a time along the last axis. Between two Transposes it copies rows."""
    x, indices = u.src
    if u.attrs["axis"] != x.rank - 1 or indices.rank != 1 or elements(x) > MOST_DISCARDED * elements(u):
        return None
    return (columns := _as_columns(u)) and _swapped(columns.apply(Op.GATHER, indices, axis=x.rank - 2))


def _as_columns(u: UOp) -> UOp | None:
    """The operand of `u` with its last two axes swapped, where those are large enough for a fast Transpose."""
    x = u.src[0]
    is_large = x.rank > 1 and is_worth_passes(u) and min(map(dim.typical, (*x.shape[-2:], u.shape[-1]))) >= LEAST_ROWS
    return _swapped(x) if is_large and not x.is_constant else None


def _swapped(x: UOp) -> UOp:
    return x.transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2))
