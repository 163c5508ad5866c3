"""Which fast algorithms are worth timing for a convolution."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

from shapeopt.ir import dim
from shapeopt.ir.args import Conv
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.resizes import upsampling_factors
from shapeopt.rewrite.cost import products
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import tile
from shapeopt.targets.cpu import CPU
from shapeopt.targets.ort_cpu.nchwc import SAME_3X3
from shapeopt.targets.ort_cpu.target import OrtCpu
from shapeopt.targets.ort_cpu.winograd.accuracy import require_even_values
from shapeopt.targets.ort_cpu.winograd.chains import Chain
from shapeopt.targets.ort_cpu.winograd.convolve import Algorithm, convolve, tiling_of

LEAST_CHANNELS = 32
MOST_TAPS = 32  # along an axis. The matrix that transforms the weights grows with their square
# The most points along an axis, by the number of axes that are transformed. With more, the error passes 4e-6.
MOST_POINTS = {1: 10, 2: 6}
MOST_SHARE = 1.0  # of the direct Conv's time
UNBLOCKED = 1.4  # how much slower a direct Conv is outside NCHWc
LEAST_OPSET = 11  # for Range


class Reserved(Conv):
    """The tuner has picked this Conv for Winograd's method, so the rules before the `tile` stage leave it whole."""


@tile.regional_rule(Op.CONV, exact=False, keeps_zeros=False, target=OrtCpu)
def winograd_convolution(u: UOp, users: Users) -> Iterator[Alternative]:
    """Where `--tune` finds it faster, a wide Conv takes up to 4 times fewer multiplications by Winograd's method."""
    for rank, (algorithms, pays) in enumerate(_best(u)):
        name = "x".join(f"F({each.outputs},{each.taps})" for each in algorithms if each.outputs > 1)
        is_picked = isinstance(u.arg, Reserved) and not rank
        yield Alternative(partial(_proposal, u, users, algorithms), name, is_picked, pays)


def reserving(u: UOp) -> Iterator[Alternative]:
    """For an earlier rule that would take a Conv apart. The tuner would not undo that for a gain it cannot yet see."""
    # `convolve_planes_in_pairs` does without: on the narrow volumes that it takes, it is the faster.
    if any(pays for _, pays in _best(u)):
        reserved = Reserved(u.arg_as(Conv).window)
        yield Alternative(lambda: {u: u.arena.make(Op.CONV, u.src, reserved)}, "winograd", keeps_promise=False)


def _proposal(u: UOp, users: Users, algorithms: Sequence[Algorithm]) -> Proposal:
    require_even_values(u)
    return Chain(u, users).proposal(lambda x: convolve(u, x, algorithms))


def _is_wide_and_dense(u: UOp) -> bool:
    (x, weight, _), conv = u.src, u.arg_as(Conv)
    if u.dtype != FLOAT32 or conv.group > 1 or set(conv.window.strides) != {1}:
        return False
    if not 1 < max(conv.window.kernel) <= MOST_TAPS:
        return False
    if not weight.is_constant or not dim.static(weight.shape) or x.is_constant or u.arena.dialect.opset < LEAST_OPSET:
        return False
    is_wide = all(dim.at_most(LEAST_CHANNELS, channels) for channels in weight.shape[:2])
    return is_wide and x.shape[1] == weight.shape[1] and all(dim.at_most(1, size) for size in u.shape[2:] + x.shape[2:])


def _best(u: UOp) -> list[tuple[Sequence[Algorithm], bool]]:
    """For small and for large tiles, the best way to cut the kernel, and whether it may beat the direct Conv."""
    if not _is_wide_and_dense(u):
        return []
    factors = upsampling_factors(u.src[0])
    if factors and u.arg_as(Conv).window == SAME_3X3 and not any(factor % 2 for factor in factors[2:]):
        doubled = [Algorithm(4, 3, 3, is_doubled=True)] * 2
        return [(doubled, _share(u, doubled) < MOST_SHARE)]
    if (key := (_best, u.src[0].shape, u.src[1].shape, u.arg)) not in u.arena.memo:  # layers repeat
        best = (min(_candidates(u.arg_as(Conv), outputs), key=partial(_share, u)) for outputs in (4, 2))
        u.arena.memo[key] = sorted(
            ((each, _share(u, each) < MOST_SHARE) for each in best), key=lambda pair: not pair[1]
        )
    return list(u.arena.memo[key])


def _candidates(conv: Conv, outputs: int) -> Iterator[Sequence[Algorithm]]:
    """Two axes at most are transformed: for three, the transforms would cost what the third saves."""
    kernel = conv.window.kernel
    fast = [axis for axis, size in enumerate(kernel) if size > 1][-2:]
    most_taps = MOST_POINTS[len(fast)] + 1 - outputs
    return itertools.product(
        *(
            [Algorithm(outputs, taps, size) for taps in range(2, min(size, most_taps) + 1)]
            if axis in fast
            else [Algorithm(1, 1, size)]
            for axis, size in enumerate(kernel)
        )
    )


def _share(u: UOp, algorithms: Sequence[Algorithm]) -> float:
    """A hopeful estimate of the time, as a share of the direct Conv's. It counts in multiplications."""
    outputs, inputs = map(dim.number, u.src[1].shape[:2])
    tiling, points = tiling_of(u, algorithms), math.prod(each.points for each in algorithms)
    widened, area = inputs * math.prod(each.segments for each in algorithms), math.prod(tiling.tile)
    tiles, weights = dim.typical(tiling.batch * tiling.tiles), points * widened * outputs
    transforms = points * (points * widened + area * outputs)
    written = points * (2 * widened + outputs) + area * (inputs + 3 * outputs)
    fast = tiles * (weights + transforms + CPU.products_per_copy * written)
    fast += CPU.products_per_copy * weights * tiling.strips
    return fast / max(products(u) * (1 if u.rank == 4 else UNBLOCKED), 1)
