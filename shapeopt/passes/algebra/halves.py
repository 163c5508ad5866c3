"""Folds in float16, whose new weights are worked out in float64 and checked against its narrow range."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT16, FLOAT64, Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns import guards
from shapeopt.passes.patterns.affine import batch_norm_constants
from shapeopt.passes.patterns.linear import Linear
from shapeopt.passes.patterns.match import along, operand_pairs
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import algebra


@algebra.regional_rule(Op.MUL, Op.DIV, Op.BATCH_NORM, types=[FLOAT16], exact=False, must_pay=True)
def fold_in_float16(u: UOp, users: Users) -> Iterator[Proposal]:
    """In float16, a scale or a BatchNormalization goes into the layer right before it, or a scale into the next."""
    if u.is_constant or not (found := _affine(u)):
        return
    x, scale, shift = found
    if (linear := Linear.ending_in(x, users)) and (factors := along(scale, u, linear.axis)):
        guards.require_half_range(linear.weight, linear.rows(linear.weight.values) * factors.values[:, None])
        bias = linear.bias.values * factors.values if linear.bias else None
        if shift and (offsets := along(shift, u, linear.axis)):
            bias = offsets.values + (0 if bias is None else bias)
        if bias is not None and not (np.abs(bias) < guards.LARGEST_OFFSET).all():
            raise Declined("the bias would be too coarse in float16")
        scaled = replace(linear, bias=None).scale_outputs(factors)
        yield {u: replace(scaled, bias=None if bias is None else u.constant(bias)).build()}
    linear = Linear.of(user, users) if not shift and (user := users.only(u)) else None
    if linear and linear.x is u and (factors := along(scale, u, linear.axis)):
        guards.require_half_range(linear.weight, linear.rows(linear.weight.values) * linear.per_term(factors.values))
        yield {linear.result: replace(linear.scale_inputs(factors), x=x).build()}


def _affine(u: UOp) -> tuple[UOp, UOp, UOp | None] | None:
    """`x`, `scale` and `shift` with `u == x * scale + shift`. The constants are float64."""
    if u.op is Op.BATCH_NORM:
        found = batch_norm_constants(u)
        return found and (u.src[0], u.arena.const(found[0]), u.arena.const(found[1]))
    for x, factor in operand_pairs(u, u.op):
        if factor.op is Op.CONST and x.shape == u.shape and (u.op is Op.MUL or factor.values.all()):
            values = factor.values.astype(FLOAT64)
            return x, u.arena.const(np.asarray(values if u.op is Op.MUL else 1 / values)), None
    return None
