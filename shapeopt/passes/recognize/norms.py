"""LayerNorm, RMSNorm and GroupNorm, as PyTorch, TensorFlow, JAX and Paddle spell them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Ints
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.formula import Pattern, match, matches
from shapeopt.passes.patterns.match import (
    either_order,
    inverse_of,
    is_close,
    reduced,
    scaling,
    with_number,
)
from shapeopt.rewrite.stages import recognize

LONGEST_SCALE = 1 << 14  # a norm without a scale gets one of ones
# TensorFlow's and Keras's spellings, in which `r` is the inverse deviation.
DISTRIBUTED: tuple[Callable[..., Pattern], ...] = (
    lambda x, r, mean: x * r - mean * r,
    lambda x, r, mean: x * r + -mean * r,
    lambda x, r, mean, shift: x * r + (shift - mean * r),
    lambda x, r, mean, shift: x * r + (-mean * r + shift),
)


class Norm(NamedTuple):
    x: UOp
    axes: Ints
    epsilon: float
    centred: bool
    scale: UOp | None = None
    shift: UOp | None = None


def _bare(u: UOp) -> UOp:
    """Statistics are often worked on without their axes of length 1. `_aligned` checks where they end up."""
    return u.src[0] if u.is_reshape else u


def _aligned(norm: Norm | None, statistic: UOp) -> Norm | None:
    """`norm`, if `statistic` broadcasts along exactly its axes."""
    if not norm:
        return None
    shape = tuple(1 if axis in norm.axes else size for axis, size in enumerate(norm.x.shape))
    return norm if (1,) * (len(shape) - statistic.rank) + statistic.shape == shape else None


def _squared(u: UOp) -> UOp | None:
    found = match(u, lambda x: x**2) or match(u, lambda x: x * x)
    return found[0] if found else None


def _under_root(u: UOp) -> UOp | None:
    found = match(u := _bare(u), lambda x: x.sqrt()) or match(u, lambda x: x**0.5)
    return found[0] if found else None


def _mean_square(u: UOp) -> tuple[UOp, Ints] | None:
    scale, total = scaling(u := _bare(u)) or (1, u)
    if squares := reduced(_bare(total), "SumSquare"):
        length = dim.product(squares[0].shape[axis] for axis in squares[1])
        return squares if isinstance(length, int) and is_close(scale * length, 1, u) else None
    mean = reduced(u, "Mean")
    return (x, mean[1]) if mean and (x := _squared(mean[0])) else None


def _centred(u: UOp) -> tuple[UOp, Ints] | None:
    mean = reduced(u.src[1], "Mean") if u.op is Op.SUB else None
    return mean if mean and mean[0] is u.src[0] else None


def _spread(u: UOp) -> Norm | None:
    """`u` as a variance or a mean square, plus epsilon."""
    spread, epsilon = with_number(_bare(u), Op.ADD) or (u, 0.0)
    if square := _mean_square(spread):
        centred = _centred(square[0])
        return Norm(*centred, epsilon, True) if centred and centred[1] == square[1] else Norm(*square, epsilon, False)
    if (spread := _bare(spread)).op is Op.RELU:  # E[x^2] - E[x]^2 can round to below 0
        spread = _bare(spread.src[0])
    if spread.op is not Op.SUB or spread.src[0].shape != spread.src[1].shape:
        return None
    square, mean = _mean_square(spread.src[0]), _squared(_bare(spread.src[1]))
    return Norm(*square, epsilon, True) if square and mean and reduced(_bare(mean), "Mean") == square else None


def _inverse_deviations(u: UOp) -> Iterator[Norm]:
    """`u` as `1 / sqrt(spread)`, times a scale or not."""
    for factor, scale in ((u, None), *either_order(u, Op.MUL)):
        root, power = inverse_of(_bare(factor)), with_number(_bare(factor), Op.POW)
        inside = power[0] if power and power[1] == -0.5 else root and _under_root(root)
        if inside and (norm := _aligned(_spread(inside), factor)):
            yield norm._replace(scale=scale)


def _quotient(u: UOp) -> Norm | None:
    """`u` as a value, centred or not, over its deviation."""
    candidates = [(top, norm) for top, factor in either_order(u, Op.MUL) for norm in _inverse_deviations(factor)]
    if u.op is Op.DIV and (inside := _under_root(u.src[1])) and (norm := _aligned(_spread(inside), u.src[1])):
        candidates.append((u.src[0], norm))
    for top, norm in candidates:
        if (_centred(top) == (norm.x, norm.axes)) if norm.centred else (top is norm.x):
            return norm
    return None


def _distributed(u: UOp) -> Norm | None:
    for x, factor, mean, *shift in (found for formula in DISTRIBUTED for found in matches(u, formula)):
        for norm in _inverse_deviations(factor):
            if norm.centred and norm.x is x and reduced(mean, "Mean") == (x, norm.axes):
                return norm._replace(shift=shift[0] if shift else None)
    return None


def _layer_norm(norm: Norm) -> UOp | None:
    x, first = norm.x, norm.axes[0]
    is_trailing = all(x.shape[axis] == 1 for axis in range(first, x.rank) if axis not in norm.axes)
    sizes = dim.static(x.shape[first:])
    if not is_trailing or sizes is None or not 0 < math.prod(sizes) <= LONGEST_SCALE:
        return None
    op, ones = Op.LAYER_NORM if norm.centred else Op.RMS_NORM, x.constant(np.ones(sizes))
    return x.apply(op, ones, x.arena.absent, axis=first, epsilon=norm.epsilon)


def _instance_norm(norm: Norm) -> UOp | None:
    """A norm that keeps only the batch and one axis of channels or groups."""
    x = norm.x
    kept = [axis for axis in range(1, x.rank) if axis not in norm.axes and (axis == 1 or x.shape[axis] != 1)]
    is_last = kept == [x.rank - 1]  # moving that axis would cost what the kernel saves
    if not norm.centred or 0 in norm.axes or len(kept) != 1 or is_last:
        return None
    if not isinstance(groups := x.shape[kept[0]], int):
        return None
    if not all(dim.at_most(1, size) for size in x.shape[1:]):
        raise Declined("a group may be empty, which crashes onnxruntime's InstanceNormalization")
    perm = (0, *kept, *(axis for axis in range(1, x.rank) if axis not in kept))
    ones, zeros = x.constant(np.ones(groups)), x.constant(np.zeros(groups))
    whole = x.transpose(perm).apply(Op.INSTANCE_NORM, ones, zeros, epsilon=norm.epsilon)
    return whole.transpose([perm.index(axis) for axis in range(x.rank)])


@recognize.rule(Op.MUL, Op.DIV, Op.ADD, Op.SUB, types=[FLOAT32], exact=False)
def recognize_norm(u: UOp) -> UOp | None:
    """A value, centred or not, over the root of its mean square, along trailing axes or in groups of channels."""
    norm = _quotient(u) or _distributed(u)
    if not norm or norm.epsilon < 0 or not (whole := _layer_norm(norm) or _instance_norm(norm)):
        return None
    whole = whole * norm.scale if norm.scale else whole
    return whole + norm.shift if norm.shift else whole
