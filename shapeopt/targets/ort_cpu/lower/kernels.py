"""Among equal operators, the one whose onnxruntime kernel is fastest."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import elements
from shapeopt.rewrite.stages import lower
from shapeopt.targets.ort_cpu.target import OrtCpu

LEAST_FLATTENED = 1024  # elements


@lower.rule(Op.LAYER_NORM, target=OrtCpu)
def keep_add_out_of_norm(u: UOp) -> UOp | None:
    """The CPU's SkipLayerNormalization is slower than an Add and a norm, and a Sum is not fused into it."""
    x = u.src[0]
    is_skip = x.op is Op.ADD and x.rank in (2, 3) and all(part.rank > 1 for part in x.src) and u.dtype == FLOAT32
    if not is_skip or u.arena.dialect.opset < 8:
        return None
    return u.redo(x.src[0].apply(Op.SUM, x.src[1]).labelled_like(x), *u.src[1:]).from_nodes_of(u)


@lower.rule(Op.SOFTMAX, Op.LOG_SOFTMAX, target=OrtCpu)
def flatten_behind_softmax(u: UOp) -> UOp | None:
    """The CPU's Softmax swaps its axis with the last one. That goes element by element unless they are neighbours."""
    axis, x = u.attrs["axis"], u.src[0]
    if axis >= u.rank - 2 or elements(u) < LEAST_FLATTENED or 0 in u.shape:
        return None
    flat = x.reshape((*u.shape[: axis + 1], dim.product(u.shape[axis + 1 :])))
    return u.redo(flat).from_nodes_of(u).reshape(u.shape)


@lower.rule(Op.WHERE, target=OrtCpu)
def zero_nan_weights_in_one_pass(u: UOp) -> UOp | None:
    """A Softmax is never negative, so `Where(IsNaN(p), 0, p)` is a ThresholdedRelu at 0."""
    test, zero, p = u.src
    is_guard = test.op is Op.IS_NAN and test.src[0] is p and p.op is Op.SOFTMAX and zero.uniform == 0
    if not (is_guard and p.shape == u.shape and u.dtype == FLOAT32):
        return None
    return p.apply(Op.MAP, op_type="ThresholdedRelu", alpha=0.0) if u.arena.dialect.opset >= 10 else None
