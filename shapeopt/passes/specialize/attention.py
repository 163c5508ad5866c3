"""Attention in the form that the target runs fastest."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.dim import product
from shapeopt.ir.ops import ELEMENTWISE, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.stages import specialize

CACHE_BYTES = 1 << 25
MOST_HEADS = 32


def scores_chain(u: UOp) -> list[UOp] | None:
    """From the product of queries and keys to the weights of `u`, if it is attention over [batch, heads, ...]."""
    chain = [u.src[0]]
    while (top := chain[0]).op is not Op.MATMUL:
        full = [x for x in top.src if x.shape == top.shape]
        is_softmax = top.op is Op.SOFTMAX and top.attrs["axis"] == 3
        if not (is_softmax or top.op in ELEMENTWISE) or not full or len(chain) > 6:
            return None
        chain.insert(0, full[0])
    is_attention = sum(x.op is Op.SOFTMAX for x in chain) == 1 and all(x.rank == 4 for x in (*u.src, *chain[0].src))
    return chain if is_attention else None


@specialize.rule(Op.MATMUL)
def attend_head_by_head(u: UOp) -> UOp | None:
    """On the CPU, attention whose scores would not fit in the cache is computed one head at a time."""
    heads = u.shape[1] if u.rank == 4 else 0
    if not u.arena.target.cpu or not isinstance(heads, int) or not 1 < heads <= MOST_HEADS:
        return None
    if dim.low(product(u.src[0].shape[1:])) * u.dtype.itemsize <= CACHE_BYTES or not (chain := scores_chain(u)):
        return None
    if any(x.rank >= 3 and x.shape[-3] not in (1, heads) for step in (*chain, u) for x in step.src):
        return None

    def one(head: int) -> UOp:
        def part(x: UOp) -> UOp:
            return x.narrow(x.rank - 3, head, head + 1) if x.rank >= 3 and x.shape[-3] == heads else x

        done: dict[UOp, UOp] = {}
        for step in (*chain, u):
            done[step] = step.redo(*(done.get(x) or part(x) for x in step.src))
        return done[u]

    first, *rest = map(one, range(heads))
    return first.apply(Op.CONCAT, *rest, axis=1)
