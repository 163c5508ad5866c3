"""Which fast algorithms a convolution is offered, and what each should gain."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

from shapeopt.ir import dim
from shapeopt.ir.args import Conv
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.resizes import upsampling_factors
from shapeopt.rewrite.choices import Gain
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import tile
from shapeopt.targets.cpu import CPU
from shapeopt.targets.cpu_time import WINOGRAD, WINOGRAD_IN_WASM, WinogradWork, conv_time, unblocked_time
from shapeopt.targets.ort_cpu.nchwc import SAME_3X3
from shapeopt.targets.ort_cpu.target import AnyCpu, OrtCpu
from shapeopt.targets.ort_cpu.winograd.accuracy import require_even_values
from shapeopt.targets.ort_cpu.winograd.chains import Chain
from shapeopt.targets.ort_cpu.winograd.convolve import Algorithm, Method, convolve
from shapeopt.targets.ort_cpu.winograd.estimate import extra_bytes, kept_shares, work_of

LEAST_CHANNELS = 16
MOST_TAPS = 32  # along an axis. The matrix that transforms the weights grows with their square
# The most points along an axis, by the number of axes that are transformed. With more, the error passes 4e-6.
MOST_POINTS = {1: 10, 2: 6}
MOST_SHARE = 1.1  # of the direct Conv's time, for `--tune` to try it early
MARGIN = 1.05  # by which the estimate must win, for `--deploy`
LEAST_OPSET = 11  # for Range


class Reserved(Conv):
    """This Conv is picked for Winograd's method, so the rules before the `tile` stage leave it whole."""


@tile.regional_rule(Op.CONV, exact=False, keeps_zeros=False, target=AnyCpu)
def winograd_convolution(u: UOp, users: Users, target: AnyCpu) -> Iterator[Alternative]:
    """With `--deploy` or `--tune`, a wide Conv takes up to 4 times fewer multiplications by Winograd's method."""
    for rank, (method, time) in enumerate(timed_methods(u, target)):
        is_picked = isinstance(u.arg, Reserved) and not rank
        pays = is_picked or time < MOST_SHARE * direct_time(u, target)
        gain = None if isinstance(u.arg, Reserved) else _gain(u, method, time, users, target)
        yield Alternative(partial(_proposal, u, users, method), method.name, is_picked, pays, gain)


def reserving(u: UOp, users: Users, target: AnyCpu) -> Iterator[Alternative]:
    """For an earlier rule that would take a Conv apart. The tuner would not undo that for a gain it cannot yet see."""

    def reserve() -> Proposal:
        require_even_values(u)
        return {u: u.arena.make(Op.CONV, u.src, Reserved(u.arg_as(Conv).window))}

    # `convolve_planes_in_pairs` does without: on the narrow volumes that it takes, it is the faster.
    for method, time in timed_methods(u, target)[:1]:
        pays = time < MOST_SHARE * direct_time(u, target)
        yield Alternative(reserve, "winograd", False, pays, _gain(u, method, time, users, target))


def _proposal(u: UOp, users: Users, method: Method) -> Proposal:
    require_even_values(u)
    return Chain(u, users).proposal(lambda x: convolve(u, x, method))


def _rates(target: AnyCpu) -> WinogradWork:
    return WINOGRAD if isinstance(target, OrtCpu) else WINOGRAD_IN_WASM


def direct_time(u: UOp, target: AnyCpu) -> float:
    return conv_time(u) if isinstance(target, OrtCpu) else unblocked_time(u)


def _saving(u: UOp, time: float, target: AnyCpu) -> float:
    return direct_time(u, target) - MARGIN * time


def _gain(u: UOp, method: Method, time: float, users: Users, target: AnyCpu) -> Gain | None:
    """It bears its part of the ways into and out of its chain, were all Convs taken that save time inside one."""
    if (saving := _saving(u, time, target)) <= 0:
        return None
    known, shares = u.arena.memo.get(kept_shares, (None, {}))
    if known is not users:
        best = ((x, time) for x in users if x.op is Op.CONV for _, time in timed_methods(x, target)[:1])
        savings = {x: each for x, time in best if (each := _saving(x, time, target)) > 0}
        u.arena.memo[kept_shares] = users, (shares := kept_shares(savings, users, _rates(target)))
    return Gain(saving * shares[u], extra_bytes(u, method)) if shares.get(u, 0) > 0 else None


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


def timed_methods(u: UOp, target: AnyCpu) -> list[tuple[Method, float]]:
    """Each method with its estimated time, the fastest first."""
    if not _is_wide_and_dense(u):
        return []
    factors = upsampling_factors(u.src[0])
    is_doubled = bool(factors and u.arg_as(Conv).window == SAME_3X3 and not any(factor % 2 for factor in factors[2:]))
    if (key := (timed_methods, u.src[0].shape, u.src[1].shape, u.arg, is_doubled)) not in u.arena.memo:
        methods = [Method((Algorithm(4, 3, 3, is_doubled=True),) * 2)] if is_doubled else list(_best_cuts(u))
        large = methods[0]
        if isinstance(target, OrtCpu) and not any(dim.number(size) % CPU.block for size in u.src[1].shape[:2]):
            methods += [method._replace(is_grouped=True) for method in methods]
        if len(large.forward[0]) > 1:
            methods.append(large._replace(is_by_axis=True))
        timed = ((method, work_of(u, method).time(_rates(target))) for method in methods)
        u.arena.memo[key] = sorted(timed, key=lambda pair: pair[1])  # layers repeat
    return list(u.arena.memo[key])


def _best_cuts(u: UOp) -> Iterator[Method]:
    """For large and for small tiles, a way to cut the kernel. Choices files name it, so no fitted rate decides it."""

    def multiplications(method: Method) -> float:
        work = work_of(u, method)
        written = work.spectra + work.rows * dim.number(u.src[1].shape[1]) + work.weights
        return work.products + work.transforms + CPU.products_per_copy * written

    return (min(_cuts(u.arg_as(Conv), outputs), key=multiplications) for outputs in (4, 2))


def _cuts(conv: Conv, outputs: int) -> Iterator[Method]:
    """Two axes at most are transformed: for three, the transforms would cost what the third saves."""
    kernel = conv.window.kernel
    fast = [axis for axis, size in enumerate(kernel) if size > 1][-2:]
    most_taps = MOST_POINTS[len(fast)] + 1 - outputs
    each_axis = (
        [Algorithm(outputs, taps, size) for taps in range(2, min(size, most_taps) + 1)]
        if axis in fast
        else [Algorithm(1, 1, size)]
        for axis, size in enumerate(kernel)
    )
    return map(Method, itertools.product(*each_axis))
