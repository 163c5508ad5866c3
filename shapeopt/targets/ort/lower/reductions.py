"""Reductions in two stages, where one would be slow."""

from __future__ import annotations

import math
from collections.abc import Iterator

from shapeopt.ir import dim
from shapeopt.ir.args import Reduce
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT16, INT32, INT64, Op
from shapeopt.ir.target import Splitting
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.match import is_wide_float
from shapeopt.rewrite.registry import Proposal
from shapeopt.rewrite.stages import lower
from shapeopt.targets.ort.runs import LEAST_ELEMENTS, Run, runs_of
from shapeopt.targets.ort_cpu.lower.reductions import LEAST_FOR_COPY, LONG, MOST_CACHED, in_stages, whole
from shapeopt.targets.ort_gpu.stages import classic


@lower.regional_rule(Op.REDUCE, exact=False, must_pay=False)
def split_reduction(u: UOp, users: Users) -> Iterator[Proposal]:
    """A large reduction that would run on one thread, or element by element, becomes stages that do not."""
    x, reduction, target = u.src[0], u.arg_as(Reduce), u.arena.target
    kind, runs = reduction.kind, runs_of(x.shape, reduction.axes)
    lengths = dim.static(run.length for run in runs if run.is_reduced)
    if not target.splitting or reduction.pooled or not lengths or dim.typical(x.count) < LEAST_ELEMENTS:
        return
    is_choice = kind in ("Max", "Min") and u.dtype in (FLOAT16, INT32, INT64)
    if not (is_wide_float(u) or is_choice):  # onnxruntime sums integers as doubles, and clamps each result
        raise Declined(f"partial results in {u.dtype} could overflow or round")
    if staged := _staged(u, runs, target.splitting):
        yield {u: staged}
    # Partial means round where partial sums of whole numbers do not.
    if kind == "Mean" and (total := _staged(x.reduce("Sum", reduction.axes), runs, target.splitting)):
        yield {u: total.apply(Op.DIV, math.prod(lengths))}


def _staged(u: UOp, runs: list[Run], settings: Splitting) -> UOp | None:
    x, reduction = u.src[0], u.arg_as(Reduce)
    kind, lengths = reduction.kind, [dim.typical(run.length) for run in runs if run.is_reduced]
    if not u.arena.target.cpu:
        return classic(u, runs, settings)
    if len(runs) == 1:
        return whole(u, lengths[0], settings)
    is_strided = not runs[-1].is_reduced and max(lengths) >= LONG
    if kind in ("L1", "L2", "SumSquare") and is_strided and LEAST_FOR_COPY <= dim.typical(x.count) <= MOST_CACHED:
        terms = x.apply(Op.ABS) if kind == "L1" else x.apply(Op.MUL, x)
        summed = in_stages(terms, "Sum", runs, settings) or terms.reduce("Sum", reduction.axes)
        total = summed.reshape(u.shape)
        return total.apply(Op.SQRT) if kind == "L2" else total
    result = in_stages(x, kind, runs, settings)
    return result and result.reshape(u.shape)
