"""How far up a slice may move, as a classifier's first token does, before the fused model has more kernels."""

from __future__ import annotations

from shapeopt.ir.args import Move
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.attention import Attention
from shapeopt.passes.patterns.linear import Linear
from shapeopt.passes.patterns.match import FURTHEST
from shapeopt.rewrite.ledger import Trade


def costs_fusion(trade: Trade) -> str | None:
    """The objection to moving a slice above a product. A smaller region is then tried."""
    if not all(map(_is_slice, trade.proposal)) or all(u.op is not Op.MATMUL for u in trade.dead):
        return None
    if sum(map(_is_slice, trade.born)) > sum(map(_is_slice, trade.dead)):
        return "it would take a further kernel to slice a second value"
    if sum(map(_is_self_attention, trade.born)) < sum(map(_is_self_attention, trade.dead)):
        return "the Attention kernel takes its queries, keys and values from one value"
    return None


def _is_slice(u: UOp) -> bool:
    return u.op is Op.VIEW and not u.is_constant and not u.arg_as(Move).view.covers


def _is_self_attention(u: UOp) -> bool:
    try:
        found = Attention.of(u) if u.op is Op.MATMUL else None
    except Declined:
        return False
    sources = {_projected(x) for x in (found.queries, found.keys, found.values)} if found else set()
    return len(sources) == 1 and None not in sources


def _projected(u: UOp) -> UOp | None:
    """What weights are applied to, where `u` is their product but for views, scales and biases."""
    for _ in range(FURTHEST):
        if linear := Linear.of(u):
            return linear.x
        varying = [x for x in u.src if not x.is_constant]
        if u.op not in (Op.VIEW, Op.ADD, Op.MUL, Op.DIV) or len(varying) != 1:
            break
        (u,) = varying
    return None
