"""A Softmax along an inner axis, which the CPU's kernel swaps with the last one and back."""

from __future__ import annotations

from collections.abc import Iterator

from shapeopt.ir.args import Move
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import Op
from shapeopt.ir.relayout import Relayout
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.cpu import CPU, computes
from shapeopt.targets.ort_cpu.lower.kernels import is_along_inner_axis
from shapeopt.targets.ort_cpu.target import AnyCpu


@specialize.regional_rule(Op.SOFTMAX, Op.LOG_SOFTMAX, pays=computes(CPU.least_for_change), target=AnyCpu)
def transpose_after_softmax(u: UOp, users: Users) -> Iterator[Proposal]:
    """A Softmax over channels transposes by itself, so it goes before a Transpose, where its axis may be the last."""
    x = u.src[0]
    if not is_along_inner_axis(u) or not isinstance(x.arg, Move) or not users.only(x) or x.src[0].rank != u.rank:
        return
    view, source = x.arg.view, x.src[0]
    back = view.is_permutation and not view.is_reshape and Relayout.of(view.inverse(source.shape), u.shape)
    if back and (axis := back.new_axis(u.attrs["axis"], u.rank)) is not None:
        yield {u: x.redo(source.apply(u.op, axis=axis).from_nodes_of(u)).from_nodes_of(x)}
