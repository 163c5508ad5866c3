"""On the CPU a Transpose is fast only if its last axis stays, or it swaps the axes of a few large matrices."""

from __future__ import annotations

from functools import reduce

from shapeopt.ir import dim, generate, steps
from shapeopt.ir.args import Move
from shapeopt.ir.dim import Shape, product
from shapeopt.ir.ops import Op
from shapeopt.ir.steps import Dialect, Reshape, Spelling, Step, Transpose
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import View, tiling
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import CPU
from shapeopt.targets.cpu_time import moves_one_axis
from shapeopt.targets.ort_cpu.target import AnyCpu


def _as_gather(view: View, source: Shape) -> Spelling | None:
    """A permutation that keeps its last axis, as a Gather of blocks, which the runtime merges with nothing."""
    first, last = view.subs[0], view.subs[-1]
    lead = first.length if first.length * first.stride == view.extent else 1
    if view.is_reshape or (blocks := dim.divide(view.extent, lead * last.length)) is None:
        return None
    frame = lead, blocks, last.length
    gather = next(generate.shuffles(view.reshape(frame), frame), None)
    return gather and (Reshape(source, frame), *gather, Reshape(frame, view.shape))


def _faster(step: Step, dialect: Dialect, least: int) -> Spelling:
    """Every permutation is one that keeps the last axis, then a swap of two axes."""
    subs, order = step.view.subs, tiling(step.view.subs, step.view.extent)
    if step.operator not in ("Transpose", "DepthToSpace") or not order or len(order) < 2:
        return (step,)  # SpaceToDepth's own kernel is twice as fast as two Transposes
    source, perm = tuple(sub.length for sub in order), tuple(map(order.index, subs))
    last, place = len(perm) - 1, perm.index(len(perm) - 1)
    if place == last or dim.typical(step.view.extent) < least:
        return (step,)
    before, after = perm[:place], perm[place + 1 :]
    matrices, rows = (product(source[axis] for axis in axes) for axes in (before, after))
    # The outer axes go first: onnxruntime would merge the other order back into one Transpose.
    if dim.typical(matrices) >= CPU.many_matrices and dim.typical(rows * source[last]) <= CPU.small_matrix:
        outer, inner = (*after, *before, last), Transpose((rows, matrices * source[last]), (1, 0))
    elif isinstance(step, Transpose) and moves_one_axis(step.perm):
        return (step,)
    else:
        outer, inner = (*before, *after, last), Transpose((matrices, rows, source[last]), (0, 2, 1))
    view = View.transpose(source, outer).reshape(inner.source)
    blocks = _as_gather(view, step.source) or generate.cheapest(view, step.source, dialect)
    return (step,) if blocks is None else (*blocks, inner, Reshape(inner.shape, step.shape))


def _moves_much(u: UOp) -> bool:
    return any(dim.typical(step.view.extent) >= CPU.least_for_moves for step in u.arg_as(Move).steps)


@lower.rule(Op.VIEW, pays=_moves_much, target=AnyCpu)
def split_slow_transpose(u: UOp) -> UOp | None:
    """On the CPU, a Transpose that would go element by element, or by tiny matrices, becomes two fast ones."""
    if u.dtype.itemsize != 4:
        return None
    (x,), move, dialect = u.src, u.arg_as(Move), u.arena.dialect
    least = CPU.least_for_moves if _moves_much(u) else 0

    def fast(spelling: Spelling) -> Spelling:
        return tuple(part for step in spelling for part in _faster(step, dialect, least))

    if (faster := fast(move.steps)) == move.steps:
        return None
    others = (s for s in generate.spellings(move.view, x.shape) if fast(s) == s and not steps.hazards(s, dialect))
    as_light = (s for s in others if steps.moved(s) <= steps.moved(move.steps))
    return reduce(UOp.step, next(as_light, steps.without_detours(faster)), x)
