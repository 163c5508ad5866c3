"""A reduction as runs of kept and of reduced axes: each of its stages is [outer, reduced, inner]."""

from __future__ import annotations

import itertools
from functools import singledispatch
from typing import NamedTuple

from shapeopt.ir import dim
from shapeopt.ir.dim import Dim, Shape, product
from shapeopt.ir.uop import UOp
from shapeopt.targets.ort.target import Ort, Splitting

# What the first stage computes, and the second.
STAGES = {"L1": ("L1", "Sum"), "SumSquare": ("SumSquare", "Sum"), "LogSum": ("Sum", "LogSum")}
LEAST_PIECE = 4


class AxisRun(NamedTuple):
    length: Dim
    is_reduced: bool


def runs_of(shape: Shape, axes: tuple[int, ...]) -> list[AxisRun]:
    marked = (AxisRun(size, axis in axes) for axis, size in enumerate(shape) if size != 1)
    groups = itertools.groupby(marked, key=lambda run: run.is_reduced)
    return [AxisRun(product(run.length for run in group), is_reduced) for is_reduced, group in groups]


def around(runs: list[AxisRun], index: int) -> tuple[Dim, int, Dim]:
    lengths = [run.length for run in runs]
    return product(lengths[:index]), dim.number(lengths[index]), product(lengths[index + 1 :])


def stage(x: UOp, kind: str, outer: Dim, length: int, inner: Dim) -> UOp:
    """An axis of length 1 would take the kernel off its path, so there is none."""
    return x.reshape([size for size in (outer, length, inner) if size != 1]).reduce(kind, [int(outer != 1)])


def divisor(length: int, settings: Splitting, others: Dim) -> int:
    least, most = settings.divisors
    most = min(most, length // LEAST_PIECE, settings.largest_intermediate // max(dim.typical(others), 1))
    return next((n for n in range(most, least - 1, -1) if length % n == 0), 1)


@singledispatch
def staged(target: Ort, u: UOp, runs: list[AxisRun]) -> UOp | None:
    """The reduction `u` in the stages that are fastest on this target, if it has any."""
    return None
