"""Rewrites after which a model quantizes worse."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np

from shapeopt.ir.graph import bodies
from shapeopt.ir.operators import op_type, operators
from shapeopt.ir.ops import Op, Role
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import elements
from shapeopt.rewrite.ledger import Trade
from shapeopt.rewrite.rounding.constants import peak

LEAST_QUANTIZED = 4096  # weights; a quantizer gains nothing on a smaller matrix
MOST_COARSENING, MOST_BY_BATCH_NORM = 1.25, 2  # the factor by which the weights' noise in int8 may grow
NODE_BYTES = 400  # in a quantized file, with its names and its share of the nodes that the quantizer adds
EVEN = 1.1  # scales that differ by less need no look at the weights
OUTLIER_ROOM = 2  # how much a faint input channel may be raised before it is taken to set the inputs' range


def makes_conv(trade: Trade) -> bool:
    return _added(trade, Op.CONV) > 0 > _added(trade, Op.MATMUL) + _added(trade, Op.GEMM)


def makes_gemm(trade: Trade) -> bool:
    return _added(trade, Op.GEMM) > 0 > _added(trade, Op.MATMUL)


def hides_matrices(trade: Trade) -> bool:
    """Whether a GRU or an RNN, which no quantizer takes, keeps more bytes in float32 than the unrolled nodes took.

    Quantizers do not look into the body of a loop either.
    """
    layers = [u for u in trade.born if op_type(u) in ("GRU", "RNN")]
    if not layers or any(map(bodies, trade.dead)):
        return False
    weights = sum(n for u in layers for w in u.src[1:3] if (n := elements(w)) >= LEAST_QUANTIZED)
    return 3 * weights > NODE_BYTES * sum(len(operators(u)) for u in trade.dead)


def _added(trade: Trade, op: Op) -> int:
    return _weights(trade.born, op) - _weights(trade.dead, op)


def _weights(values: Iterable[UOp], op: Op) -> int:
    """How many the matrices have that `op` applies among `values`. Those of a Conv count if it is pointwise."""
    matrices = (u.src[1] for u in values if u.op is op and u.src[1].is_constant and not u.is_constant)
    return sum(n for w in matrices if (n := elements(w)) >= LEAST_QUANTIZED and set(w.shape[2:]) <= {1})


def coarsens_weights(trade: Trade) -> bool:
    """A matrix has one step for all of its weights, where filters have one for each channel."""
    products = (
        u for u in trade.born if u.op in (Op.MATMUL, Op.GEMM) and _weights([u], u.op) and u.src[1] in trade.born
    )
    # A BatchNormalization is folded before quantizing anyway, and its layer's noise is mostly that of the inputs.
    most = MOST_BY_BATCH_NORM if any(u.op is Op.BATCH_NORM for u in trade.dead) else MOST_COARSENING
    return any(_coarsening(u.src[1], u.relation.links[1].index(Role.CONTRACTED), trade.dead) > most for u in products)


def _coarsening(weight: UOp, input_axis: int, originals: Collection[UOp]) -> float:
    """The factor by which the noise has grown on the way from `originals` to `weight`, as `Linear` derives it."""
    match () if weight in originals or weight.rank != 2 else weight.arena.derivations.get(weight):
        case ("scaled", axis, _), old, scale:
            factor, sources = _by_scaling(old, scale, axis, of_inputs=axis == input_axis), [old]
        case ("joined", _), *sources:  # they all get the step of the one with the largest weight
            peaks = np.maximum([peak(part) for part in sources], 1e-30)
            factor = float(np.sqrt(np.average((peaks.max() / peaks) ** 2, weights=list(map(elements, sources)))))
        case ("absorbed", _), old, unit, bias:
            bound = 1 + peak(unit) * peak(bias) / max(peak(old), 1e-30)
            factor, sources = bound if bound <= EVEN else peak(weight) / max(peak(old), 1e-30), [old]
        case _:
            return 1
    return factor * max(_coarsening(source, input_axis, originals) for source in sources)


def _by_scaling(matrix: UOp, scale: UOp, axis: int, *, of_inputs: bool) -> float:
    sizes = np.abs(scale.values.astype(np.float64))
    if sizes.max() <= EVEN * sizes.min():
        return 1
    values = matrix.values
    if not (peaks := np.maximum(values.max(1 - axis), -values.min(1 - axis)).astype(np.float64)).any():
        return 1
    typical = np.sqrt(np.mean(sizes**2))
    # Training gives a small scale to a channel with huge values, and the inputs are then quantized without it.
    inputs = typical / max(OUTLIER_ROOM * sizes.min(), 1e-30) if of_inputs else 0
    return float(max((peaks * sizes).max() / (peaks.max() * typical), inputs))
