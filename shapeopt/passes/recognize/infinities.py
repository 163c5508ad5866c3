"""Whether the graph itself may put an infinity into a value, as masks do."""

from __future__ import annotations

import numpy as np

from shapeopt.ir.args import Node, Reduce
from shapeopt.ir.graph import toposort
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp

BOUNDED = (Op.SIGMOID, Op.TANH, Op.ERF, Op.SOFTMAX, Op.HARD_SIGMOID)
# Attributes of an opaque operator may hold any constant, but these take values only from their inputs.
TRANSPARENT = {"Reshape", "Slice", "Resize", "Upsample", "MaxPool", "AveragePool", "Conv", "ConvTranspose", "Einsum"}
TRANSPARENT |= {"Expand", "Split", "Tile", "GatherND", "GatherElements", "ScatterND", "GridSample", "DequantizeLinear"}


def may_be_infinite(root: UOp) -> bool:
    known: dict[UOp, bool] = root.arena.memo.setdefault("infinite", {})
    for u in toposort([root], known, _float_sources):
        known[u] = _makes_infinity(u) or any(known[source] for source in _float_sources(u))
    return known[root]


def _float_sources(u: UOp) -> list[UOp]:
    floats = (x for x in u.src if x.op is not Op.ABSENT and (x.type.dtype is None or x.dtype.kind not in "biu"))
    return [] if u.op in BOUNDED else list(floats)


def _makes_infinity(u: UOp) -> bool:
    if u.op is Op.CONST:  # the lowest finite number is a mask too, and two of them add up to -inf
        return u.dtype.kind == "f" and not (np.abs(u.values) < np.finfo(u.dtype).max / 4).all()
    if isinstance(u.arg, Node):
        return u.arg.op_type not in TRANSPARENT
    if u.op is Op.PARAM:
        return u not in u.arena.inputs  # a body's parameter may be anything that the graph around it makes
    return u.op in (Op.LOG, Op.LOG_SOFTMAX) or (isinstance(u.arg, Reduce) and u.arg.kind.startswith("Log"))
