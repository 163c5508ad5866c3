"""Rotary embeddings in fewer kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.generate import SHORTEST_BLOCK
from shapeopt.ir.graph import Users, toposort
from shapeopt.ir.ops import ELEMENTWISE, Op
from shapeopt.ir.steps import END, Cut, Slice
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import View
from shapeopt.passes.patterns.attention import HEADS_LAST
from shapeopt.passes.patterns.linear import Linear
from shapeopt.passes.patterns.match import FURTHEST, is_broadcast_along, keeps_rows, traced
from shapeopt.passes.patterns.rotary import Rotary, four_axes, halves
from shapeopt.passes.patterns.siblings import is_decode_step, products_like
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.ort.contrib import KERNEL_TYPES, contrib
from shapeopt.targets.ort.target import Ort

Kernel = Callable[[UOp, UOp, UOp], UOp | None]  # of `x`, `cos` and `sin`, with the tokens before the heads


@specialize.regional_rule(Op.ADD, types=KERNEL_TYPES, exact=False, must_pay=True, contrib=True, target=Ort)
def fuse_rotary_embedding(u: UOp, users: Users) -> Iterator[Proposal]:
    """With `--contrib`, a rotary embedding whose tables have equal halves is onnxruntime's RotaryEmbedding."""
    return _proposals(u, users, _fused)


@specialize.regional_rule(Op.ADD, since=10, must_pay=True, target=Ort)
def rotate_before_splitting_heads(u: UOp, users: Users) -> Iterator[Proposal]:
    """A rotary embedding comes before the heads' Transpose, with its sign in the sine that all layers share.

    In a decoding step, the queries and the keys come from one product and are rotated as one.
    """
    return _proposals(u, users, _in_pairs)


def _proposals(u: UOp, users: Users, kernel: Kernel) -> Iterator[Proposal]:
    if not (rotary := Rotary.of(u)) or not dim.at_most(2 * SHORTEST_BLOCK, u.shape[3]):
        return
    if not traced(x := _tokens_first(rotary.x))[1].is_reshape:
        return

    def rotated(x: UOp) -> UOp | None:
        result = kernel(x, _tokens_first(rotary.cos), _tokens_first(rotary.sin))
        return result and result.reshape(x.shape).transpose(HEADS_LAST)

    linear = _projection(rotary, users)
    if linear and (key := (kernel, linear.x, *rotary[1:])) not in users.tried:
        users.tried.add(key)
        if is_decode_step(siblings := products_like(linear.product, users), users):
            group = _rotated_alike(rotary, siblings, users) | {u: linear}
            whole = Linear.side_by_side(list(group.values())).build()
            if heads := rotated(whole.reshape((*x.shape[:2], whole.shape[-1] // x.shape[3], x.shape[3]))):
                spans = pairwise(accumulate((each.shape[1] for each in group), initial=0))
                yield {old: heads.step(Slice(heads.shape, (Cut(1, *span),))) for old, span in zip(group, spans)}
    if alone := rotated(x):
        yield {u: alone}


def _tokens_first(u: UOp) -> UOp:
    return u.view(View.transpose(four_axes(u), HEADS_LAST), compose=True)


def _projection(rotary: Rotary, users: Users) -> Linear | None:
    """The product that `rotary` rotates, if all its heads are rotated alike."""
    x, view = traced(_tokens_first(rotary.x))
    linear = Linear.ending_in(x, users) if view.is_reshape and x.shape[:-1] == view.shape[:2] else None
    is_alike = all(is_broadcast_along(table, rotary.x, [1]) for table in (rotary.cos, rotary.sin))
    return linear if linear and linear.product.op is Op.MATMUL and is_alike else None


def _rotated_alike(rotary: Rotary, linears: list[Linear], users: Users) -> dict[UOp, Linear]:
    """The rotations of these products by the same angles."""
    found = {}
    for linear in linears:
        views = toposort([linear.result], sources=lambda u: [user for user in users[u] if user.op is Op.VIEW])
        for u in (total for view in views for term in users[view] for total in users[term]):
            if (other := Rotary.of(u)) and other[1:] == rotary[1:] and _projection(other, users) == linear:
                found[u] = linear
    return found


def _in_pairs(x: UOp, cos: UOp, sin: UOp) -> UOp:
    x, cos, sin = (u.reshape((*u.shape[:-1], 2, u.shape[-1] // 2)) for u in (x, cos, sin))
    swapped = x.step(Slice(x.shape, (Cut(3, 1, -END, -1),)))
    return x * cos + swapped * (sin * x.constant([[-1], [1]]))


def _fused(x: UOp, cos: UOp, sin: UOp) -> UOp | None:
    """The kernel reads tables of half the width from row 0 on, so sequences with their own tables are joined."""
    batch, tokens, heads, width = x.shape
    fits = cos.shape == sin.shape and cos.shape in ((1, tokens, 1, width), (batch, tokens, 1, width))
    if not fits or not isinstance(heads, int) or not all(_repeats_half(table, FURTHEST) for table in (cos, sin)):
        return None
    rows = cos.shape[0] * tokens
    tables = (table.narrow(3, 0, width // 2).reshape((rows, width // 2)) for table in (cos, sin))
    flat = x.reshape((batch if cos.shape[0] == 1 else 1, rows, heads * width))
    return contrib("RotaryEmbedding", (flat, x.arena.sizes([0]), *tables), [flat.type], num_heads=heads)[0]


def _repeats_half(u: UOp, depth: int) -> bool:
    """Whether the second half of the last axis is provably the first again."""
    if u.shape[-1:] in ((), (1,)):
        return True
    if u.op is Op.CONST:
        return bool(np.equal(*np.split(u.values, 2, -1)).all())
    if u.op is Op.CONCAT:
        return u.attrs["axis"] == u.rank - 1 and len(u.src) == 2 and u.src[0] is u.src[1]
    first, second = halves(u)
    if first[1] and first == second:
        return True
    sources = u.src if u.op in ELEMENTWISE else u.src[:1] if keeps_rows(u) else ()
    return bool(sources and depth) and all(_repeats_half(x, depth - 1) for x in sources)
