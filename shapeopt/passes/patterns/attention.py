"""Attention: a product of queries and keys, a Softmax, and a product with the values."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.ops import ELEMENTWISE, Op
from shapeopt.ir.uop import UOp

HEADS_LAST = (0, 2, 1, 3)


def scores_chain(u: UOp) -> list[UOp] | None:
    """From the product of queries and keys to the weights of `u`, if it is attention over [batch, heads, ...]."""
    chain = [u.src[0]]
    while (top := chain[0]).op is not Op.MATMUL:
        is_softmax = top.op is Op.SOFTMAX and top.attrs["axis"] == 3
        full = [x for x in top.src if x.shape == top.shape] if is_softmax or top.op in ELEMENTWISE else []
        if not full or len(chain) > 6:
            return None
        chain.insert(0, full[0])
    is_attention = sum(x.op is Op.SOFTMAX for x in chain) == 1 and all(x.rank == 4 for x in (*u.src, *chain[0].src))
    return chain if is_attention else None


def score_bytes(scores: UOp) -> int:
    """The least that the scores of one sequence take."""
    return dim.low(dim.product(scores.shape[1:])) * scores.dtype.itemsize
