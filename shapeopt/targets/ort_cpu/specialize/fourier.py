"""Fourier transforms as matrix products. The CPU's kernels are scalar, and far slower still unless a size is 2^n."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Node
from shapeopt.ir.dim import Dim
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.ort_cpu.target import AnyCpu

LONGEST_DIRECT = 48  # points, up to which one product beats two
MOST_COEFFICIENTS = 1 << 20
LEAST_SAMPLES, LEAST_RADIX_2_SAMPLES = 256, 4096  # in all, to pay for the further kernels
# The quarter turns that make a sine each entry of a rotation: [real or imaginary result, the same of the operand].
QUARTER_TURNS = np.array([[1, 2], [0, 1]])


class Transform(NamedTuple):
    points: int
    bins: int  # how many of the results are wanted
    direction: int = -1  # the sign of the exponent
    parts: int = 2  # 1 for only the real part of each result


@specialize.rule("STFT", types=[FLOAT32], exact=False, target=AnyCpu)
def stft_as_matmuls(u: UOp) -> Alternative | None:
    """The CPU's STFT is slow. Its frames are gathered, and transformed by two small matrix products."""
    if not _is_computed(u) or (signal := u.src[0]).shape[2:] not in ((), (1,)):
        return None
    window = u.src[2] if len(u.src) > 2 and u.src[2].op is not Op.ABSENT else None
    hop, points = _number(u, 1), window.count if window and window.is_typed else _number(u, 3)
    if not hop or not isinstance(points, int) or not isinstance(bins := u.shape[2], int):
        return None
    batch, frames = u.shape[:2]
    if frames != dim.maximum((signal.shape[1] - points) // hop, 0) + 1 or points < 2:
        return None
    block = math.gcd(hop, points)
    blocks = signal.shape[1] // block
    rows = signal.narrow(1, 0, blocks * block).reshape((batch, blocks, block))
    starts = (u.arena.ramp(frames) * (hop // block)).reshape((frames, 1))
    framed = rows.gather(starts + u.arena.ramp(points // block), axis=1)
    framed = framed.reshape((batch, frames, points))
    columns = (framed * window if window else framed).transpose((0, 2, 1))
    spectrum = _transformed(columns, Transform(points, bins)).transpose((0, 3, 1, 2))
    return Alternative({u: spectrum}, pays=_pays(points, frames, batch))


@specialize.rule("DFT", types=[FLOAT32], exact=False, target=AnyCpu)
def dft_as_matmuls(u: UOp) -> Alternative | None:
    """The CPU's DFT is slow. A transform of a fixed length is two small matrix products."""
    if not _is_computed(u) or (axis := _dft_axis(u)) is None:
        return None
    x, given = u.src[0], u.arg_as(Node).given
    sizes = dim.static((x.shape[axis], x.shape[-1], u.shape[axis], u.shape[-1]))
    if not sizes or sizes[1] not in (1, 2):
        return None
    (length, components, bins, parts), is_inverse = sizes, given.get("inverse")
    is_mirrored = is_inverse and given.get("onesided")  # it has half of a real signal's spectrum
    is_sized = len(u.src) > 1 and u.src[1].op is not Op.ABSENT
    points = bins if is_mirrored else _number(u, 1) if is_sized else length
    if not points or length != (points // 2 + 1 if is_mirrored else points) or parts != (1 if is_mirrored else 2):
        return None
    others = [index for index in range(x.rank - 1) if index != axis]
    signals = dim.product(x.shape[index] for index in others)
    if points < 2:
        return None
    columns = x.transpose((x.rank - 1, axis, *others)).reshape((components, length, signals))
    if is_mirrored:  # each bin but the first and the middle one stands for its mirror image too
        counts = np.where(2 * np.arange(length) % points, 2, 1)
        columns = columns * u.constant(counts[:, None])
        columns = columns.apply(Op.CONCAT, u.constant(0).expand((components, points - length, signals)), axis=1)
    transform = Transform(points, bins, 1 if is_inverse else -1, parts)
    spectrum = _transformed(columns.reshape((1, components * points, signals)), transform)
    order = [*others, axis, x.rank - 1]
    by_signal = spectrum.transpose((0, 3, 1, 2)).reshape([u.shape[index] for index in order])
    return Alternative({u: by_signal.transpose(np.argsort(order).tolist())}, pays=_pays(points, signals))


def _is_computed(u: UOp) -> bool:
    return u.src[0].is_typed and not u.is_constant and 0 not in u.shape


def _number(u: UOp, position: int) -> int | None:
    values = dim.static(u.src[position].dims or ()) if position < len(u.src) else None
    return values[0] if values and len(values) == 1 else None


def _dft_axis(u: UOp) -> int | None:
    if u.arena.dialect.opset < 20:
        axis = u.arg_as(Node).given.get("axis", 1)
    else:
        axis = _number(u, 2) if len(u.src) > 2 and u.src[2].op is not Op.ABSENT else -2
    return None if axis is None or axis % u.rank == u.rank - 1 else axis % u.rank


def _pays(points: int, signals: Dim, batch: Dim = 1) -> bool:
    least = LEAST_SAMPLES if points & (points - 1) else LEAST_RADIX_2_SAMPLES
    return points * dim.high(signals) * dim.typical(batch) >= least


def _transformed(columns: UOp, transform: Transform) -> UOp:
    """[batch, real then imaginary samples, signals] as [batch, bins, parts, signals], by one step of Cooley and Tukey.

    Sample `n` is `n1 * inner + n2` and bin `k` is `k2 * outer + k1`. The first product sums over `n1`, and the second
    over `n2`, with a matrix for each `k1`. The constants are on the left, where quantizers leave them alone.
    """
    (batch, samples, signals), (points, bins, direction, parts), arena = columns.shape, transform, columns.arena
    components = dim.number(samples) // points
    outer = max(n for n in range(1, math.isqrt(points) + 1) if not points % n) if points > LONGEST_DIRECT else 1
    inner, groups = points // outer, -(-bins // outer)
    if 4 * outer * groups * inner > MOST_COEFFICIENTS:
        raise Declined("its length has no small factors, so its matrices would be large")
    k1 = arena.ramp(outer)
    if outer > 1:
        first = _rotations(k1, outer, outer, direction, 2, components).reshape((2 * outer, components * outer))
        columns, components = first @ columns.reshape((batch, components * outer, inner * signals)), 2
    k = k1.reshape((outer, 1)) + arena.ramp(groups) * outer
    second = _rotations(k, inner, points, direction, parts, components)
    second = second / points if direction > 0 else second
    second = second.reshape((outer, groups * parts, components * inner))
    spectrum = second @ columns.reshape((batch, outer, components * inner, signals))
    # A Gather puts the bins in order and drops the spare ones in one copy.
    wanted = arena.ramp(bins)
    places = wanted.apply(Op.MOD, outer) * groups + wanted / outer
    spectrum = spectrum.reshape((batch, outer * groups, parts, signals))
    return spectrum.gather(places, axis=1) if outer > 1 else spectrum


def _rotations(k: UOp, length: int, period: int, direction: int, parts: int, components: int) -> UOp:
    """`exp(direction * 2 pi i * k * n / period)` for `n` below `length`, as reals of [*k, parts, components, n].

    It is an expression that the runtime evaluates as it loads, so the file does not grow. Whole turns are taken off
    in integers, which keeps the angles exact to a rounding.
    """
    steps = k.arena.ramp(length) * (4 * direction)
    phases = k.constant(QUARTER_TURNS[:parts, :components, None] * period)
    angles = (k.reshape((*k.shape, 1, 1, 1)) * steps + phases).apply(Op.MOD, 4 * period)
    return (angles.cast(FLOAT32) / (2 * period / math.pi)).map("Sin")  # quantizers round a Mul
