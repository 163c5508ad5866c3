"""Among equal operators, the one whose onnxruntime kernel is fastest."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from shapeopt.ir.graph import Users
from shapeopt.ir.ops import ELEMENTWISE, FLOAT32, Op
from shapeopt.ir.rules import Proposal
from shapeopt.ir.uop import UOp
from shapeopt.passes.algebra.lines import line_of
from shapeopt.passes.match import along
from shapeopt.passes.stages import lower

BLOCK = 16  # channels in one block of the CPU's layout for convolutions


@lower.rule(Op.LAYER_NORM)
def keep_add_out_of_norm(u: UOp) -> UOp | None:
    """The CPU's SkipLayerNormalization is slower than an Add and a norm, and a Sum is not fused into it."""
    x = u.src[0]
    is_skip = x.op is Op.ADD and x.rank in (2, 3) and all(part.rank > 1 for part in x.src) and u.dtype == FLOAT32
    if not u.arena.target.cpu or not is_skip or u.arena.dialect.opset < 8:
        return None
    return u.redo(x.src[0].apply(Op.SUM, x.src[1]).labelled_like(x), *u.src[1:]).from_nodes_of(u)


@lower.rule(Op.WHERE)
def zero_nan_weights_in_one_pass(u: UOp) -> UOp | None:
    """A Softmax is never negative, so `Where(IsNaN(p), 0, p)` is a ThresholdedRelu at 0."""
    test, zero, p = u.src
    is_guard = test.op is Op.IS_NAN and test.src[0] is p and p.op is Op.SOFTMAX and zero.uniform == 0
    if not (u.arena.target.cpu and is_guard and p.shape == u.shape and u.dtype == FLOAT32):
        return None
    return p.apply(Op.MAP, op_type="ThresholdedRelu", alpha=0.0) if u.arena.dialect.opset >= 10 else None


def follows_conv(u: UOp, depth: int = 3) -> bool:
    """Whether `u` is likely to be in the CPU's blocked layout."""
    return u.op is Op.CONV or (depth > 0 and u.op in ELEMENTWISE and any(follows_conv(x, depth - 1) for x in u.src))


@lower.regional_rule(Op.ADD, Op.SUB, must_pay=False, exact=False)
def line_as_batch_norm(u: UOp, users: Users) -> Iterator[Proposal]:
    """On the CPU, a scale and shift of image channels is one BatchNormalization, which keeps a Conv's layout."""
    if not u.arena.target.cpu or u.rank != 4 or u.dtype != FLOAT32 or not (line := line_of(u)):
        return
    inner = line_of(line.x) if users.only(line.x) else None
    if inner and inner.scale and not inner.shift:
        line = inner.then(line)
    elif not (follows_conv(line.x) and any(user.op is Op.CONV for user in users[u])):
        return
    scale, shift = (along(part or u.constant(1), u, 1) for part in line[1:])
    if scale and shift:
        mean, variance = (u.constant(np.full(scale.values.shape, value)) for value in (0, 1))
        yield {u: line.x.apply(Op.BATCH_NORM, scale, shift, mean, variance, epsilon=0.0)}
