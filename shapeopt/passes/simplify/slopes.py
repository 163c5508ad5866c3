"""A PRelu that has one slope."""

from __future__ import annotations

from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.stages import simplify


@simplify.rule("PRelu", types=[FLOAT32])
def prelu_as_leaky_relu(u: UOp) -> UOp | None:
    """A PRelu with one slope is a LeakyRelu, which runtimes fuse into the layer before it."""
    if u.shape != u.src[0].shape:
        return None
    slope = u.src[1].uniform
    return u.src[0].apply(Op.LEAKY_RELU, alpha=slope) if slope is not None and abs(slope) < float("inf") else None
