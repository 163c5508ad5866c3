"""Reductions in two stages, where one would be slow."""

from __future__ import annotations

import math
from collections.abc import Iterator

from shapeopt.ir import dim
from shapeopt.ir.args import Reduce
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT16, INT32, INT64, Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.match import is_wide_float
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import lower
from shapeopt.targets.ort.runs import LEAST_ELEMENTS, runs_of, staged
from shapeopt.targets.ort.target import Ort


@lower.regional_rule(Op.REDUCE, exact=False, must_pay=False, target=Ort)
def split_reduction(u: UOp, users: Users) -> Iterator[Proposal]:
    """A large reduction that would run on one thread, or element by element, becomes stages that do not."""
    x, reduction, target = u.src[0], u.arg_as(Reduce), Ort.of(u)
    kind, runs = reduction.kind, runs_of(x.shape, reduction.axes)
    lengths = dim.static(run.length for run in runs if run.is_reduced)
    if reduction.pooled or not lengths or dim.typical(x.count) < LEAST_ELEMENTS:
        return
    is_choice = kind in ("Max", "Min") and u.dtype in (FLOAT16, INT32, INT64)
    if not (is_wide_float(u) or is_choice):  # onnxruntime sums integers as doubles, and clamps each result
        raise Declined(f"partial results in {u.dtype} could overflow or round")
    if result := staged(target, u, runs):
        yield {u: result}
    # Partial means round where partial sums of whole numbers do not.
    if kind == "Mean" and (total := staged(target, x.reduce("Sum", reduction.axes), runs)):
        yield {u: total.apply(Op.DIV, math.prod(lengths))}
