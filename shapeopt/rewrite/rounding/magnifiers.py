"""The operators that magnify one rounding in an operand: a Log, a Floor, a difference, a quantizer."""

from __future__ import annotations

import math
import re
from enum import IntEnum

from shapeopt.ir.args import Conv, Node
from shapeopt.ir.graph import toposort
from shapeopt.ir.operators import floats, is_float, op_type
from shapeopt.ir.ops import COMPARISONS, NORMS, ROUNDINGS, Op
from shapeopt.ir.uop import UOp, memoized
from shapeopt.rewrite.facts import Exactness, local_facts
from shapeopt.rewrite.rounding.constants import is_stencil, peak, weight_of

MOST_CANCELLED = 8  # a term may be this many times as large as the values that it is added to
MOST_GAIN = 64  # the factor by which constants may multiply one rounding

PERIODIC = ("Sin", "Cos", "Tan")
STEEP = (*ROUNDINGS, "Acos", "Acosh", "Asin", "Atanh", "Shrink", "ThresholdedRelu")
# These have a threshold every few bits, so that some element of any value lies at one.
QUANTIZING = re.compile("^(Dynamic)?Quantize|^TreeEnsemble")
# Opaque operators that decide or divide by floats, beside those whose results are no floats.
DECIDING = re.compile("Hardmax|OneHot|Unique|GridSample|Range|Normaliz|Binarizer|Scaler|Imputer|Cast|Det|Log|Mod|Pow")


class Need(IntEnum):
    """What a rewrite must keep of a value. Up to EXACT, it counts only as far as the value's Exactness."""

    NOTHING = 0
    ZEROS = 1  # and values near zero: only its last bits may change
    EXACT = 2  # each element that is exact by construction
    BITS = 3  # all of it, and so all that it is computed from


# Contrib operators that take the steps of the standard ones that they stand for, and what they need of their inputs.
FUSED = {
    **dict.fromkeys(
        ("Attention", "MultiHeadAttention", "RotaryEmbedding", "BiasGelu", "FastGelu", "Gelu"), Need.NOTHING
    ),
    "SkipSimplifiedLayerNormalization": Need.ZEROS,
    **dict.fromkeys(("SkipLayerNormalization", "EmbedLayerNormalization"), Need.EXACT),
}


@memoized
def need_of_operands(u: UOp) -> Need:
    """What `u` itself needs of its operands, apart from its bodies."""
    if isinstance(u.arg, Node):
        return max(_need_of_opaque(u.arg), need_at_step(u))
    if op_type(u) in PERIODIC or u.op is Op.MOD:
        return Need.BITS if _is_large_phase(u.src[0]) else Need.EXACT
    if _is_difference(u) or getattr(u.arg, "kind", "") == "LogSum":
        return Need.EXACT
    return Need.ZEROS if u.op is Op.RMS_NORM else need_at_step(u)


@memoized
def need_at_step(u: UOp) -> Need:
    """For an elementwise function that jumps, or whose slope has no bound."""
    name = op_type(u)  # an operand of unknown rank leaves the same operator a NODE
    if u.op in COMPARISONS or (u.op is Op.CAST and not is_float(u)) or name in STEEP:
        return Need.EXACT
    is_root = name == Op.POW and u.src[1].uniform not in range(1, 9)
    is_quotient = name == Op.DIV and not u.src[1].is_constant
    return Need.ZEROS if is_root or is_quotient or name in (Op.LOG, Op.SQRT, Op.RECIPROCAL) else Need.NOTHING


def is_fused(node: Node) -> bool:
    return node.domain == "com.microsoft" and node.op_type in FUSED


def _need_of_opaque(node: Node) -> Need:
    if is_fused(node):
        return FUSED[node.op_type]
    if QUANTIZING.search(node.op_type):
        return Need.BITS
    if node.op_type in ("Shape", "Size") or node.bodies:
        return Need.NOTHING
    is_discrete = any(type and type.dtype is not None and type.dtype.kind not in "fV" for type in node.outputs)
    return Need.EXACT if is_discrete or node.domain or DECIDING.search(node.op_type) else Need.NOTHING


def _is_difference(u: UOp) -> bool:
    """Whether `u` is there to take off most of its operand."""
    if u.op in (Op.ADD, Op.SUB):
        shifts = [x for x in u.src if x.is_constant]
        return any(x.op is Op.CONST and is_float(x) and peak(x) > MOST_CANCELLED for x in shifts) or (
            u.op is Op.SUB and not shifts
        )
    return u.op in (Op.LAYER_NORM, Op.INSTANCE_NORM) or is_stencil(u)


def _is_large_phase(phase: UOp) -> bool:
    """Whether it is a running sum or a large multiple. Otherwise its rounding is that of any activation."""

    def operands(u: UOp) -> list[UOp]:
        is_reduced = u.op is Op.MOD or op_type(u) in PERIODIC
        return [] if is_reduced or u.op in NORMS or weight_of(u) else floats(u)

    factors: dict[UOp, float] = {}
    for u in toposort([phase], sources=operands):
        own = math.inf if op_type(u) == "CumSum" else factor_of(u)
        if weight := weight_of(u):  # the first layer after an input may get times or coordinates of any size
            is_first = all(local_facts(x).exactness is Exactness.ALL for x in u.src[:2] if not x.is_constant)
            is_depthwise = isinstance(u.arg, Conv) and u.shape[1] == u.arg.group != 1  # a filter, not frequencies
            own = math.inf if is_first and not is_depthwise else peak(weight)
        factors[u] = own * max((factors[x] for x in operands(u) if not x.is_constant), default=1)
    return factors[phase] > MOST_GAIN


def factor_of(u: UOp) -> float:
    """The largest constant that `u` multiplies by."""
    if u.op is Op.BATCH_NORM and all(x.op is Op.CONST for x in u.src[1:]):
        return peak(u.src[1]) / max(math.sqrt(max(u.src[4].values.min(initial=1), 0) + u.attrs["epsilon"]), 1e-30)
    if u.op is Op.DIV and u.src[1].op is Op.CONST and is_float(u):
        return 1 / max(float(abs(u.src[1].values).min(initial=math.inf)), 1e-30)
    factors = (peak(x) for x in floats(u) if x.op is Op.CONST) if u.op is Op.MUL else ()
    return next(iter(factors), 1.0)
