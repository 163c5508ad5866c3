"""Ways in which a rewrite that is right can do harm where the model goes next."""

from __future__ import annotations

from collections.abc import Iterable

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Pool
from shapeopt.ir.generate import PORTABLE_RANK
from shapeopt.ir.operators import operators
from shapeopt.ir.ops import ELEMENTWISE, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.gates import MISREAD_GATE, is_swish_gate
from shapeopt.passes.patterns.match import FURTHEST, either_order, standard_type
from shapeopt.passes.patterns.quantization import coarsening
from shapeopt.rewrite.cost import elements
from shapeopt.rewrite.ledger import Trade

LEAST_QUANTIZED = 4096  # weights; a quantizer gains nothing on a smaller matrix
MOST_COARSENING, MOST_BY_BATCH_NORM = 1.25, 2  # the factor by which the weights' noise in int8 may grow
MOST_POOLED_IMAGES = 65535  # in one batch of CUDA's AveragePool


def harm(trade: Trade) -> str | None:
    """What no target may do by default."""
    return _hides_matmul(trade) or _coarsens_weights(trade) or _trips_opencv(trade)


def uncommon(trade: Trade) -> str | None:
    """A spelling that exporters do not write, so that converters and GPU providers refuse it or split it up."""
    if trade.new_rank > PORTABLE_RANK:
        return f"converters take no tensor of rank {trade.new_rank}"
    return _splits_einsum(trade) or _makes_odd_pool(trade)


def _weights(values: Iterable[UOp], op: Op) -> int:
    """How many the matrices have that `op` applies among `values`. Those of a Conv count if it is pointwise."""
    matrices = (u.src[1] for u in values if u.op is op and u.src[1].is_constant and not u.is_constant)
    return sum(n for w in matrices if (n := elements(w)) >= LEAST_QUANTIZED and set(w.shape[2:]) <= {1})


def _hides_matmul(trade: Trade) -> str | None:
    matmul, gemm, conv = (_weights(trade.born, op) - _weights(trade.dead, op) for op in (Op.MATMUL, Op.GEMM, Op.CONV))
    if conv > 0 > matmul + gemm:
        return "once quantized, a Conv is far slower than a MatMul"
    return "the int4 quantizer takes a MatMul and not a Gemm" if gemm > 0 > matmul else None


def _coarsens_weights(trade: Trade) -> str | None:
    matrices = {u.src[1] for u in trade.born if u.op in (Op.MATMUL, Op.GEMM) and _weights([u], u.op)}
    weights = matrices.intersection(trade.born)
    # A BatchNormalization is folded before quantizing anyway, and its layer's noise is mostly that of the inputs.
    most = MOST_BY_BATCH_NORM if any(u.op is Op.BATCH_NORM for u in trade.dead) else MOST_COARSENING
    if any(coarsening(weight, trade.dead) > most for weight in weights):
        return "the weights would lose accuracy in int8"
    return None


def _trips_opencv(trade: Trade) -> str | None:
    if any(map(_is_odd_instance_norm, trade.born)) and all(u.op is not Op.INSTANCE_NORM for u in trade.dead):
        return "OpenCV takes an InstanceNormalization after a Conv only in 2-D"
    uncovers_gate = any(old.op is Op.VIEW and is_swish_gate(new) for old, new in trade.proposal.items())
    if uncovers_gate or sum(map(_looks_like_swish, trade.born)) > sum(map(_looks_like_swish, trade.dead)):
        return MISREAD_GATE
    return None


def _is_odd_instance_norm(u: UOp) -> bool:
    return u.op is Op.INSTANCE_NORM and u.rank != 4 and _is_convolved(u.src[0], FURTHEST)


def _is_convolved(u: UOp, depth: int) -> bool:
    keeps_layout = depth > 0 and (u.op in ELEMENTWISE or u.op in (Op.POOL, Op.BATCH_NORM, Op.CONCAT))
    return isinstance(u.arg, Conv) or (keeps_layout and any(_is_convolved(x, depth - 1) for x in set(u.src)))


def _looks_like_swish(u: UOp) -> bool:
    return any(is_swish_gate(gate) and gate.src[0] is not x for x, gate in either_order(u, Op.MUL))


def _splits_einsum(trade: Trade) -> str | None:
    if not any(standard_type(u) == "Einsum" for u in trade.proposal):
        return None
    added, removed = (sum(len(operators(u)) for u in side) for side in (trade.born, trade.dead))
    return "it would take more kernels than the Einsum" if added > removed else None


def _makes_odd_pool(trade: Trade) -> str | None:
    added, removed = (set(filter(None, map(_oddity, side))) for side in (trade.born, trade.dead))
    return min(added - removed, default=None)


def _oddity(u: UOp) -> str | None:
    if not isinstance(u.arg, Pool):
        return None
    if set(u.arg.window.dilations) != {1}:
        return "TensorRT and CoreML refuse a dilated pool"
    if u.rank != 4:
        return "CoreML takes only 2-D pools"
    is_too_many = u.arg.kind == "Mean" and dim.typical(u.shape[0]) > MOST_POOLED_IMAGES
    return "CUDA refuses an AveragePool of so large a batch" if is_too_many else None
