"""Whether onnxruntime's CPU runs a pool faster than what it stands for.

The figures are nanoseconds, fitted to the random pools of benchmarks/reductions.py. Only their ratios matter.
"""

from __future__ import annotations

import math

from shapeopt.ir import dim, steps
from shapeopt.ir.args import Move, Pool
from shapeopt.ir.graph import toposort
from shapeopt.ir.operators import operators
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import elements
from shapeopt.targets.ort_cpu.nchwc import BLOCK

NODE = 150
WAKING_THREADS = 2000
TOO_SMALL_TO_MATTER = 1000  # elements
MARGIN = 1.7  # the estimates are rough


def _pooling(u: UOp, pool: Pool) -> float:
    taps, outputs = math.prod(pool.window.kernel), elements(u)
    planes = dim.typical(u.shape[0] * u.shape[1])
    if u.rank == 4 and dim.divide(u.shape[1], BLOCK):  # in the blocked layout, between two reorders
        planes, work = planes // BLOCK, 2 * WAKING_THREADS + 0.13 * elements(u.src[0]) + 0.04 * taps * outputs
    elif u.rank > 3 and pool.window.strides[-1] <= 2:  # vectorized along each row
        rows = outputs / max(dim.typical(u.shape[-1]), 1)
        work = (0.07 * taps * (u.rank - 3) + 0.4) * outputs + 2 * taps * rows
    else:
        work = (0.3 * taps + 0.6) * outputs
    return work / 2 + WAKING_THREADS if planes > 1 else work


def _time(u: UOp) -> float:
    launches = NODE * len(operators(u))
    if isinstance(u.arg, Pool):
        return launches + _pooling(u, u.arg)
    if isinstance(u.arg, Move):
        return launches + 0.7 * steps.moved(u.arg.steps)
    return 0 if u.op is Op.CONST else launches + 0.15 * elements(u)


def is_faster(result: UOp, source: UOp, lanes: int, copies: bool) -> bool:
    """`result` pools `source`. It replaces a fold over so many `lanes`, or a reduction of a view that `copies`."""
    if elements(source) < TOO_SMALL_TO_MATTER:
        return True
    made = toposort([result], {source, *source.src})
    pool = next(u for u in made if isinstance(u.arg, Pool))
    window = pool.arg_as(Pool).window
    taps = math.prod(window.kernel) * elements(pool)
    # A copy goes element by element if it steps along the last axis.
    is_last = window.kernel[-1] > 1 and not any(steps.moved(u.arg.steps) for u in made if isinstance(u.arg, Move))
    if lanes:
        before = (2 * lanes - 1) * NODE + taps * (0.7 if is_last and window.strides[-1] > 1 else 0.14)
    else:
        before = (2 + copies) * NODE + taps * (0.13 + copies * (1 if is_last else 0.03)) + 0.4 * elements(pool)
    # The margin is for the work on the data: the number of nodes is known.
    launches = sum(NODE * len(operators(u)) for u in made)
    return launches + MARGIN * (sum(map(_time, made)) - launches) <= before
