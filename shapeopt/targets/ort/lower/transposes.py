"""Transposes that a MatMul takes over."""

from __future__ import annotations

from shapeopt.ir import dim, generate, steps
from shapeopt.ir.dim import product
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.steps import Transpose
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import View
from shapeopt.passes.patterns.match import traced
from shapeopt.rewrite.stages import lower
from shapeopt.targets.ort.target import Ort

MANY_MATRICES = 16


@lower.rule(Op.MATMUL, target=Ort)
def transpose_in_matmul(u: UOp) -> UOp | None:
    """onnxruntime's MatMul swaps an operand's last two axes for free, if a Transpose does just that."""
    a, b = u.src
    if b.op is not Op.VIEW or b.rank < 3 or u.dtype != FLOAT32:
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
