"""On the CPU a Transpose is fast only if its last axis stays or one axis moves. The others become such ones."""

from __future__ import annotations

from functools import reduce

from shapeopt.ir import dim, generate, steps
from shapeopt.ir.args import Move
from shapeopt.ir.dim import Shape, product
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.steps import Reshape, Spelling, Step, Transpose
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import View, tiling
from shapeopt.passes.match import traced
from shapeopt.passes.stages import lower

LEAST_ELEMENTS = 1 << 13
SMALLEST_MATRIX = 64
MANY_MATRICES = 16


def _is_fast(perm: tuple[int, ...]) -> bool:
    others = ([axis for axis in perm if axis != moved] for moved in perm)
    return perm[-1] == len(perm) - 1 or any(rest == sorted(rest) for rest in others)


def _faster(step: Step) -> Spelling:
    if step.operator not in ("Transpose", "DepthToSpace", "SpaceToDepth") or step.view.is_reshape:
        return (step,)
    if (isinstance(step, Transpose) and _is_fast(step.perm)) or dim.typical(step.view.extent) < LEAST_ELEMENTS:
        return (step,)
    subs = step.view.subs
    if not (order := tiling(subs, step.view.extent)):
        return (step,)
    source, perm = tuple(sub.length for sub in order), tuple(map(order.index, subs))
    start = Reshape(step.source, source)
    if _is_fast(perm):
        return start, (moved := Transpose(source, perm)), Reshape(moved.shape, step.shape)
    # The outer axes go first: onnxruntime would merge the other order back into one Transpose.
    last, place = len(perm) - 1, perm.index(len(perm) - 1)
    outer = Transpose(source, (*perm[:place], *perm[place + 1 :], last))
    matrices: Shape = (product(outer.shape[:place]), product(outer.shape[place:last]), source[last])
    if dim.typical(product(matrices[1:])) < SMALLEST_MATRIX:
        return (step,)
    inner = Transpose(matrices, (0, 2, 1))
    return start, outer, Reshape(outer.shape, matrices), inner, Reshape(inner.shape, step.shape)


@lower.rule(Op.VIEW)
def split_slow_transpose(u: UOp) -> UOp | None:
    """On the CPU, a Transpose that would go element by element loses its unit axes or becomes two fast ones."""
    spelling = u.arg_as(Move).steps
    faster = tuple(part for step in spelling for part in _faster(step)) if u.arena.target.cpu else spelling
    if faster == spelling or u.dtype.itemsize != 4:
        return None
    return reduce(UOp.step, steps.without_detours(faster), u.src[0])


@lower.rule(Op.MATMUL)
def transpose_in_matmul(u: UOp) -> UOp | None:
    """onnxruntime's MatMul swaps an operand's last two axes for free, if a Transpose does just that."""
    a, b = u.src
    if not u.arena.target.onnxruntime or b.op is not Op.VIEW or b.rank < 3 or u.dtype != FLOAT32:
        return None
    perm = (*range(b.rank - 2), b.rank - 1, b.rank - 2)
    x, view = traced(b)
    if view.is_reshape or not view.is_permutation or not (rest := view.then(View.transpose(b.shape, perm))):
        return None
    # Two passes beat one that transposes many small matrices.
    is_quick = rest.subs[-1].stride == 1 and dim.typical(product(b.shape[:-3])) >= MANY_MATRICES
    spelling = generate.cheapest(rest, x.shape, u.arena.dialect) if rest.is_reshape or is_quick else None
    if spelling is None or steps.hazards(spelling, u.arena.dialect):
        return None
    unswapped = x.moved(rest, spelling)
    return u.redo(a, unswapped.step(Transpose(unswapped.shape, perm)))
