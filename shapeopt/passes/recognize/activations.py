"""Activations and Softmax, however their arithmetic is grouped."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from numpy.polynomial import polynomial as poly

from shapeopt.ir.args import Reduce
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import UOp
from shapeopt.passes.match import either_order, is_close, scaled, scalings
from shapeopt.passes.simplify.identities import clamp_of
from shapeopt.passes.stages import recognize

ERF_SCALE = math.sqrt(0.5)
TANH_SCALE, TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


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
    return a / b[0] if u.op is Op.DIV else np.asarray(poly.polypow(a, int(b[0]))) if b[0] in (2, 3) else None


def _is_polynomial(u: UOp, x: UOp, *expected: float) -> bool:
    """The highest coefficient may be a product of rounded constants."""
    found = coefficients(u, x)
    if found is None or len(found) != len(expected):
        return False
    return all(is_close(a, b, x, roundings=2 if power == 3 else 1) for power, (a, b) in enumerate(zip(found, expected)))


def _gates(u: UOp, ops: tuple[Op, ...]) -> Iterator[tuple[UOp, UOp, Array]]:
    """Each `(x, f, [a, b])` with `u == x * (a + b * f)`, where `f` is one of `ops`."""
    for value, gate in either_order(u, Op.MUL) if u.dtype == FLOAT32 else ():
        inner = gate
        for _ in range(3):
            if inner.op in (Op.ADD, Op.MUL, Op.DIV):
                inner = inner.src[inner.src[0].op is Op.CONST]
        if inner.op in ops and (line := coefficients(gate, inner)) is not None and len(line) == 2:
            yield from ((x, inner, scale * line) for scale, x in scalings(value) if x.shape == u.shape)


@recognize.rule(Op.MUL, exact=False)
def recognize_gelu(u: UOp) -> UOp | None:
    """x * (1 + erf(x / sqrt 2)) / 2, or its tanh form. Misses one whose constants are rounded further."""
    for x, curve, (shift, scale) in _gates(u, (Op.ERF, Op.TANH)):
        inside = (0, ERF_SCALE) if curve.op is Op.ERF else (0, TANH_SCALE, 0, TANH_SCALE * TANH_CUBIC)
        if shift == scale and _is_polynomial(curve.src[0], x, *inside):
            return scaled(x.apply(Op.GELU, approximate="none" if curve.op is Op.ERF else "tanh"), 2 * scale)
    return None


@recognize.rule(Op.MUL, exact=False)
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


@recognize.rule(Op.MUL, Op.DIV, exact=False, must_pay=True)
def recognize_hard_sigmoid(u: UOp) -> UOp | None:
    """clip(x + b, 0, h) / h."""
    for scale, clip in list(scalings(u))[1:2] if u.dtype == FLOAT32 else ():
        inside, bottom, top = clamp_of(clip) or (u, 1, 1)
        if bottom == 0 and is_close(scale * top, 1, u):
            for x, shift in either_order(inside, Op.ADD):
                if shift.uniform is not None and x.shape == u.shape:
                    return x.apply(Op.HARD_SIGMOID, alpha=scale, beta=scale * shift.uniform)
    return None


@recognize.rule(Op.MUL, Op.DIV, exact=False)
def recognize_silu(u: UOp) -> UOp | None:
    """x / (1 + exp(-x)) is x * Sigmoid(x), which runtimes fuse."""
    for x, below in quotients(u) if u.dtype == FLOAT32 else ():
        for exp, one in either_order(below, Op.ADD):
            if exp.op is Op.EXP and one.uniform == 1 and x.shape == u.shape and _is_polynomial(exp.src[0], x, 0, -1):
                return x.apply(Op.MUL, x.apply(Op.SIGMOID))
    return None


def inverse_of(u: UOp) -> UOp | None:
    """`x` where `u` is `1 / x`."""
    if u.op is Op.DIV and u.src[0].uniform == 1 and u.shape == u.src[1].shape:
        return u.src[1]
    return u.src[0] if u.op is Op.RECIPROCAL else None


def quotients(u: UOp) -> list[tuple[UOp, UOp]]:
    """Each `(a, b)` with `u == a / b`."""
    if u.op is Op.DIV:
        return [(u.src[0], u.src[1])]
    return [(a, below) for a, b in either_order(u, Op.MUL) if (below := inverse_of(b))]


def reduced(u: UOp, kind: str) -> tuple[UOp, tuple[int, ...]] | None:
    """The source and the axes, where `u` is a reduction of this kind."""
    return (u.src[0], u.arg.axes) if isinstance(u.arg, Reduce) and u.arg.kind == kind else None


@recognize.rule(Op.MUL, Op.DIV, exact=False)
def recognize_softmax(u: UOp) -> UOp | None:
    """exp(x - max x) over its sum, along one axis. Without the max it overflows differently, and stays."""
    for exp, below in quotients(u) if u.dtype == FLOAT32 else ():
        if exp.op is Op.EXP and (centred := exp.src[0]).op is Op.SUB and (top := reduced(centred.src[1], "Max")):
            x, axes = top
            is_sayable = len(axes) == 1 and (u.arena.dialect.opset >= 13 or axes[0] == u.rank - 1)
            if x is centred.src[0] and reduced(below, "Sum") == (exp, axes) and is_sayable:
                return x.apply(Op.SOFTMAX, axis=axes[0])
    return None
