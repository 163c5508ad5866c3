"""The one estimate of how long onnxruntime's CPU takes, in nanoseconds on two AVX-512 threads. Only ratios matter.

Those of pools are fitted to the random cases of benchmarks/reductions.py, and those of Winograd's method to the
random layers of benchmarks/winograd.py.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from shapeopt.ir import dim, steps
from shapeopt.ir.args import Conv, Move, Pool
from shapeopt.ir.operators import operators
from shapeopt.ir.ops import LEAVES, Op
from shapeopt.ir.steps import Transpose
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import elements, products
from shapeopt.rewrite.ledger import Trade
from shapeopt.targets.cpu import CPU

NODE = 150
PRODUCT = 0.008  # one multiplication of a Conv or a MatMul
WAKING_THREADS = 2000
MARGIN = 1.7  # the estimates are rough
FILTERS_AT_ONCE = 4 * CPU.block  # a thread's unit of work is one row for this many
SCALAR_AVERAGE_SINCE = 19  # the opset from which AveragePool is a scalar loop


class WinogradWork(NamedTuple):
    """What a fast convolution does, counted. The same record holds the time that one of each takes."""

    strips: float = 0
    products: float = 0
    weights: float = 0  # that are read, once for each strip
    packed: float = 0  # weights that a MatMul copies, once for each block
    transforms: float = 0  # their multiplications
    between: float = 0  # the elements between the transforms of two axes
    spectra: float = 0  # the elements before and after the products
    reordered: float = 0  # those of them that go into and out of NCHWc
    rows: float = 0  # that are gathered
    indices: float = 0  # that are computed in each run
    entered: float = 0  # the elements on the way into a chain
    left: float = 0
    copied: float = 0  # the elements that the links of a chain copy. Its rate is read from profiles

    def time(self, rates: WinogradWork) -> float:
        return math.fsum(count * rate for count, rate in zip(self, rates))


WINOGRAD = WinogradWork(0, 0.0066, 0.064, 0.1, 0.0076, 0.35, 0, 0.18, 17, 13, 1.2, 0.79, 0.2)
# On the scale of `unblocked_time`. Multiplying is so slow there that copies count for little.
WINOGRAD_IN_WASM = WinogradWork(0, 0.0071, 0, 0.019, 0.0067, 0.029, 0.04, 0, 4.5, 2.9, 0.016, 0.35, 0.03)


def is_depthwise(u: UOp) -> bool:
    return u.op is Op.CONV and u.arg_as(Conv).group > 1 and u.src[1].shape[:2] == (u.arg_as(Conv).group, 1)


def pass_time(u: UOp) -> float:
    """Of a reorder, or another copy of `u`."""
    return 1500 + 0.12 * elements(u)


def _filters_and_taps(conv: UOp) -> tuple[int, int]:
    """The filters of a group, and how many input elements each is multiplied with, in all groups."""
    filters = dim.number(conv.shape[1]) // conv.arg_as(Conv).group
    return filters, products(conv) // filters


def unblocked_time(conv: UOp) -> float:
    """Its windows are copied out for a matrix product, unless they are single elements."""
    filters, taps = _filters_and_taps(conv)
    window = conv.arg_as(Conv).window
    return taps * (0.1 * (set(window.kernel + window.strides) != {1}) + filters / 136)


def blocked_time(conv: UOp, *, is_one_row: bool = False) -> float:
    filters, taps = _filters_and_taps(conv)
    if is_depthwise(conv):
        return 0.025 * taps
    sets = [min(FILTERS_AT_ONCE, filters - start) for start in range(0, filters, FILTERS_AT_ONCE)]
    times = [0.22 + 0.12 * -(-size // CPU.block) for size in sets]
    is_uneven = is_one_row and conv.arg_as(Conv).group == 1
    return taps * (sum(times[: (len(times) + 1) // 2]) if is_uneven else sum(times) / 2)


def conv_time(conv: UOp) -> float:
    """Of a dense Conv. Only those of images run in NCHWc."""
    return blocked_time(conv, is_one_row=conv.shape[2] == 1) if conv.rank == 4 else unblocked_time(conv)


def moves_one_axis(perm: tuple[int, ...]) -> bool:
    others = ([axis for axis in perm if axis != moved] for moved in perm)
    return any(rest == sorted(rest) for rest in others)


def moved_singly(values: Iterable[UOp]) -> int:
    """The elements that large Transposes among `values` move one at a time, on one thread."""
    moves = (step for u in values if isinstance(u.arg, Move) and not u.is_constant for step in u.arg.steps)
    odd = (step.view for step in moves if isinstance(step, Transpose) and not moves_one_axis(step.perm))
    sizes = (dim.typical(view.extent) for view in odd if view.subs and view.subs[-1].stride != 1)
    return sum(size for size in sizes if size >= CPU.least_for_moves)


def _pooling(u: UOp, pool: Pool) -> float:
    taps, outputs = math.prod(pool.window.kernel), elements(u)
    planes = dim.typical(u.shape[0] * u.shape[1])
    is_blocked = u.rank == 4 and dim.divide(u.shape[1], CPU.block)
    if pool.kind == "Mean" and u.arena.dialect.opset >= SCALAR_AVERAGE_SINCE:
        # The blocked layout has a fast kernel, but not every CPU has that layout: the loop only needs no margin.
        work = 0.8 * (u.rank - 2) * taps * outputs / (MARGIN if is_blocked else 1)
    elif is_blocked:  # between two reorders
        planes, work = planes // CPU.block, 2 * WAKING_THREADS + 0.13 * elements(u.src[0]) + 0.04 * taps * outputs
    elif u.rank > 3 and pool.window.strides[-1] <= 2:  # vectorized along each row
        rows = outputs / max(dim.typical(u.shape[-1]), 1)
        work = (0.07 * taps * (u.rank - 3) + 0.4) * outputs + 2 * taps * rows
    else:
        work = (0.3 * taps + 0.6) * outputs
    return work / 2 + WAKING_THREADS if planes > 1 else work


def nanoseconds(u: UOp) -> float:
    if u.is_constant or u.op in LEAVES:
        return 0
    launches = NODE * len(operators(u))
    if isinstance(u.arg, Pool):
        return launches + _pooling(u, u.arg)
    if isinstance(u.arg, Move):
        return launches + 0.7 * steps.moved(u.arg.steps)
    return launches + (0.15 * elements(u) if u.is_typed else 0) + PRODUCT * products(u)


def makes_slower_pool(trade: Trade, margin: float = MARGIN) -> bool:
    """Whether a fold over slices, or a reduction of a view, would become a pool that takes longer."""
    pool = next((u for u in trade.born if isinstance(u.arg, Pool) and u.arg.whole), None)
    reads_view = any(x.op is Op.VIEW for u in trade.dead for x in u.src)
    if not pool or not reads_view or any(u.op is Op.POOL for u in trade.dead):
        return False
    window, made = pool.arg_as(Pool).window, [u for u in trade.born if u.op not in LEAVES]
    if elements(pool.src[0]) < CPU.least_for_change:
        return False
    lanes = math.prod(window.kernel)
    taps, copies = lanes * elements(pool), pool.count * lanes != pool.src[0].count or window.is_padded
    copies |= any(steps.moved(u.arg.steps) for u in trade.dead if isinstance(u.arg, Move))
    # A copy goes element by element if it steps along the last axis.
    is_last = window.kernel[-1] > 1 and not any(steps.moved(u.arg.steps) for u in made if isinstance(u.arg, Move))
    if all(u.op is not Op.REDUCE or u.src[0].op is Op.CONCAT for u in trade.proposal):
        before = (2 * lanes - 1) * NODE + taps * (0.7 if is_last and window.strides[-1] > 1 else 0.14)
    else:
        # A reduction of several runs of axes is a scalar loop, and so is a pool with a longer last stride.
        spares_loop = sum(size > 1 for size in window.kernel) > 1 and window.strides[-1] <= 2
        per_tap, per_output = (0.35, 1.4) if spares_loop else (0.13, 0.4)
        copying = copies * (NODE + taps * (1 if is_last else 0.03))
        before = 2 * NODE + copying + per_tap * taps + per_output * elements(pool)
    before += sum(nanoseconds(u) for u in trade.dead if u.op is Op.CONCAT)
    # The margin is for the work on the data: the number of nodes is known.
    launches = sum(NODE * len(operators(u)) for u in made)
    return launches + margin * (sum(nanoseconds(u) for u in made) - launches) > before
