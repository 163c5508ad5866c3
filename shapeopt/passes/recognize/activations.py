"""Activations and Softmax, however their arithmetic is grouped."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from numpy.polynomial import polynomial as poly

from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.formula import match
from shapeopt.passes.patterns.gelu import ERF_SCALE, TANH_CUBIC, TANH_SCALE
from shapeopt.passes.patterns.match import (
    either_order,
    is_close,
    quotients,
    reduced,
    scaled,
    scaling,
    scalings,
    with_number,
)
from shapeopt.passes.simplify.clamps import clamp_of
from shapeopt.rewrite.facts import local_facts
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import recognize


def coefficients(u: UOp, x: UOp, depth: int = 6) -> Array | None:
    """`u` as a polynomial in `x`, the constant term first."""
    if u is x:
        return np.array([0.0, 1.0])
    if u.uniform is not None:
        return np.array([float(u.uniform)])
    if not depth or u.shape != x.shape or u.op not in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.POW, Op.NEG):
        return None
    a, b = (coefficients(source, x, depth - 1) for source in (u.src[0], u.src[-1]))
    if a is None or b is None or not (np.isfinite(a).all() and np.isfinite(b).all()):
        return None
    if u.op in (Op.ADD, Op.SUB, Op.MUL):
        return np.asarray({Op.ADD: poly.polyadd, Op.SUB: poly.polysub, Op.MUL: poly.polymul}[u.op](a, b))
    if u.op is Op.NEG:
        return -a
    if len(b) > 1 or not b[0]:
        return None
    if u.op is Op.DIV:
        return np.asarray(a / b[0])
    return np.asarray(poly.polypow(a, int(b[0]))) if b[0] in (2, 3) else None


def _is_polynomial(u: UOp, x: UOp, *expected: float) -> bool:
    """The highest coefficient may be a product of rounded constants."""
    found = coefficients(u, x)
    if found is None or len(found) != len(expected):
        return False
    return all(is_close(a, b, x, roundings=2 if power == 3 else 1) for power, (a, b) in enumerate(zip(found, expected)))


def _gates(u: UOp, ops: tuple[Op, ...]) -> Iterator[tuple[UOp, UOp, Array]]:
    """Each `(x, f, [a, b])` with `u == x * (a + b * f)`, where `f` is one of `ops`."""
    for value, gate in either_order(u, Op.MUL):
        inner = gate
        for _ in range(3):
            if inner.op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV):
                inner = inner.src[inner.src[0].op is Op.CONST]
        if inner.op in ops and (line := coefficients(gate, inner)) is not None and len(line) == 2:
            yield from ((x, inner, scale * line) for scale, x in scalings(value) if x.shape == u.shape)


@recognize.rule(Op.MUL, types=[FLOAT32], exact=False)
def recognize_gelu(u: UOp) -> UOp | None:
    """x * (1 + erf(x / sqrt 2)) / 2, or its tanh form. Misses one whose constants are rounded further."""
    for x, curve, (shift, scale) in _gates(u, (Op.ERF, Op.TANH)):
        inside = (0, ERF_SCALE) if curve.op is Op.ERF else (0, TANH_SCALE, 0, TANH_SCALE * TANH_CUBIC)
        sign = math.copysign(1, shift * scale)  # both curves are odd, and erfc is written as 1 - erf(-x)
        if shift == sign * scale and _is_polynomial(curve.src[0], x, *(sign * c for c in inside)):
            return scaled(x.apply(Op.GELU, approximate="none" if curve.op is Op.ERF else "tanh"), 2 * shift)
    return None


@recognize.rule(Op.MUL, types=[FLOAT32], exact=False)
def recognize_hard_swish(u: UOp) -> UOp | None:
    """x * clip(x + 3, 0, 6) / 6, or x * HardSigmoid(x) with those constants."""
    for x, curve, (shift, scale) in _gates(u, (Op.CLIP, Op.HARD_SIGMOID)):
        if curve.op is Op.HARD_SIGMOID:
            alpha, beta, top = curve.attrs.get("alpha", 0.2), curve.attrs.get("beta", 0.5), 1.0
            fits = curve.src[0] is x and is_close(alpha, 1 / 6, x) and beta == 0.5
        else:
            inside, bottom, top = clamp_of(curve) or (x, 1, 1)
            fits = bottom == 0 and 0 < top < math.inf and _is_polynomial(inside, x, top / 2, top / 6)
        if fits and shift == 0:
            return scaled(x.apply(Op.HARD_SWISH), scale * top)
    return None


@recognize.regional_rule(Op.MUL, Op.DIV, Op.CLIP, types=[FLOAT32], exact=False, must_pay=True)
def recognize_hard_sigmoid(u: UOp, users: Users) -> Iterator[Proposal]:
    """clip(x + b, 0, h) / h, or clip(a * x + b, 0, 1)."""
    if gate := _hard_sigmoid(u):
        yield {u: gate}


def _hard_sigmoid(u: UOp) -> UOp | None:
    scale, clip = scaling(u) or (1, u)
    clamp = clamp_of(clip)
    if not clamp or clamp.low != 0 or clamp.high <= 0 or not is_close(scale * clamp.high, 1, u):
        return None
    shifted, shift = with_number(clamp.x, Op.ADD) or (None, 0)
    if not shifted or not abs(scale * shift) <= 1 or local_facts(shifted).counted:
        return None
    slope, x = (scaling(shifted) if clip is u else None) or (1, shifted)
    return x.apply(Op.HARD_SIGMOID, alpha=scale * slope, beta=scale * shift)


@recognize.rule(Op.MUL, Op.DIV, types=[FLOAT32], exact=False)
def recognize_silu(u: UOp) -> UOp | None:
    """x / (1 + exp(-x)) is x * Sigmoid(x), which runtimes fuse."""
    for x, below in quotients(u):
        if (
            (found := match(below, lambda power: power.exp() + 1))
            and x.shape == u.shape
            and _is_polynomial(found[0], x, 0, -1)
        ):
            return x * x.apply(Op.SIGMOID)
    return None


@recognize.rule(Op.MUL, Op.DIV, types=[FLOAT32], exact=False)
def recognize_softmax(u: UOp) -> UOp | None:
    """exp(x - max x) over its sum, along one axis. Without the max it overflows differently, and stays."""
    for exp, total in quotients(u):
        if exp.op is Op.EXP and (whole := _normalized(Op.SOFTMAX, exp.src[0], total)):
            return whole
    return None


@recognize.rule(Op.SUB, types=[FLOAT32], exact=False)
def recognize_log_softmax(u: UOp) -> UOp | None:
    """(x - max x) - log sum exp(x - max x). The Log of a Softmax is -inf where that underflows, and stays."""
    found = match(u, lambda lowered, total: lowered - total.log())
    return _normalized(Op.LOG_SOFTMAX, *found) if found else None


def _normalized(op: Op, lowered: UOp, total: UOp) -> UOp | None:
    """`op(x)`, where `lowered` is `x - max x` and `total` is the sum of its exponentials."""
    if lowered.op is not Op.SUB or not (top := reduced(lowered.src[1], "Max")):
        return None
    x, axes = top
    is_sayable = len(axes) == 1 and (x.arena.dialect.opset >= 13 or axes[0] == x.rank - 1)
    is_total = reduced(total, "Sum") == (lowered.exp(), axes)
    return x.apply(op, axis=axes[0]) if x is lowered.src[0] and is_sayable and is_total else None
