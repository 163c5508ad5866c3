"""Operands that onnxruntime's MatMul reads where they lie.

It takes over a Transpose that moves the first axis behind the other batch axes, and reads those rows by a stride. So
attention needs no copy to split heads off tokens that are laid out as [tokens, batch, channels].

Rejected: reading the keys from the transposed copy that a decoder hands out, since onnxruntime joins the Transposes.
Head Transposes as Gathers gain too little, and so does one product for each query of a group.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from shapeopt.ir import dim
from shapeopt.ir.args import Node, Type
from shapeopt.ir.generate import SHORTEST_BLOCK
from shapeopt.ir.graph import Users
from shapeopt.ir.operators import opaque_type
from shapeopt.ir.ops import ELEMENTWISE, FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import Sub, View
from shapeopt.passes.patterns.attention import score_bytes
from shapeopt.passes.patterns.match import FURTHEST, is_broadcast_along, moves_rows, traced
from shapeopt.rewrite.cost import elements
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.cpu import CPU
from shapeopt.targets.ort_cpu.target import AnyCpu


@specialize.regional_rule(
    Op.MATMUL, types=[FLOAT32], pays=lambda u: max(map(elements, u.src)) >= CPU.least_for_change, target=AnyCpu
)
def read_heads_in_place(u: UOp, users: Users) -> Iterator[Proposal]:
    """On the CPU, attention reads its heads by strides. If there is a batch, the tokens go before it to allow that."""
    a, b = u.src
    if u.rank < 3 or a.rank != b.rank:
        return
    if u.rank == 4 and max(score_bytes(u), score_bytes(a)) > CPU.cache_bytes:
        return  # `attend_head_by_head` copies each head out anyway
    least = min(CPU.least_for_change, max(map(elements, u.src)))
    operands = [(users.only(x) and elements(x) >= least and _strided(x, users)) or x for x in u.src]
    yield {u: u.redo(*operands)}


def _strided(operand: UOp, users: Users) -> UOp | None:
    if operand.op is not Op.VIEW or operand.is_constant:
        return None
    (x, view), last = traced(operand), operand.rank - 1
    if any(sub.stride == 1 and dim.typical(sub.length) < SHORTEST_BLOCK for sub in view.subs):
        return None  # most of each cache line would be read in vain
    swapped = _before(view, (*range(last - 1), last, last - 1))
    if not view.is_permutation or view.is_reshape or (swapped and swapped.is_reshape):
        return None  # it costs nothing as it is
    for perm in ((*range(1, last), 0, last), (*range(1, last + 1), 0)):
        if (rest := _before(view, perm)) and (rows := x if rest.is_reshape else _of_moved_rows(x, rest, users)):
            return rows.reshape(rest.shape).apply(Op.TRANSPOSE, perm=perm).labelled_like(operand)
    return None


def _before(view: View, perm: tuple[int, ...]) -> View | None:
    """What is left of `view` if a Transpose by `perm` comes after it."""
    return view.then(View.transpose(view.shape, [perm.index(axis) for axis in range(len(perm))]))


def _of_moved_rows(x: UOp, view: View, users: Users) -> UOp | None:
    """The elements of `view` of a product, from moved inputs. Its siblings can then share that one move."""
    others = dim.divide(dim.product(view.shape[1:]), x.shape[-1])
    if others is None or not moves_rows(view, x.shape[-1]) or not (chain := _from_product(x, users)):
        return None
    product, source = chain[0], chain[0].src[0]
    if not any(user is not product and _is_product(user) for user in users[source]):
        return None
    old, new = x.shape[-1], source.shape[-1]
    *outer, last = view.subs
    subs = (*(Sub(sub.length, sub.stride // old * new) for sub in outer), Sub(last.length // old * new, 1))
    moved = source.view(View.of(source.count, 0, subs, (view.shape[0], others, new)))
    type = Type(product.dtype, (*moved.shape[:-1], old))
    arg = replace(product.arg, outputs=(type,)) if isinstance(product.arg, Node) else product.arg
    result = x.arena.make(product.op, (moved, *product.src[1:]), arg, type).from_nodes_of(product)
    for before, u in pairwise(chain):
        result = u.redo(*(result if part is before else part for part in u.src)).from_nodes_of(u)
    return result


def _from_product(u: UOp, users: Users) -> list[UOp] | None:
    """A product and what leads from it to `u`, treating all rows alike: a bias, or the scales after an integer one."""
    chain = [u]
    while users.only(top := chain[0]) and len(chain) < FURTHEST:
        if _is_product(top):
            return chain
        wide = (
            [x for x in top.src if not is_broadcast_along(x, top, range(top.rank - 1))] if top.op in ELEMENTWISE else []
        )
        if len(wide) != 1 or wide[0].shape != top.shape:
            return None
        chain.insert(0, wide[0])
    return None


def _is_product(u: UOp) -> bool:
    """Whether `u` multiplies each row of its first source by one constant matrix."""
    if u.op is not Op.MATMUL and opaque_type(u) != "MatMulInteger":
        return False
    if not all(x.is_typed for x in (u, *u.src) if x.op is not Op.ABSENT) or u.src[0].shape[:-1] != u.shape[:-1]:
        return False
    return u.src[1].op is Op.CONST and u.src[1].rank == 2 and all(x.count == 1 for x in u.src[2:3])
