"""Several copies in a row, along axes of known size, as one Gather."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Move
from shapeopt.ir.dim import Dim
from shapeopt.ir.generate import SHORTEST_BLOCK
from shapeopt.ir.graph import Users, toposort
from shapeopt.ir.ops import Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import Sub, View, fits, lattice, merged, regroup
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import layout

REARRANGING = (Op.VIEW, Op.CONCAT)
MOST_BLOCKS = 1 << 16


@layout.regional_rule(*REARRANGING, must_pay=True)
def gather_once(u: UOp, users: Users) -> Iterator[Proposal]:
    """Movement that no View describes, as a roll followed by a window partition, is one Gather of blocks."""

    def is_inner(x: UOp) -> bool:
        return x.op in REARRANGING and not users.escapes(x) and all(user.op in REARRANGING for user in users[x])

    if is_inner(u) or u.is_constant or not any(map(is_inner, u.src)):
        return
    source, *moves = toposort([u], sources=lambda x: x.src if x is u or is_inner(x) else ())
    if not all(x is u or is_inner(x) for x in moves) or len(dim.terms(source.count)) != 1:
        return
    # Each value is seen as [outer, blocks, block], where only `outer` may be dynamic.
    ((atoms, count),) = dim.terms(source.count)
    outer, block = dim.polynomial([(atoms, 1)]), math.gcd(count, *(n for x in moves for n in _grain(x)))
    if block < SHORTEST_BLOCK or not 0 < count // block <= MOST_BLOCKS:
        return
    blocks = {source: np.arange(count // block)}
    for x in moves:
        if (found := _blocks(x, [blocks[part] for part in x.src], outer, block)) is None:
            return
        blocks[x] = found
    if lattice(blocks[u].tolist()) is not None:
        return  # it is a View, and other rules will make it one
    lead = () if outer == 1 else (outer,)
    rows = source.reshape((*lead, count // block, block))
    yield {u: rows.gather(u.arena.const(blocks[u]), axis=len(lead)).reshape(u.shape)}


def _grain(u: UOp) -> list[int]:
    """Numbers of elements that a block must divide, if it is to move as a whole."""
    if isinstance(u.arg, Move):
        *outer, last = u.arg.view.subs or (Sub(1, 1),)
        sizes = [u.arg.view.offset, last.length if last.stride == 1 else 1, *(sub.stride for sub in outer)]
    else:
        sizes = [dim.product(part.shape[u.attrs["axis"] :]) for part in u.src]
    return [c for size in sizes for _, c in dim.terms(size)]


def _blocks(u: UOp, parts: list[Array], outer: Dim, block: int) -> Array | None:
    """Which of the source's blocks each block of `u` is."""
    length = dim.divide(u.count, outer * block)
    if not isinstance(length, int) or not 0 < length <= MOST_BLOCKS:
        return None
    if not isinstance(u.arg, Move):
        rows = dim.divide(dim.product(u.shape[: u.attrs["axis"]]), outer)
        return (
            np.concatenate([part.reshape(rows, -1) for part in parts], 1).reshape(-1) if isinstance(rows, int) else None
        )
    view, extent = u.arg.view, len(parts[0])
    axes = regroup(view.subs, (outer, length, block))
    if not axes or axes[0] != merged([Sub(outer, extent * block)]) or view.extent != outer * extent * block:
        return None
    inner = View(extent, view.offset // block, tuple(Sub(n, stride // block) for n, stride in axes[1]), (length,))
    return inner.apply(parts[0]) if inner.is_static and fits(inner.offset, inner.subs, extent) else None
