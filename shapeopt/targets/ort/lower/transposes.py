"""Transposes that a MatMul takes over."""

from __future__ import annotations

from shapeopt.ir import dim, generate, steps
from shapeopt.ir.dim import product
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.steps import Transpose
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import View
from shapeopt.passes.patterns.match import traced
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import CPU
from shapeopt.targets.ort.target import Ort


@lower.rule(Op.MATMUL, types=[FLOAT32], target=Ort)
def transpose_in_matmul(u: UOp) -> Alternative | None:
    """onnxruntime's MatMul swaps an operand's last two axes for free, if a Transpose does just that."""
    a, b = u.src
    if b.op is not Op.VIEW or b.rank < 3:
        return None
    perm = (*range(b.rank - 2), b.rank - 1, b.rank - 2)
    x, view = traced(b)
    if view.is_reshape or not view.is_permutation or not (rest := view.then(View.transpose(b.shape, perm))):
        return None
    if rest.subs[-1].stride != 1 or (spelling := generate.cheapest(rest, x.shape, u.arena.dialect)) is None:
        return None
    if steps.hazards(spelling, u.arena.dialect):
        return None
    unswapped = x.moved(rest, spelling)
    # Two passes beat one that transposes many small matrices.
    pays = rest.is_reshape or dim.typical(product(b.shape[:-3])) >= CPU.many_matrices
    return Alternative({u: u.redo(a, unswapped.step(Transpose(unswapped.shape, perm)))}, pays=pays)
