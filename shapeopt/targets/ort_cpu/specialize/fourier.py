"""Fourier transforms as matrix products. The CPU's kernels are scalar, and far slower still unless a size is 2^n."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Node, Pad
from shapeopt.ir.dim import Dim
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import Declined, UOp
from shapeopt.ir.view import Sub, View
from shapeopt.passes.patterns.fourier_basis import fourier_basis
from shapeopt.passes.patterns.indices import in_blocks
from shapeopt.rewrite.facts import is_finite
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.rounding.spectra import is_filter_bank
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.ort_cpu.target import AnyCpu

LONGEST_DIRECT = 48  # points, up to which one product beats two
MOST_COEFFICIENTS = 1 << 20
LEAST_SAMPLES, LEAST_RADIX_2_SAMPLES = 256, 4096  # in all, to pay for the further kernels
# For a Conv: the filters that repay the copies, and the frames or else the weights that repay the further kernels.
LEAST_FILTERS, LEAST_FRAMES, LEAST_WEIGHTS = 256, 32, 1 << 17
LEAST_BLOCK = 8  # samples that frames are gathered in, or that takes twice as long
# The quarter turns that make a sine each entry of a rotation: [real or imaginary result, the same of the operand].
QUARTER_TURNS = np.array([[1, 2], [0, 1]])
CONJUGATING = np.array([[0, 0], [0, 2]]).reshape(2, 1, 1, 2)  # the further ones, for the operand and for its conjugate


class Transform(NamedTuple):
    points: int
    bins: int  # how many of the results are wanted
    direction: int = -1  # the sign of the exponent
    parts: int = 2  # 1 for only the real part of each result
    divisor: int = 1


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
    columns = _columns(signal, frames, hop, points, window)
    spectrum = UOp.gather(*_transformed(columns, Transform(points, bins)), axis=1).transpose((0, 3, 1, 2))
    return Alternative({u: spectrum}, pays=_pays(points, frames, batch))


@specialize.regional_rule(Op.CONV, types=[FLOAT32], since=11, exact=False, target=AnyCpu)
def fourier_filters_as_stft(u: UOp, users: Users) -> Iterator[Alternative]:
    """Convs whose filters are a windowed Fourier basis are an STFT, which takes far fewer multiplications."""
    x, window = u.src[0], u.arg_as(Conv).window
    if not is_filter_bank(u) or u in users.tried or u.is_constant or window.auto_pad or window.dilations != (1,):
        return
    alike = [each for each in users[x] if is_filter_bank(each) and each.src[0] is x and each.arg == u.arg]
    users.tried.update(alike)
    if not (basis := fourier_basis([each.src[1].values[:, 0] for each in alike])):
        return
    if not is_finite(x):
        raise Declined("an infinity in its signal would become NaN")
    (batch, _, frames), (hop,), (taps,) = u.shape, window.strides, window.kernel

    def transformed() -> Proposal:
        signal = _padded(x, 2, window.before[0], window.after[0])
        columns = _columns(signal.reshape((batch, signal.shape[2])), frames, hop, taps, u.constant(basis.window))
        transform = Transform(basis.points, 1 + max(int(each.max()) for each in basis.rows) // 2, basis.direction)
        spectrum, places = _transformed(_padded(columns, 1, 0, basis.points - taps), transform)
        spectrum = spectrum.reshape((batch, 2 * spectrum.shape[1], frames))
        results = {}
        for conv, rows in zip(alike, basis.rows):
            result = spectrum.gather(places.gather(places.constant(rows // 2), 0) * 2 + places.constant(rows % 2), 1)
            bias = conv.src[2]
            results[conv] = result if bias.op is Op.ABSENT else result + bias.reshape((bias.count, 1))
        return results

    filters = sum(map(len, basis.rows))
    is_long = isinstance(frames, int) and frames * dim.typical(batch) >= LEAST_FRAMES
    is_wide = filters * (1 if math.gcd(hop, taps) >= LEAST_BLOCK else 0.5) >= max(LEAST_FILTERS, basis.points / 2)
    yield Alternative(transformed, pays=is_wide and (is_long or filters * taps >= LEAST_WEIGHTS))


def _columns(signal: UOp, frames: Dim, hop: int, points: int, window: UOp | None) -> UOp:
    """[batch, points, frames]."""
    walk = View(signal.count, 0, (Sub(frames, hop), Sub(points, 1)), (frames, points))
    framed = in_blocks(signal.reshape(signal.shape[:2]), 1, walk, math.gcd(hop, points))
    return (framed * window if window else framed).transpose((0, 2, 1))


def _padded(x: UOp, axis: int, before: int, after: int) -> UOp:
    starts, ends = (tuple(size if each == axis else 0 for each in range(x.rank)) for size in (before, after))
    return x.arena.make(Op.PAD, (x, x.constant(0)), Pad(starts, ends)) if before or after else x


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
    if not points or points < 2 or parts != (1 if is_mirrored else 2) or (is_mirrored and length != points // 2 + 1):
        return None
    others = [index for index in range(x.rank - 1) if index != axis]
    signals = dim.product(x.shape[index] for index in others)
    x, length = x.narrow(axis, 0, points), min(length, points)
    columns = x.transpose((x.rank - 1, axis, *others)).reshape((components, length, signals))
    if is_mirrored:  # each bin but the first and the middle one stands for its mirror image too
        has_image = (u.arena.ramp(length) * 2).apply(Op.MOD, points).cast(FLOAT32).apply(Op.MIN, 1)
        columns = columns * (has_image + 1).reshape((length, 1))
    columns = _padded(columns, 1, 0, points - length).reshape((1, components * points, signals))
    transform = Transform(points, bins, 1, parts, points) if is_inverse else Transform(points, bins)
    spectrum = UOp.gather(*_transformed(columns, transform), axis=1)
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


def _transformed(columns: UOp, transform: Transform) -> tuple[UOp, UOp]:
    """[batch, real then imaginary samples, signals] as [batch, rows, parts, signals], and the row of each bin.

    It is one step of Cooley and Tukey. Sample `n` is `n1 * inner + n2` and bin `k` is `k2 * outer + k1`. The first
    product sums over `n1`, and the second over `n2`, with a matrix for each `k1`. Of real samples, the first gives at
    `-k1` the conjugate of what it gives at `k1`, so half is enough. Quantizers leave constants on the left alone.
    """
    (batch, samples, signals), (points, bins, direction, parts, divisor) = columns.shape, transform
    components, arena = dim.number(samples) // points, columns.arena
    outer = max(n for n in range(1, math.isqrt(points) + 1) if not points % n) if points > LONGEST_DIRECT else 1
    inner, groups = points // outer, -(-bins // outer)
    if 4 * outer * groups * inner > MOST_COEFFICIENTS:
        raise Declined("its length has no small factors, so its matrices would be large")
    kept, sides = (outer // 2 + 1, 2) if components == 1 and outer > 2 else (outer, 1)
    k1 = arena.ramp(kept)
    if outer > 1:
        first = _rotations(k1, outer, outer, direction, QUARTER_TURNS[:, :components])
        first = first.reshape((2 * kept, components * outer))
        columns, components = first @ columns.reshape((batch, components * outer, inner * signals)), 2
    residues = (k1.reshape((kept, 1, 1)) * k1.constant([[1], [-1]][:sides])).apply(Op.MOD, outer)
    turns = (QUARTER_TURNS + CONJUGATING[:sides])[..., :parts, :components]
    second = _rotations(residues + arena.ramp(groups) * outer, inner, points, direction, turns)
    second = (second / divisor if divisor > 1 else second).reshape((kept, sides * groups * parts, components * inner))
    spectrum = second @ columns.reshape((batch, kept, components * inner, signals))
    firsts = k1.constant([(sides * r if r < kept else 2 * (outer - r) + 1) * groups for r in range(outer)])
    places = firsts.gather(arena.ramp(bins).apply(Op.MOD, outer), axis=0) + arena.ramp(bins) / outer
    return spectrum.reshape((batch, kept * sides * groups, parts, signals)), places


def _rotations(k: UOp, length: int, period: int, direction: int, turns: Array) -> UOp:
    """`exp(direction * 2 pi i * k * n / period)` for `n` below `length`, as reals of [*k, parts, components, n].

    It is an expression that the runtime evaluates as it loads, so the file does not grow. Whole turns are taken off
    in integers, which keeps the angles exact to a rounding.
    """
    steps = k.arena.ramp(length) * (4 * direction)
    angles = (k.reshape((*k.shape, 1, 1, 1)) * steps + k.constant(turns[..., None] * period)).apply(Op.MOD, 4 * period)
    return (angles.cast(FLOAT32) / (2 * period / math.pi)).map("Sin")  # quantizers round a Mul
