"""Clip, Relu, and Max or Min with a number, as one kind of operator."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from shapeopt.ir.ops import FLOAT16, FLOAT32, FLOAT64, INT32, INT64, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.match import with_number
from shapeopt.rewrite.stages import simplify

CLIP_SINCE = {FLOAT16: 1, FLOAT32: 1, FLOAT64: 12, INT32: 12, INT64: 12}  # the opset from which there is a kernel


class Clamp(NamedTuple):
    """`min(max(x, low), high)`."""

    x: UOp
    low: float
    high: float

    def then(self, outer: Clamp) -> Clamp:
        low, high = (min(max(bound, outer.low), outer.high) for bound in (min(self.low, self.high), self.high))
        return Clamp(self.x, low, high)


def _limits(u: UOp) -> tuple[float, float]:
    """The bounds that hold nothing back."""
    return (-math.inf, math.inf) if u.dtype.kind == "f" else (np.iinfo(u.dtype).min, np.iinfo(u.dtype).max)


def clamp_of(u: UOp) -> Clamp | None:
    if u.op not in (Op.RELU, Op.MAX, Op.MIN, Op.CLIP):
        return None
    lowest, highest = _limits(u)
    if u.op is Op.RELU:
        return Clamp(u.src[0], 0, highest)
    if found := with_number(u, Op.MAX):
        return Clamp(*found, highest)
    if found := with_number(u, Op.MIN):
        return Clamp(found[0], lowest, found[1])
    if u.op is not Op.CLIP or (u.dtype == FLOAT16 and u.arena.absent in u.src):
        return None
    # A missing bound is the largest finite number (for float16 on the CPU, that of float32).
    finite = np.nan_to_num(np.array([lowest, highest], u.dtype)).tolist()
    low, high = (far if bound.op is Op.ABSENT else bound.uniform for bound, far in zip(u.src[1:], finite))
    return None if low is None or high is None else Clamp(u.src[0], low, high)


@simplify.rule(Op.CLIP, Op.RELU, Op.MAX, Op.MIN)
def merge_clamps(u: UOp) -> UOp | None:
    """Clip, Relu, and Max or Min with a number, one after another, are one Clip or one Relu."""
    if u.arena.dialect.opset < CLIP_SINCE.get(u.dtype, math.inf) or not (outer := clamp_of(u)):
        return None
    inner = clamp_of(outer.x)
    x, low, high = inner.then(outer) if inner else outer
    if (low, high) == _limits(u):
        return x
    if (low, high) == (0, math.inf):
        return x.relu()
    return x.apply(Op.CLIP, low, high) if inner else None
