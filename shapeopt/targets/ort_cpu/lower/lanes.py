"""Kernels that pay for each run along the last axis, given longer runs."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.ops import FLOAT32, PRODUCTS, Op
from shapeopt.ir.uop import SMALL_BYTES, UOp
from shapeopt.passes.patterns.match import folded
from shapeopt.rewrite.cost import nbytes
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import repays_passes
from shapeopt.targets.ort_cpu.target import AnyCpu

LONGEST_SHORT_RUN = 8
LEAST_ROWS = 32
MOST_REPEATED = 1 << 16  # elements


@lower.rule(Op.ADD, Op.SUB, Op.MUL, Op.DIV, types=[FLOAT32], since=8, pays=repays_passes, target=AnyCpu)
def repeat_short_constant(u: UOp) -> Alternative | None:
    """The CPU broadcasts one run at a time, so a constant for a few last channels is repeated along a whole row."""
    if u.rank < 3 or not isinstance(run := u.shape[-1], int):
        return None
    row = u.shape[-2:]
    if not 1 < run <= LONGEST_SHORT_RUN or not 1 < (rows := dim.typical(row[0])) <= MOST_REPEATED // run:
        return None
    for x, constant in (u.src, u.src[::-1]):
        # A product's bias stays as it is, for the runtime to fuse.
        if constant.op is Op.CONST and constant.count == run == constant.shape[-1] and x.op not in PRODUCTS:
            repeated = constant.reshape((run,)).expand(row)
            repeated = folded(repeated) if nbytes(repeated) <= SMALL_BYTES else repeated
            result = u.redo(*(repeated if each is constant else x for each in u.src))
            return Alternative({u: result}, pays=rows >= LEAST_ROWS) if x.shape == u.shape else None
    return None
