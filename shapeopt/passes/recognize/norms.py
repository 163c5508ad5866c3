"""LayerNorm, RMSNorm and GroupNorm, as PyTorch, TensorFlow, JAX and Paddle spell them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Ints
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.match import either_order, with_number
from shapeopt.passes.recognize.activations import inverse_of, reduced
from shapeopt.passes.stages import recognize

LONGEST_SCALE = 1 << 14  # a norm without a scale gets one of ones


class Norm(NamedTuple):
    x: UOp
    axes: Ints
    epsilon: float
    centred: bool
    scale: UOp | None = None
    shift: UOp | None = None


def _squared(u: UOp) -> UOp | None:
    if (power := with_number(u, Op.POW)) and power[1] == 2:
        return power[0]
    return u.src[0] if u.op is Op.MUL and u.src[0] is u.src[1] else None


def _mean_square(u: UOp) -> tuple[UOp, Ints] | None:
    mean = reduced(u, "Mean")
    return (x, mean[1]) if mean and (x := _squared(mean[0])) else None


def _centred(u: UOp) -> tuple[UOp, Ints] | None:
    mean = reduced(u.src[1], "Mean") if u.op is Op.SUB else None
    return mean if mean and mean[0] is u.src[0] else None


def _spread(u: UOp) -> Norm | None:
    """`u` as a variance or a mean square, plus epsilon."""
    spread, epsilon = with_number(u, Op.ADD) or (u, 0.0)
    if square := _mean_square(spread):
        is_centred = (centred := _centred(square[0])) is not None and centred[1] == square[1]
        return Norm(centred[0] if centred and is_centred else square[0], square[1], epsilon, is_centred)
    spread = spread.src[0] if spread.op is Op.RELU else spread  # E[x^2] - E[x]^2 can round to below 0
    if spread.op is Op.SUB and (square := _mean_square(spread.src[0])) and (mean := _squared(spread.src[1])):
        return Norm(*square, epsilon, centred=True) if reduced(mean, "Mean") == square else None
    return None


def _inverse_deviations(u: UOp) -> Iterator[Norm]:
    """`u` as `1 / sqrt(spread)`, times a scale or not."""
    for factor, scale in ((u, None), *either_order(u, Op.MUL)):
        root, power = inverse_of(factor), with_number(factor, Op.POW)
        inside = power[0] if power and power[1] == -0.5 else _under_root(root) if root else None
        if inside and (norm := _spread(inside)):
            yield norm._replace(scale=scale)


def _under_root(u: UOp) -> UOp | None:
    power = with_number(u, Op.POW)
    return u.src[0] if u.op is Op.SQRT else power[0] if power and power[1] == 0.5 else None


def norm_of(u: UOp) -> Norm | None:
    candidates = [(top, norm) for top, factor in either_order(u, Op.MUL) for norm in _inverse_deviations(factor)]
    if u.op is Op.DIV and (inside := _under_root(u.src[1])) and (norm := _spread(inside)):
        candidates.append((u.src[0], norm))
    for top, norm in candidates:
        if _centred(top) == (norm.x, norm.axes) if norm.centred else top is norm.x:
            return norm
    # TensorFlow: x * r + (shift - mean * r)
    for product, offset in either_order(u, Op.ADD):
        for x, factor in either_order(product, Op.MUL) if offset.op is Op.SUB else ():
            means = [reduced(mean, "Mean") for mean, other in either_order(offset.src[1], Op.MUL) if other is factor]
            for norm in _inverse_deviations(factor):
                if norm.centred and norm.x is x and (x, norm.axes) in means:
                    return norm._replace(shift=offset.src[0])
    return None


def layer_norm(norm: Norm) -> UOp | None:
    """The operator for a norm over trailing axes, without its scale and shift."""
    x, first = norm.x, norm.axes[0]
    if any(x.shape[axis] != 1 for axis in range(first, x.rank) if axis not in norm.axes):
        return None
    sizes = dim.static(x.shape[first:])
    if sizes is not None and dim.typical(dim.product(sizes)) <= LONGEST_SCALE:
        op, ones = Op.LAYER_NORM if norm.centred else Op.RMS_NORM, x.constant(np.ones(sizes))
        return x.apply(op, ones, x.arena.absent, axis=first, epsilon=norm.epsilon)
    if (
        norm.centred
        and first == 2
        and isinstance(groups := x.shape[1], int)
        and dim.at_most(1, dim.product(x.shape[2:]))
    ):
        return x.apply(
            Op.INSTANCE_NORM, x.constant(np.ones(groups)), x.constant(np.zeros(groups)), epsilon=norm.epsilon
        )
    return None


def with_parameters(u: UOp, norm: Norm) -> UOp:
    for op, parameter in ((Op.MUL, norm.scale), (Op.ADD, norm.shift)):
        u = u.apply(op, parameter) if parameter else u
    return u


@recognize.rule(Op.MUL, Op.DIV, Op.ADD, exact=False)
def recognize_norm(u: UOp) -> UOp | None:
    """A value, centred or not, over the root of its mean square along trailing axes. Misses other axes."""
    norm = norm_of(u) if u.dtype == FLOAT32 else None
    return with_parameters(whole, norm) if norm and norm.epsilon >= 0 and (whole := layer_norm(norm)) else None
