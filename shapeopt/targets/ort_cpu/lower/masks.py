"""Masks on attention scores. The CPU's Where makes three passes on one thread."""

from __future__ import annotations

import math

import numpy as np

from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.match import scalings
from shapeopt.rewrite.cost import elements
from shapeopt.rewrite.facts import is_finite
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import repays_passes
from shapeopt.targets.ort_cpu.target import AnyCpu

LEAST_REPEATS = 2  # how often the scores use each element of the mask


# A fill such as -1e4 stays: a score may lie below it, and an Add would not hide a score in a row that is all masked.
@lower.rule(
    Op.WHERE,
    types=[FLOAT32],
    since=8,
    pays=lambda u: repays_passes(u) and elements(u.src[0]) * LEAST_REPEATS <= elements(u),
    target=AnyCpu,
)
def cap_masked_scores(u: UOp) -> UOp | None:
    """On the CPU, scores that a mask sets to -inf or the lowest float are their Min with one small shared tensor."""
    mask, *branches = u.src
    for scores, fill in (branches, branches[::-1]):
        is_lowest = fill.uniform is not None and fill.uniform <= np.finfo(u.dtype).min
        if is_lowest and elements(scores) == elements(u) and any(x.op is Op.MATMUL for _, x in scalings(scores)):
            if not is_finite(scores):
                raise Declined("the mask may be there to hide an infinity or a NaN")
            caps = (u.constant(math.inf if branch is scores else fill.uniform) for branch in branches)
            capped = scores.apply(Op.MIN, mask.apply(Op.WHERE, *caps))
            return capped if capped.shape == u.shape else None  # the fill may have broadcast it
    return None
