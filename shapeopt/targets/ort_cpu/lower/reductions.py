"""Put reductions on the runtime's fast paths, in two stages where one would be slow.

Adjacent axes count as one, so every stage is [outer, reduced, inner]. onnxruntime's CPU kernels share the
outer axis among threads and vectorize along the inner one, so both should be long.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from shapeopt.ir import dim
from shapeopt.ir.args import Pool, Reduce, Window
from shapeopt.ir.dim import Dim, product
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.steps import Cut, Slice
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.match import is_wide_float
from shapeopt.rewrite.choices import Gain
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.rounding.sums import LONGEST, SHORT
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import CPU
from shapeopt.targets.cpu_time import pass_time
from shapeopt.targets.ort.runs import LEAST_PIECE, STAGES, AxisRun, around, divisor, runs_of, stage, staged
from shapeopt.targets.ort.target import Splitting
from shapeopt.targets.ort_cpu.nchwc import follows_conv
from shapeopt.targets.ort_cpu.scalar_reductions import MOST_CACHED, vectorized
from shapeopt.targets.ort_cpu.target import AnyCpu, OrtCpu

FAST = ("Sum", "Mean", "Max", "Min")  # the others are scalar loops
JOINS = {"Sum": Op.ADD, "Max": Op.MAX, "Min": Op.MIN}

ENOUGH_ROWS = 4
VECTOR = CPU.vector
LONG = 256


def _least(size: Dim) -> int:
    """A dynamic size is taken to be 1, unless it is known to be more: a batch often is."""
    return dim.number(dim.substitute(size, lambda symbol: max(symbol.low, 1)))


@lower.rule(Op.REDUCE, types=[FLOAT32], exact=False, target=OrtCpu)
def mean_as_global_pool(u: UOp) -> Alternative | None:
    """On the CPU, the mean of each image channel is a GlobalAveragePool, which reads the layout of a Conv.

    It loses before onnxruntime 1.24 and without that layout, so only `--deploy` and `--tune` take it.
    """
    x, reduction = u.src[0], u.arg_as(Reduce)
    if (reduction.kind, reduction.axes, u.rank) != ("Mean", (2, 3), 4):
        return None
    if not follows_conv(x) or not all(dim.at_most(1, size) for size in x.shape[1:]):
        return None
    if (sizes := dim.static(x.shape[2:])) and math.prod(sizes) > LONGEST and max(sizes) <= SHORT:
        # A pool adds its terms one after another, so each row gets a sum of its own.
        x = u.arena.make(Op.POOL, (x,), Pool("Mean", Window.plain((1, sizes[1])), whole=True))
    pooled = u.arena.make(Op.REDUCE, (x,), replace(reduction, pooled=True))
    return Alternative({u: pooled}, keeps_promise=False, gain=Gain(pass_time(u.src[0])))


@staged.register
def _staged(target: AnyCpu, u: UOp, runs: list[AxisRun]) -> UOp | None:
    x, reduction, settings = u.src[0], u.arg_as(Reduce), target.splitting
    kind, lengths = reduction.kind, [dim.number(run.length) for run in runs if run.is_reduced]
    if kind not in FAST and (result := vectorized(u, runs, partial(_reduced, target))):
        return result
    if len(runs) == 1:
        return _whole(u, lengths[0], settings)
    result = _in_stages(x, kind, runs, settings)
    return result and result.reshape(u.shape)


def _reduced(target: AnyCpu, x: UOp, kind: str, axes: Sequence[int]) -> UOp:
    u = x.reduce(kind, axes)
    is_large = dim.typical(x.count) >= target.splitting.least_elements
    return (is_large and _staged(target, u, runs_of(x.shape, tuple(axes)))) or u


def _whole(u: UOp, length: int, settings: Splitting) -> UOp | None:
    """A reduction of everything is vectorized on one thread, so only a very large one gains from more."""
    x, kind, axes = u.src[0], u.arg_as(Reduce).kind, u.arg_as(Reduce).axes
    pieces = (
        divisor(length, settings, 1) if kind in FAST and length >= max(CPU.least_for_threads, settings.ratio) else 1
    )
    if pieces > 1:
        parts = _in_place(x, kind, pieces, length // pieces, 1) or stage(x, kind, pieces, length // pieces, 1)
        return stage(parts, kind, 1, pieces, 1).reshape(u.shape)
    is_plain = len(axes) == x.rank or (kind in FAST and axes == tuple(range(axes[0], x.rank)))
    return None if is_plain else u.arena.make(Op.REDUCE, u.src, Reduce(kind, tuple(range(x.rank))))


def _in_place(x: UOp, kind: str, outer: Dim, length: int, inner: Dim) -> UOp | None:
    """The same stage without a Reshape, if its run is whole axes of `x`."""
    for start, end in itertools.combinations(range(x.rank + 1), 2):
        is_bare = (outer != 1 or start == 0) and (inner != 1 or end == x.rank) and 1 not in x.shape[start:end]
        if is_bare and (product(x.shape[:start]), product(x.shape[start:end])) == (outer, length):
            return x.reduce(kind, range(start, end))
    return None


def _in_stages(x: UOp, kind: str, runs: list[AxisRun], settings: Splitting) -> UOp | None:
    reduced = [index for index, run in enumerate(runs) if run.is_reduced]
    if len(reduced) == 1:
        return _split(x, kind, *around(runs, reduced[0]), settings)
    is_fast = len(runs) == 3 and _least(runs[1].length) > 1 and dim.typical(runs[2].length) >= VECTOR // 2
    if kind not in FAST or is_fast:
        return None
    elements = dim.typical(x.count)
    # With channels last, every stage is vectorized along them, however short it is.
    has_channels = (
        not runs[-1].is_reduced and dim.typical(runs[-1].length) >= VECTOR and elements >= CPU.least_for_stage_pass
    )
    # One run at a time, starting with the one that shrinks the data most, if its stage can be vectorized.
    while reduced := [index for index, run in enumerate(runs) if run.is_reduced]:
        index = max(reduced, key=lambda index: _worth(*around(runs, index)[1:], has_channels))
        outer, length, inner = around(runs, index)
        if kind in ("Sum", "Mean") and inner != 1 and dim.typical(outer) * LONG > elements:
            return None  # each of its tiny matrices would be a product of its own
        pieces = _split(x, kind, outer, length, inner, settings)
        if dim.typical(x.count) == elements and not (_worth(length, inner, has_channels)[0] and (pieces or outer != 1)):
            return None
        x = pieces or _in_place(x, kind, outer, length, inner) or stage(x, kind, outer, length, inner)
        runs = runs[:index] + runs[index + 1 :]
    return x


def _worth(length: int, inner: Dim, has_channels: bool) -> tuple[bool, int]:
    is_long = length >= VECTOR if inner == 1 else dim.typical(inner) >= VECTOR and length >= VECTOR // 2
    return is_long or length >= 4 * LONG or (has_channels and dim.typical(inner) >= LONG), length


def _lanes(length: int) -> int:
    return next((n for n in range(2 * VECTOR, 3, -1) if length % n == 0 and length >= n * LEAST_PIECE), 1)


def _split(x: UOp, kind: str, outer: Dim, length: int, inner: Dim, settings: Splitting) -> UOp | None:
    """Pieces lengthen the outer axis, and lanes the inner one."""
    if length < settings.ratio or dim.typical(x.count) < settings.least_elements:
        return None
    rows = _least(outer if kind in FAST else outer * inner)
    needs_rows = rows == 1 or (rows < ENOUGH_ROWS and inner != 1 and length >= 16 * LONG)
    is_leading = outer == 1 and x.shape[0] != 1  # a kept axis of length 1 in front counts for the runtime
    if kind in ("Sum", "Mean") and is_leading and 2 * VECTOR < length < 2 * LONG and dim.typical(inner) >= 2 * LONG:
        needs_rows = False  # the kernel for a leading axis takes these well
    if length < 4 * VECTOR and dim.typical(x.count) > MOST_CACHED:
        needs_rows = False  # the partial results would go to memory too
    is_narrow = isinstance(inner, int) and 1 < inner < VECTOR and (kind in ("Sum", "Mean") or inner % 4 != 0)
    needs_lanes = kind in FAST and is_narrow and length >= LONG
    # Few pieces of a short axis, or the second stage would be most of the work again.
    few = replace(settings, divisors=(settings.divisors[0], min(settings.divisors[1], max(length // 32, 6))))
    pieces = divisor(length, few, outer * inner) if needs_rows else 1
    rest = length // pieces
    lanes = _lanes(rest) if needs_lanes else 1
    if pieces == lanes == 1:
        return _body_and_tail(x, kind, outer, length, inner, settings) if needs_rows else None
    first, second = STAGES.get(kind, (kind, kind))
    parts = stage(x, first, outer * pieces, rest // lanes, lanes * inner)
    count = pieces * lanes
    return _split(parts, second, outer, count, inner, settings) or stage(parts, second, outer, count, inner)


def _body_and_tail(x: UOp, kind: str, outer: Dim, length: int, inner: Dim, settings: Splitting) -> UOp | None:
    """For a length that has no useful divisor."""
    unit = settings.divisors[1] * (2 * VECTOR if isinstance(inner, int) and 1 < inner < VECTOR else 1)
    is_joinable = kind in JOINS and (is_wide_float(x) or x.arena.dialect.opset >= 12)
    if (
        not is_joinable
        or length < LEAST_PIECE * unit
        or not length % unit
        or dim.typical(x.count) < CPU.least_for_stage_copy
    ):
        return None
    cut = length - length % unit
    own = (axis for axis, size in enumerate(x.shape) if (product(x.shape[:axis]), size) == (outer, length))
    if (axis := next(own, None)) is None:
        x, axis = x.reshape([size for size in (outer, length, inner) if size != 1]), int(outer != 1)
    body, tail = (x.step(Slice(x.shape, (Cut(axis, *span),))) for span in ((0, cut), (cut, length)))
    if not (head := _split(body, kind, outer, cut, inner, settings)):
        return None
    rest = tail.reduce(kind, [axis] * (length - cut > 1))
    return head.reshape(rest.shape).apply(JOINS[kind], rest)
