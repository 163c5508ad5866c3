"""What is known of the elements of a value: one transfer function for each operator, over one record.

An operator without a row may give anything. Bounds hold up to the rounding of the kernels.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from enum import IntEnum
from functools import cache, reduce
from math import inf
from typing import NamedTuple

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Node, Pool, Reduce
from shapeopt.ir.graph import toposort
from shapeopt.ir.operators import is_float, op_type
from shapeopt.ir.ops import MOVES, NORMS, PRODUCTS, ROUNDINGS, Op
from shapeopt.ir.tensor import DType, Tensor
from shapeopt.ir.uop import MOST_SCANNED, UOp
from shapeopt.rewrite.rounding.constants import is_layer, is_spectrum, is_trained, is_trained_bias

FINITE = sys.float_info.max  # a bound that says only that. `_fitted` lowers it to that of the type
Exactness = IntEnum("Exactness", "NONE ZEROS ALL", start=0)


class Facts(NamedTuple):
    """The defaults say nothing."""

    low: float = -inf  # of the elements that are not NaN
    high: float = inf
    nan: bool = True  # it may hold one
    fill: float = inf  # the size that the graph's own constants give it, as those of a mask do
    zero: bool = True  # it may be 0
    negative_zero: bool = True
    whole: bool = False
    counted: bool = False  # it is plain arithmetic on whole numbers, so one more rounding may change its Floor
    exactness: Exactness = Exactness.ALL  # the elements that may be just the number that a later operator tests for

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


def facts(u: UOp) -> Facts:
    """This reads every weight before `u`. Inputs are finite and only fills overflow, except with `--exact`."""
    return _inferred(u, is_local=False)


def local_facts(u: UOp) -> Facts:
    """What holds whatever the inputs and the trained weights are. It looks back only as far as a layer."""
    return _inferred(u, is_local=True)


def may_be_infinite(u: UOp) -> bool:
    return _is_huge(u, facts(u))


def may_make_nan(u: UOp) -> bool:
    """For a rule that would hide a NaN that the graph makes, or show one that it hides."""
    return facts(u).nan


def is_finite(u: UOp) -> bool:
    """For a rule whose weights of 0 would spread an infinity or a NaN to elements that did not depend on it."""
    return not may_be_infinite(u) and not may_make_nan(u)


def operands(u: UOp) -> tuple[UOp, ...]:
    """The sources whose facts the row of `u` takes."""
    if not is_float(u) or not _row(u):
        return ()
    return u.src[:1] if u.op is Op.GATHER else u.src[1:] if op_type(u) in ("Where", "DequantizeLinear") else u.src


def transfer(u: UOp, given: list[Facts]) -> Facts:
    if not is_float(u):
        return _of_type(u.type.dtype)
    return _fitted(u, row(u, *given)) if (row := _row(u)) else Facts()


def _row(u: UOp) -> Callable[..., Facts] | None:
    if not isinstance(u.arg, Node):
        return TABLE.get(op_type(u))
    if op_type(u) in ("GatherElements", "GatherND"):
        return lambda u, data, index: _moved(u, data)
    if op_type(u) in ("ScatterElements", "ScatterND") and u.arg.given.get("reduction") not in ("add", "mul"):
        return lambda u, data, index, updates: _moved(u, data, updates)
    return _tame if op_type(u) in TAME_NODES else None


def _inferred(root: UOp, *, is_local: bool) -> Facts:
    known: dict[UOp, Facts] = root.arena.memo.setdefault((Facts, is_local), {})
    for u in toposort([root], known, lambda u: () if is_local and is_layer(u) else operands(u)):
        is_weight = isinstance(u.arg, Tensor) and u.arg.size > MOST_SCANNED and is_trained(u)
        if is_local and (is_weight or (u.op is Op.PARAM and is_float(u))):
            known[u] = Facts(exactness=Exactness.ZEROS if is_weight else Exactness.ALL)
        else:
            known[u] = transfer(u, [Facts() if is_local and is_layer(u) else known[x] for x in operands(u)])
    return known[root]


@cache
def _of_type(dtype: DType | None) -> Facts:
    """All that is followed of an integer or a boolean."""
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype is not None and dtype.kind in "iu" else (0, 1)
    return Facts(float(low), float(high), nan=False, fill=0, negative_zero=False, whole=True)


@cache
def _limits(dtype: DType | None) -> tuple[float, float]:
    """The least and the largest positive number."""
    limits = np.finfo(dtype if dtype is not None and dtype.kind == "f" else np.float32)
    return float(limits.smallest_subnormal), float(limits.max)


def _is_huge(u: UOp, x: Facts) -> bool:
    """The lowest finite number counts too: it is a mask, and two of them add up to -inf."""
    return x.peak == inf or x.fill >= _limits(u.type.dtype)[1] / 4


def _fitted(u: UOp, x: Facts) -> Facts:
    """With the underflow and the overflow of the type of `u`."""
    (least, most), fill = _limits(u.type.dtype), min(x.fill, x.peak)
    overflows = fill >= most / 4 or not u.arena.finite_inputs

    def fitted(high: float) -> float:
        is_beyond = high == inf or (overflows and (high > most or high == FINITE))
        return inf if is_beyond else 0 if -least < high < 0 else min(max(high, -most), most)

    low, high = -fitted(-x.low), fitted(x.high)
    zero = x.zero and low <= 0 <= high
    return Facts(low, high, x.nan, fill, zero, zero and x.negative_zero, x.whole, x.counted, x.exactness)


def _corners(join: Callable[[float, float], float], a: Facts, b: Facts) -> Facts:
    """The bounds of a sum or a product. Finite operands give finite bounds."""
    pairs = [(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    ends = [join(x, y) if inf in (abs(x), abs(y)) else min(max(join(x, y), -FINITE), FINITE) for x, y in pairs]
    nan = a.nan or b.nan or any(map(math.isnan, ends))
    ends = [0 if math.isnan(end) else end for end in ends]
    return Facts(min(ends), max(ends), nan, whole=a.whole and b.whole)


def _plus(a: Facts, b: Facts) -> Facts:
    return _corners(operator.add, a, b)._replace(fill=a.fill + b.fill, negative_zero=a.negative_zero & b.negative_zero)


def _times(a: Facts, b: Facts) -> Facts:
    x = _corners(operator.mul, a, b)
    nan = x.nan or (a.zero and b.peak == inf) or (b.zero and a.peak == inf)
    return x._replace(nan=nan, fill=max(a.fill, 1) * max(b.fill, 1), negative_zero=_has_sign(a) or _has_sign(b))


def _has_sign(x: Facts) -> bool:
    return x.low < 0 or x.negative_zero


def _inverse(x: Facts) -> Facts:
    far = inf if x.zero else FINITE
    low, high = (1 / x.high, 1 / x.low) if x.low > 0 or x.high < 0 else (-far if _has_sign(x) else 0, far)
    return Facts(low, high, x.nan, fill=0, negative_zero=x.low < 0)


def _negated(x: Facts) -> Facts:
    return x._replace(low=-x.high, high=-x.low, negative_zero=x.zero)


def _magnitude(x: Facts) -> Facts:
    return Facts(max(x.low, -x.high, 0), x.peak, x.nan, x.fill, negative_zero=False, whole=x.whole)


def _squared(x: Facts) -> Facts:
    return _times(_magnitude(x), _magnitude(x))._replace(nan=x.nan)


def _root(x: Facts) -> Facts:
    low, high, fill = (math.sqrt(max(end, 0)) for end in (x.low, x.high, x.fill))
    return Facts(low, high, x.nan or x.low < 0, fill, negative_zero=x.negative_zero)


def _logarithm(_: UOp, x: Facts) -> Facts:
    low, high = (math.log(x.low), math.log(x.high)) if x.low > 0 else (-inf, inf)
    return Facts(low, high, x.nan or x.low < 0)


def _carried(u: UOp, x: Facts, given: tuple[Facts, ...], least: Exactness = Exactness.NONE) -> Facts:
    """`x` as arithmetic on `given`, whose rounding errors show in each of its elements that is not zero."""
    varying = [each for source, each in zip(operands(u), given) if not source.is_constant]
    counted = u.op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG) and len(varying) == 1 and varying[0].counted
    exactness = min((each.exactness for each in varying), default=Exactness.ALL)
    return x._replace(counted=counted, exactness=max(exactness, least))


def _constant(u: UOp) -> Facts:
    tensor, exactness = u.arg_as(Tensor), Exactness.ZEROS if is_trained(u) else Exactness.ALL  # as an embedding is
    if u.dtype.kind != "f" or not tensor.bounds[0] <= tensor.bounds[1]:
        return Facts(exactness=exactness) if tensor.size else _of_type(None)
    x = Facts(*tensor.bounds, nan=False, exactness=exactness)
    if tensor.size > MOST_SCANNED:
        return x
    zeros, whole = (values := u.values)[values == 0], bool((np.trunc(values) == values).all())
    return x._replace(zero=bool(zeros.size), negative_zero=bool(np.signbit(zeros).any()), whole=whole)


def _moved(u: UOp, *given: Facts) -> Facts:
    """Each element is one of an operand."""
    low, high, nan, fill, zero, negative_zero, whole, counted, exactness = zip(*given)
    is_counted = counted[0] and u.op in (Op.VIEW, Op.PAD)
    exact = max(exactness) if u.op in MOVES else Exactness.ALL
    return Facts(min(low), max(high), any(nan), max(fill), any(zero), any(negative_zero), all(whole), is_counted, exact)


def _chosen(u: UOp, then: Facts, otherwise: Facts) -> Facts:
    condition = u.src[0]
    is_guard = condition.op is Op.IS_NAN and condition.src[0] is u.src[2]
    return _moved(u, then, otherwise._replace(nan=False) if is_guard else otherwise)


def _clamped(u: UOp, *given: Facts) -> Facts:
    if u.op is Op.CLIP:  # a missing bound is the largest finite number, or for float16 may be none
        far = inf if u.dtype.itemsize < 4 else _limits(u.dtype)[1]
        fill = far if given[0].peak == inf else 0
        missing = (Facts(end, end, False, fill, False, False, True) for end in (-far, far))
        given = given[0], *(end if x.op is Op.ABSENT else own for x, own, end in zip(u.src[1:], given[1:], missing))
    pick = max if u.op is Op.MAX else min if u.op is Op.MIN else lambda ends: min(max(ends[:2]), ends[2])
    x, (lows, highs, *_) = _moved(u, *given), zip(*given)
    return x if u.op is Op.CLIP and (given[1].nan or given[2].nan) else x._replace(low=pick(lows), high=pick(highs))


def _cast(u: UOp, x: Facts) -> Facts:
    source = u.src[0].dtype
    with np.errstate(over="ignore"):  # which is how a narrowing Cast makes an infinity
        low, high = np.array(x[:2]).astype(u.dtype).tolist() if u.dtype.kind == "f" else (-inf, inf)
    counted = source.kind == "b" or (source.kind == "i" and source.itemsize > 2)
    negative_zero = is_float(u.src[0]) and _has_sign(x)
    return x._replace(low=low, high=high, zero=True, negative_zero=negative_zero, counted=counted)


def _sum(u: UOp, *given: Facts) -> Facts:
    x = _carried(u, reduce(_plus, (given[0], _negated(given[1])) if u.op is Op.SUB else given), given)
    if x.exactness is Exactness.ZEROS and (shifts := [source for source in u.src if source.is_constant]):
        return x._replace(exactness=Exactness.NONE if any(map(is_trained_bias, shifts)) else Exactness.ALL)
    return x


def _product(u: UOp, a: Facts, b: Facts) -> Facts:
    x = _squared(a) if u.src[0] is u.src[1] else _times(a, b)
    if (rest := u.src[1]).op is Op.SUB and rest.src[1] is u.src[0] and (total := rest.src[0].uniform):
        x = x._replace(high=min(x.high, total * total / 4))  # p * (c - p) is largest where both are equal
    if any(map(is_spectrum, u.src)):  # as in a power, or a product of complex numbers
        return x._replace(exactness=Exactness.ZEROS)
    may_mask = any(factor.exactness and not source.is_constant for source, factor in zip(u.src, (a, b)))
    return _carried(u, x, (a, b), Exactness(may_mask))


def _quotient(u: UOp, a: Facts, b: Facts) -> Facts:
    """A divisor that varies is there to bring a value back to its scale, as in a norm."""
    x = _times(a, inverse := _inverse(b))
    fill = x.fill * inverse.peak if u.src[1].is_constant and inverse.peak < FINITE else a.fill if _is_huge(u, a) else 0
    return _carried(u, x._replace(fill=fill), (a, b))


def _power(u: UOp, x: Facts, by: Facts) -> Facts:
    if (exponent := u.src[1].uniform) == 2:
        return _squared(x)._replace(exactness=Exactness.ZEROS if is_spectrum(u.src[0]) else Exactness.ALL)
    low, high = (by.low, by.high) if exponent is None else (exponent, exponent)
    overflows = _is_huge(u, x) or math.log(max(x.fill, 1)) * high > math.log(_limits(u.dtype)[1])
    far = inf if overflows or (low < 0 and x.zero) or not u.src[1].is_constant or by.peak == inf else FINITE
    nan = x.nan or by.nan or (x.low < 0 and not by.whole)
    return Facts(-far if _has_sign(x) else 0, far, nan, fill=0, negative_zero=_has_sign(x))


def _reduction(u: UOp, x: Facts) -> Facts:
    assert isinstance(u.arg, Reduce | Pool)
    kind, is_magnitude = u.arg.kind, u.arg.kind in ("L1", "L2", "SumSquare")
    may_be_empty = isinstance(u.arg, Reduce) and not all(dim.at_most(1, u.src[0].shape[a]) for a in u.arg.axes)
    if kind in ("Max", "Min"):  # over nothing, or nothing but NaN, a kernel gives the number that it starts from
        result = x._replace(low=-inf, high=inf) if may_be_empty or x.nan else x
    elif is_magnitude or kind in ("Sum", "Mean"):
        terms = _magnitude(x) if kind == "L1" else _squared(x) if is_magnitude else x
        is_mean = kind == "Mean" and u.arena.finite_inputs  # with `--exact` its sum may overflow
        count = Facts(0, inf if _is_huge(u, terms) else 1 if is_mean else FINITE, False, 0, False, False)
        nan = x.nan or (_is_huge(u, terms) and terms.low < 0 < terms.high)
        result = _times(terms, count)._replace(nan=nan)
    else:
        result = _tame(u, x) if kind == "Prod" else Facts(nan=kind != "LogSumExp" or _tame(u, x).nan)
    result = _carried(u, _root(result) if kind == "L2" else result, (x,))
    return result._replace(exactness=Exactness.ZEROS) if is_magnitude and is_spectrum(u.src[0]) else result


def _tame(u: UOp, *given: Facts) -> Facts:
    """Finite operands give a finite result."""
    is_wild = any(_is_huge(u, x) for x in given) or (u.op is Op.MOD and given[1].zero)
    return Facts() if is_wild else Facts(-FINITE, FINITE, any(x.nan for x in given), max(x.fill for x in given))


def _layer(u: UOp, *given: Facts) -> Facts:
    """Trained weights round each result in a way of its own, and a trained bias leaves no zero."""
    if u.op in NORMS:
        least_variance = given[4].low if u.op is Op.BATCH_NORM else 0
        x = _carried(u, _tame(u, *given) if least_variance + u.attrs["epsilon"] > 0 else Facts(), given[:1])
    else:
        x = _carried(u, _tame(u, _times(*given[:2]), *given[2:]), given[:2], Exactness.ZEROS)
        x = x._replace(low=0) if u.op is not Op.GEMM and all(each.low >= 0 for each in given) else x
    exactness = Exactness.ZEROS if is_layer(u) else x.exactness
    is_biased = exactness is Exactness.ZEROS and any(map(is_trained_bias, u.src[2:3]))
    return x._replace(fill=0, exactness=Exactness.NONE if is_biased else exactness)


def _gate(u: UOp, x: Facts) -> Facts:
    rectified = x._replace(low=max(x.low, 0), high=max(x.high, 0), zero=True)
    result = rectified if u.op is Op.RELU else _magnitude(x) if u.op is Op.ABS else _tame(u, x)
    return _carried(u, result, (x,), Exactness.ZEROS)


# The attributes of another opaque operator may hold any constant.
TAME_NODES = {"Reshape", "Slice", "Resize", "Upsample", "MaxPool", "AveragePool", "Conv", "ConvTranspose", "Einsum"}
TAME_NODES |= {"Expand", "Split", "Tile", "ScatterElements", "ScatterND", "GridSample", "DequantizeLinear"}
TAME_NODES |= {"LSTM", "GRU", "RNN"}
TAME_MAPS = ("Asinh", "Atan", "Celu", "Elu", "Mean", "Mish", "PRelu", "Selu", "Shrink", "Softplus", "Swish", "Tan")
TABLE: dict[str, Callable[..., Facts]] = {
    # The parameter of a body may be anything that the graph around it makes.
    Op.PARAM: lambda u: (
        Facts(-FINITE, FINITE, nan=False, fill=0) if u.arena.finite_inputs and u in u.arena.inputs else Facts()
    ),
    Op.CONST: _constant,
    **dict.fromkeys((*MOVES, Op.PICK, Op.PAD), _moved),
    Op.WHERE: _chosen,
    **dict.fromkeys((Op.MAX, Op.MIN, Op.CLIP), _clamped),
    **dict.fromkeys((Op.ADD, Op.SUB, Op.SUM), _sum),
    **dict.fromkeys((Op.REDUCE, Op.POOL), _reduction),
    **dict.fromkeys((*PRODUCTS, *NORMS), _layer),
    **dict.fromkeys((Op.RELU, Op.ABS, Op.LEAKY_RELU, Op.GELU, Op.HARD_SWISH), _gate),
    **dict.fromkeys((*TAME_MAPS, "ThresholdedRelu", Op.MOD), _tame),
    **dict.fromkeys(
        ROUNDINGS, lambda _, x: Facts(min(x.low, 0) - 1, max(x.high, 0) + 1, x.nan, x.fill, whole=True, counted=True)
    ),
    **dict.fromkeys((Op.TANH, Op.ERF), lambda _, x: Facts(-1, 1, x.nan)),
    **dict.fromkeys(("Sin", "Cos", "Softsign"), lambda u, x: Facts(-1, 1, _tame(u, x).nan)),
    Op.CAST: _cast,
    Op.MUL: _product,
    Op.DIV: _quotient,
    Op.POW: _power,
    Op.NEG: lambda u, x: _carried(u, _negated(x), (x,)),
    Op.SQRT: lambda _, x: _root(x),
    Op.RECIPROCAL: lambda _, x: _inverse(x),
    Op.EXP: lambda _, x: Facts(0, 1 if x.high <= 0 else inf, x.nan, fill=0, negative_zero=False),
    Op.LOG: _logarithm,
    Op.LOG_SOFTMAX: lambda u, x: Facts(high=0, nan=_tame(u, x).nan),
    Op.SOFTMAX: lambda _, x: Facts(0, 1, x.nan or x.peak == inf, negative_zero=False),
    Op.SIGMOID: lambda _, x: Facts(0, 1, x.nan, negative_zero=False),
    Op.HARD_SIGMOID: lambda u, x: Facts(0, 1, x.nan if u.attrs.get("alpha", 1) else _tame(u, x).nan),
}
