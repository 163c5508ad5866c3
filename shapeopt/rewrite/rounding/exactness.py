"""Which elements of a value can be exact by construction: zeros, whole numbers, masks.

A product with trained weights rounds each of its results in a way of its own, so nothing behind it relies on their
last bits. Everything else, a graph input above all, may hold just the number that a later operator tests for.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import TypeVar

from shapeopt.ir.args import Node, Pool, Reduce
from shapeopt.ir.graph import toposort
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.rounding.constants import PRODUCTS, is_trained, is_trained_bias, weight_of

Fact = TypeVar("Fact")
NORMS = (Op.LAYER_NORM, Op.RMS_NORM, Op.INSTANCE_NORM, Op.BATCH_NORM)
MOVES = (Op.VIEW, Op.TRANSPOSE, Op.EXPAND, Op.GATHER, Op.CONCAT, Op.IDENTITY)
GATES = (Op.RELU, Op.LEAKY_RELU, Op.GELU, Op.HARD_SWISH, Op.ABS)
MAGNITUDES = ("L1", "L2", "SumSquare")


class Exactness(IntEnum):
    NONE = 0
    ZEROS = 1
    ALL = 2


def is_float(u: UOp) -> bool:
    """A value of unknown type may be one. The floats that numpy lacks are of the kind V."""
    return u.op is not Op.ABSENT and (u.type.dtype is None or u.dtype.kind in "fV")


def floats(u: UOp) -> list[UOp]:
    return [x for x in u.src if is_float(x)]


def _inferred(root: UOp, infer: Callable[[UOp, dict[UOp, Fact]], Fact], sources: Callable[[UOp], list[UOp]]) -> Fact:
    known: dict[UOp, Fact] = root.arena.memo.setdefault(infer, {})
    for u in toposort([root], known, sources):
        known[u] = infer(u, known)
    return known[root]


def exactness(u: UOp) -> Exactness:
    return _inferred(u, _exactness, _carried)


def _is_layer(u: UOp) -> bool:
    return bool((weight := weight_of(u)) and is_trained(weight))


def _carried(u: UOp) -> list[UOp]:
    """The operands whose rounding errors show in every element of `u` that is not zero."""
    if u.op in PRODUCTS:
        return [] if _is_layer(u) else [x for x in u.src[:2] if not x.is_constant]
    if u.op in NORMS or u.op in (Op.POOL, Op.REDUCE, Op.GATHER, Op.CAST):
        return floats(u)[:1]
    return floats(u) if u.op in (*MOVES, Op.ADD, Op.SUB, Op.SUM, Op.MUL, Op.DIV, Op.NEG, *GATES) else []


def is_spectrum(u: UOp) -> bool:
    """Whether `u` holds results of a Fourier transform, whose kernels round as a product with trained weights does."""
    while u.op in (Op.VIEW, Op.GATHER):
        u = u.src[0]
    return isinstance(u.arg, Node) and not u.arg.domain and u.arg.op_type in ("STFT", "DFT")


def _is_power_spectrum(u: UOp) -> bool:
    """The spectrum itself does not count: a phase depends on the sign of a part that is 0 by symmetry."""
    is_magnitude = _is_square(u) or (isinstance(u.arg, Reduce) and u.arg.kind in MAGNITUDES)
    return is_magnitude and is_spectrum(u.src[0])


def _is_square(u: UOp) -> bool:
    return (u.op is Op.MUL and u.src[0] is u.src[1]) or (u.op is Op.POW and u.src[1].uniform == 2)


def _exactness(u: UOp, known: dict[UOp, Exactness]) -> Exactness:
    if u.op is Op.CONST:
        return Exactness.ZEROS if is_trained(u) else Exactness.ALL  # as the rows of an embedding
    if u.op in MOVES or u.op is Op.CAST:
        return max((known[x] for x in _carried(u)), default=Exactness.ALL)
    if _is_power_spectrum(u):
        return Exactness.ZEROS
    least = min((known[x] for x in _carried(u) if not x.is_constant), default=Exactness.ALL)
    if u.op in PRODUCTS:
        least = Exactness.ZEROS if _is_layer(u) else max(least, Exactness.ZEROS)
    if u.op in PRODUCTS or u.op in NORMS:
        return Exactness.NONE if least is Exactness.ZEROS and any(map(is_trained_bias, u.src[2:3])) else least
    if (
        u.op in (Op.ADD, Op.SUB, Op.SUM)
        and least is Exactness.ZEROS
        and (shifts := [x for x in u.src if x.is_constant])
    ):
        return Exactness.NONE if any(map(is_trained_bias, shifts)) else Exactness.ALL
    if u.op in GATES:
        return max(least, Exactness.ZEROS)
    if u.op is Op.MUL and any(known[x] and not x.is_constant for x in _carried(u)):
        return max(least, Exactness.ZEROS)  # one factor may be a mask
    return least


def is_never_negative(u: UOp) -> bool:
    return _inferred(u, _is_never_negative, _signed_by)


def _signed_by(u: UOp) -> list[UOp]:
    is_plain = isinstance(u.arg, Pool) or (isinstance(u.arg, Reduce) and u.arg.kind in ("Sum", "Mean", "Max", "Min"))
    return floats(u) if is_plain or u.op in (*MOVES, Op.ADD, Op.SUM, Op.MUL, Op.DIV, Op.RECIPROCAL, Op.MAX) else []


def _is_never_negative(u: UOp, known: dict[UOp, bool]) -> bool:
    if u.op is Op.CONST:
        return u.dtype.kind == "f" and bool((u.values >= 0).all())
    if _is_square(u) or u.op in (Op.RELU, Op.ABS, Op.EXP, Op.SQRT, Op.SIGMOID, Op.SOFTMAX, Op.HARD_SIGMOID):
        return True
    if isinstance(u.arg, Reduce) and u.arg.kind in MAGNITUDES:
        return True
    return bool(signs := [known[x] for x in _signed_by(u)]) and (any if u.op is Op.MAX else all)(signs)


def keeps_relative_error(u: UOp) -> bool:
    """Whether an error in the last bits of the operands stays in the last bits of `u`: nothing cancels in it."""
    if u.op in (Op.ADD, Op.SUM, Op.POOL, Op.REDUCE):
        is_sum = getattr(u.arg, "kind", "Sum") not in ("Max", "Min", "Prod")
        return not is_sum or is_never_negative(u)
    if u.op in PRODUCTS:
        return all(is_never_negative(x) for x in floats(u))
    return u.op in (
        *MOVES,
        *(Op.MUL, Op.DIV, Op.NEG, Op.ABS, Op.SQRT, Op.RECIPROCAL, Op.POW, Op.EXP, Op.RMS_NORM, Op.CAST, Op.PAD),
        *(Op.RELU, Op.LEAKY_RELU, Op.MAX, Op.MIN, Op.CLIP, Op.WHERE),
    )
