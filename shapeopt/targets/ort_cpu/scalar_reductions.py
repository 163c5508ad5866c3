"""Reductions that the CPU runs as scalar loops, from those that it vectorizes.

Each step of such a loop waits for the one before it, unless the loops are so short that several overlap.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Reduce
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import elements
from shapeopt.targets.cpu import CPU
from shapeopt.targets.ort.runs import AxisRun, around, stage

Reducer = Callable[[UOp, str, Sequence[int]], UOp]  # makes a reduction, in stages where those are faster

MOST_CACHED = CPU.cache_bytes // 8  # elements; past this, a further pass goes to memory
LEAST_WAITING = 96  # terms; shorter loops overlap as they are
SHORT_LOOPS = (16, 15, 14, 13, 12, 17, 18, 19, 20, 11, 10, 21, 22, 23, 24, 9, 8)  # the fastest first
NORMS = ("L1", "L2", "SumSquare")


def vectorized(u: UOp, runs: list[AxisRun], reduce: Reducer) -> UOp | None:
    x, kind = u.src[0], u.arg_as(Reduce).kind
    is_wide = dim.typical(runs[-1].length) >= CPU.vector
    if kind == "LogSumExp":
        return _log_sum_exp(u, reduce) if u.dtype == FLOAT32 and is_wide and elements(x) <= MOST_CACHED else None
    longest = max(dim.typical(run.length) for run in runs if run.is_reduced)
    if len(runs) == 1 or longest < LEAST_WAITING or elements(x) < CPU.least_for_stage_pass:
        return None  # a reduction of everything is vectorized, whatever its kind
    if kind == "Prod":
        return _in_short_loops(u, runs, kind, kind, reduce)
    if kind not in NORMS:
        return None
    total = _in_short_loops(u, runs, "L1" if kind == "L1" else "SumSquare", "Sum", reduce)
    total = total or _from_terms(u, runs, reduce)
    return total.sqrt() if total and kind == "L2" else total


def _in_short_loops(u: UOp, runs: list[AxisRun], first: str, second: str, reduce: Reducer) -> UOp | None:
    """Pieces of the last run, which need no copy of the input."""
    if not runs[-1].is_reduced:
        return None
    outer, length, _ = around(runs, len(runs) - 1)
    # The next run would take out the Reshape to a piece that is whole axes, and so not leave the result alone.
    whole_axes = {dim.product(u.src[0].shape[axis:]) for axis in range(u.rank)}
    piece = next((n for n in SHORT_LOOPS if length % n == 0 and n not in whole_axes), None)
    if length < LEAST_WAITING or not piece:
        return None
    partial = stage(u.src[0], first, outer * (length // piece), piece, 1)
    shape = [*(run.length for run in runs[:-1]), length // piece]
    axes = [axis for axis, run in enumerate(runs) if run.is_reduced]
    return reduce(partial.reshape(shape), second, axes).reshape(u.shape)


def _from_terms(u: UOp, runs: list[AxisRun], reduce: Reducer) -> UOp | None:
    """A pass of its own makes the terms of a norm, if their sum is then vectorized."""
    x, reduction, last = u.src[0], u.arg_as(Reduce), dim.typical(runs[-1].length)
    if elements(x) > MOST_CACHED or (runs[-1].is_reduced and last < LEAST_WAITING):
        return None
    terms = abs(x) if reduction.kind == "L1" else x * x
    total = reduce(terms, "Sum", reduction.axes)
    is_staged = total is not terms.reduce("Sum", reduction.axes)
    return total if is_staged or (last >= CPU.vector and sum(run.is_reduced for run in runs) == 1) else None


def _log_sum_exp(u: UOp, reduce: Reducer) -> UOp:
    """The shift is finite, so that an infinite term, or a row that is all masked, gives the infinity that it did."""
    x, axes, largest = u.src[0], u.arg_as(Reduce).axes, float(np.finfo(FLOAT32).max)
    shift = reduce(x, "Max", axes).apply(Op.CLIP, -largest, largest)
    return reduce((x - shift).exp(), "Sum", axes).log() + shift
