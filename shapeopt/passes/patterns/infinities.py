"""Whether a value may hold what onnxruntime's kernels for a maximum disagree on.

Over nothing but -inf, a MaxPool gives -inf or the lowest finite number, by its window. A NaN is kept or dropped by
its place in a pool or a reduction, and always kept by an elementwise Max.
"""

from __future__ import annotations

import numpy as np

from shapeopt.ir.args import Node, Pool, Reduce
from shapeopt.ir.graph import toposort
from shapeopt.ir.ops import FLOAT16, Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.match import FURTHEST, map_type
from shapeopt.rewrite.rounding.constants import peak

BOUNDED = (Op.SIGMOID, Op.TANH, Op.ERF, Op.SOFTMAX, Op.HARD_SIGMOID)
SELECTING = (Op.VIEW, Op.EXPAND, Op.CONCAT, Op.GATHER, Op.PAD, Op.WHERE, Op.MAX, Op.MIN, Op.RELU, Op.NEG, Op.ABS)
UNBOUNDED = (Op.LOG, Op.LOG_SOFTMAX, Op.EXP)
UNBOUNDED_MAPS = ("Atanh", "Sinh", "Cosh")
PARTIAL_MAPS = ("Acos", "Asin", "Acosh", "Atanh")
# Attributes of an opaque operator may hold any constant, but these take values only from their inputs.
TRANSPARENT = {"Reshape", "Slice", "Resize", "Upsample", "MaxPool", "AveragePool", "Conv", "ConvTranspose", "Einsum"}
TRANSPARENT |= {"Expand", "Split", "Tile", "GatherND", "GatherElements", "ScatterND", "GridSample", "DequantizeLinear"}


def require_poolable_values(x: UOp) -> None:
    """For a rule that makes, removes or reshapes a max pool of `x`."""
    require_no_nan(x)
    if x.dtype.kind == "f" and least_sign(x) < 0 and may_be_infinite(x):
        raise Declined("the graph may fill a window with -inf, which MaxPool turns into a finite number")


def require_no_nan(x: UOp) -> None:
    """For a rule that changes the order in which a maximum meets the elements of `x`."""
    if may_hold_nan(x):
        raise Declined("with --exact a value may be NaN or -inf, which kernels for a maximum treat differently")


def may_hold_nan(x: UOp) -> bool:
    """Only `--exact` reckons with one."""
    return x.dtype.kind == "f" and not x.arena.finite_inputs and may_be_infinite(x)


def may_be_infinite(root: UOp) -> bool:
    known: dict[UOp, bool] = root.arena.memo.setdefault("infinite", {})
    for u in toposort([root], known, _float_sources):
        known[u] = _makes_infinity(u) or any(known[source] for source in _float_sources(u))
    return known[root]


def may_make_nan(root: UOp) -> bool:
    """For a rule that would show a NaN that the graph makes and then hides. A Softmax's rows of NaN are left out."""

    def sources(u: UOp) -> list[UOp]:
        return [] if u.op is Op.SOFTMAX else _floats_among(u.src)

    known: dict[UOp, bool] = root.arena.memo.setdefault("nan", {})
    for u in toposort([root], known, sources):
        known[u] = _makes_nan(u) or any(known[source] for source in sources(u))
    return known[root]


def _makes_nan(u: UOp) -> bool:
    if u.op is Op.CONST:
        return may_be_infinite(u) and bool(np.isnan(u.values).any())
    if u.op in (Op.SQRT, Op.LOG):
        return least_sign(u.src[0]) < 0
    if u.op is Op.POW:
        return least_sign(u.src[0]) < 0 and (u.src[1].uniform is None or bool(u.src[1].uniform % 1))
    if (u.op in (Op.DIV, Op.MOD) and not _is_never_zero(u.src[1])) or map_type(u) in PARTIAL_MAPS:
        return True
    if u.op is Op.PARAM or isinstance(u.arg, Node):
        return may_be_infinite(u)
    harmless = 1 if u.op in (Op.ADD, Op.SUB) else 0  # as a mask is
    return u.op not in SELECTING and sum(map(may_be_infinite, _float_sources(u))) > harmless


def _float_sources(u: UOp) -> list[UOp]:
    """Those whose infinities reach `u`."""
    return _floats_among(() if u.op in BOUNDED else u.src[:1] if u.op is Op.DIV else u.src)


def _floats_among(sources: tuple[UOp, ...]) -> list[UOp]:
    return [x for x in sources if x.op is not Op.ABSENT and (x.type.dtype is None or x.dtype.kind not in "biu")]


def _makes_infinity(u: UOp) -> bool:
    if u.op is Op.CONST:  # the lowest finite number is a mask too, and two of them add up to -inf
        return u.dtype.kind == "f" and not peak(u) < float(np.finfo(u.dtype).max) / 4
    if not u.arena.finite_inputs:  # then any arithmetic may overflow, too
        return u.op not in SELECTING and not (u.op is Op.CAST and _is_widening(u))
    if isinstance(u.arg, Node):
        return u.arg.op_type not in TRANSPARENT
    if u.op is Op.PARAM:
        return u not in u.arena.inputs  # a body's parameter may be anything that the graph around it makes
    if u.op in (Op.DIV, Op.RECIPROCAL):
        return not _is_never_zero(u.src[-1])
    if u.op is Op.POW:
        return least_sign(u.src[1]) < 0 and not _is_never_zero(u.src[0])
    if u.op is Op.MAP:
        return u.attrs["op_type"] in UNBOUNDED_MAPS
    return u.op in UNBOUNDED or (isinstance(u.arg, Reduce) and u.arg.kind.startswith("Log"))


def _is_widening(cast: UOp) -> bool:
    source = cast.src[0].dtype
    return source.itemsize < cast.dtype.itemsize or (source.kind in "iu" and cast.dtype != FLOAT16)


def _is_never_zero(u: UOp) -> bool:
    return bool(u.values.all()) if u.op is Op.CONST else least_sign(u) > 0


def least_sign(u: UOp, depth: int = FURTHEST) -> int:
    """1 if `u` is known to be positive, 0 if it is known not to be negative, and -1 otherwise."""
    if u.op is Op.CONST:
        return 1 if (u.values > 0).all() else 0 if (u.values >= 0).all() else -1
    is_square = (u.op is Op.MUL and u.src[0] is u.src[1]) or (u.op is Op.POW and u.src[1].uniform == 2)
    kind = u.arg.kind if isinstance(u.arg, Reduce | Pool) else ""
    if is_square or u.op in (Op.RELU, Op.ABS, Op.EXP, Op.SIGMOID, Op.SOFTMAX) or kind in ("L1", "L2", "SumSquare"):
        return 0
    if depth and u.op in (Op.MUL, Op.DIV):  # it may underflow
        first, second = (least_sign(x, depth - 1) for x in u.src)
        return 0 if min(first, second) >= 0 and (u.op is Op.MUL or first) else -1
    if not depth or not (u.op in (Op.VIEW, Op.EXPAND, Op.SQRT, Op.ADD, Op.MAX, Op.CLIP) or kind in ("Sum", "Mean")):
        return -1
    signs = [least_sign(x, depth - 1) for x in u.src[:2]]
    if u.op is Op.CLIP:
        return max(signs) if u.src[2].op is Op.ABSENT else min(max(signs), least_sign(u.src[2], 0))
    if kind:  # a sum of nothing is 0
        return min(signs[0], 0)
    return -1 if u.op is Op.ADD and min(signs) < 0 else max(signs)
