"""Among equal operators, the one whose onnxruntime kernel is fastest."""

from __future__ import annotations

from collections.abc import Iterator

from shapeopt.ir import dim
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.attention import zero_for_nan
from shapeopt.passes.patterns.formula import match
from shapeopt.rewrite.cost import elements
from shapeopt.rewrite.facts import is_finite
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import CPU, computes
from shapeopt.targets.ort_cpu.target import AnyCpu


def _has_wide_rows(norm: UOp) -> bool:
    return dim.typical(norm.shape[-1]) >= CPU.least_unfused_width


@lower.rule(Op.LAYER_NORM, types=[FLOAT32], since=8, pays=_has_wide_rows, target=AnyCpu)
def keep_add_out_of_norm(u: UOp) -> UOp | None:
    """The CPU's SkipLayerNormalization is slower than an Add and a norm, and a Sum is not fused into it."""
    x = u.src[0]
    if x.op is not Op.ADD or x.rank not in (2, 3) or any(part.rank < 2 for part in x.src):
        return None
    return u.redo(x.src[0].apply(Op.SUM, x.src[1]).labelled_like(x), *u.src[1:]).from_nodes_of(u)


@lower.rule(Op.SOFTMAX, Op.LOG_SOFTMAX, pays=computes(CPU.least_for_change), target=AnyCpu)
def flatten_behind_softmax(u: UOp) -> UOp | None:
    """The CPU's Softmax swaps its axis with the last one. That goes element by element unless they are neighbours."""
    axis, x = u.attrs["axis"], u.src[0]
    if axis >= u.rank - 2 or 0 in u.shape:
        return None
    flat = x.reshape((*u.shape[: axis + 1], dim.product(u.shape[axis + 1 :])))
    return u.redo(flat).from_nodes_of(u).reshape(u.shape)


@lower.regional_rule(Op.WHERE, target=AnyCpu)
def zero_nan_weights_in_one_pass(u: UOp, users: Users) -> Iterator[Alternative]:
    """A Softmax is never negative, so `Where(IsNaN(p), 0, p)` is a ThresholdedRelu at 0.

    Where a mask may fill a row with -inf, the shorter row of attention's result is zeroed instead, since a row of
    weights is NaN all along or nowhere.
    """
    found = match(u, zero_for_nan)
    if not found or (p := found[0]).op is not Op.SOFTMAX:
        return
    if u.dtype == FLOAT32 and u.arena.dialect.opset >= 10:
        yield Alternative({u: p.map("ThresholdedRelu", alpha=0.0)}, "ThresholdedRelu")
    if (product := users.only(u)) and _weighs_finite_values(product, u, p):
        is_cheaper = elements(u) >= max(2 * elements(product), CPU.least_for_moves)
        yield Alternative({product: _zeroed_rows(product, p)}, "after the product", pays=is_cheaper)


def _weighs_finite_values(product: UOp, weights: UOp, softmax: UOp) -> bool:
    """Whether `product` multiplies the rows of `weights` by finite values."""
    if product.op is not Op.MATMUL or product.src[0] is not weights or softmax.attrs["axis"] != softmax.rank - 1:
        return False
    values = product.src[1]
    if values is weights or min(weights.rank, values.rank) < 2 or not dim.at_most(1, weights.shape[-1]):
        return False
    return is_finite(values)


def _zeroed_rows(product: UOp, softmax: UOp) -> UOp:
    is_nan = softmax.narrow(softmax.rank - 1, 0, 1).apply(Op.IS_NAN)
    unguarded = product.redo(softmax, product.src[1]).from_nodes_of(product)
    return is_nan.apply(Op.WHERE, product.constant(0), unguarded)
