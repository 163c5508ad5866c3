"""Among equal operators, the one whose onnxruntime kernel is fastest."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import elements
from shapeopt.rewrite.facts import local_facts, may_be_infinite, may_make_nan
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import lower
from shapeopt.targets.ort_cpu.target import OrtCpu

LEAST_FLATTENED = 1024  # elements
LEAST_GUARDED = 8192


@lower.rule(Op.LAYER_NORM, target=OrtCpu)
def keep_add_out_of_norm(u: UOp) -> UOp | None:
    """The CPU's SkipLayerNormalization is slower than an Add and a norm, and a Sum is not fused into it."""
    x = u.src[0]
    is_skip = x.op is Op.ADD and x.rank in (2, 3) and all(part.rank > 1 for part in x.src) and u.dtype == FLOAT32
    if not is_skip or u.arena.dialect.opset < 8:
        return None
    return u.redo(x.src[0].apply(Op.SUM, x.src[1]).labelled_like(x), *u.src[1:]).from_nodes_of(u)


def is_worth_flattening(softmax: UOp) -> bool:
    return softmax.attrs["axis"] < softmax.rank - 2 and elements(softmax) >= LEAST_FLATTENED and 0 not in softmax.shape


@lower.rule(Op.SOFTMAX, Op.LOG_SOFTMAX, target=OrtCpu, uncovers=True)
def flatten_behind_softmax(u: UOp) -> UOp | None:
    """The CPU's Softmax swaps its axis with the last one. That goes element by element unless they are neighbours."""
    axis, x = u.attrs["axis"], u.src[0]
    if not is_worth_flattening(u):
        return None
    flat = x.reshape((*u.shape[: axis + 1], dim.product(u.shape[axis + 1 :])))
    return u.redo(flat).from_nodes_of(u).reshape(u.shape)


@lower.choice(Op.WHERE, target=OrtCpu)
def zero_nan_weights_in_one_pass(u: UOp, users: Users) -> Iterator[Alternative]:
    """A Softmax is never negative, so `Where(IsNaN(p), 0, p)` is a ThresholdedRelu at 0.

    OpenVINO's keeps a NaN, so only `--tune` picks it where a mask may fill a row with -inf. There, since a row of
    weights is NaN all along or nowhere, the shorter row of attention's result is zeroed instead.
    """
    test, zero, p = u.src
    is_guard = test.op is Op.IS_NAN and test.src[0] is p and p.op is Op.SOFTMAX and zero.uniform == 0
    if is_guard and p.shape == u.shape and u.dtype == FLOAT32 and u.arena.dialect.opset >= 10:
        has_finite_mask = local_facts(p.src[0]).fill <= float(np.finfo(FLOAT32).max)
        relu = p.apply(Op.MAP, op_type="ThresholdedRelu", alpha=0.0)
        yield Alternative("ThresholdedRelu", lambda: {u: relu}, has_finite_mask, is_measured=True)
    product = users.only(u)
    if is_guard and p.shape == u.shape and product and _has_shorter_rows(product, u, p):
        yield Alternative("after the product", lambda: {product: _zeroed_rows(product, p)}, is_measured=True)


def _has_shorter_rows(product: UOp, weights: UOp, softmax: UOp) -> bool:
    """Whether `product` multiplies the rows of `weights` by finite values, and is much cheaper to pass over."""
    if product.op is not Op.MATMUL or product.src[0] is not weights or softmax.attrs["axis"] != softmax.rank - 1:
        return False
    values = product.src[1]
    if values is weights or min(weights.rank, values.rank) < 2 or not dim.at_most(1, weights.shape[-1]):
        return False
    is_cheaper = elements(weights) >= max(2 * elements(product), LEAST_GUARDED)
    return is_cheaper and not may_be_infinite(values) and not may_make_nan(values)


def _zeroed_rows(product: UOp, softmax: UOp) -> UOp:
    is_nan = softmax.narrow(softmax.rank - 1, 0, 1).apply(Op.IS_NAN)
    unguarded = product.redo(softmax, product.src[1]).from_nodes_of(product)
    return is_nan.apply(Op.WHERE, product.constant(0), unguarded)
