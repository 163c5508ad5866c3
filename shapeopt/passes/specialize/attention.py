"""Attention in the form that the target runs fastest."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.args import Node, Type
from shapeopt.ir.dim import product
from shapeopt.ir.ops import ELEMENTWISE, FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import View
from shapeopt.passes.match import scalings
from shapeopt.rewrite.stages import specialize

CACHE_BYTES = 1 << 25
MOST_HEADS = 32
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


def _outgrows_cache(scores: UOp) -> bool:
    return dim.low(product(scores.shape[1:])) * scores.dtype.itemsize > CACHE_BYTES


@specialize.rule(Op.MATMUL, exact=False)
def fuse_attention(u: UOp) -> UOp | None:
    """With `--contrib`, attention without a mask is onnxruntime's MultiHeadAttention.

    On the CPU that is faster only if the scores would not fit in the cache.
    """
    if not u.arena.target.contrib or u.rank != 4 or u.dtype != FLOAT32 or not (chain := scores_chain(u)):
        return None
    if u.arena.target.cpu and not _outgrows_cache(u.src[0]):
        return None
    scale = next((scale for scale, x in scalings(chain[-1].src[0]) if x is chain[0]), 0)
    (queries, keys), values = chain[0].src, u.src[1]
    batch, heads, rows, width = queries.shape
    is_plain = chain[-1].op is Op.SOFTMAX and scale > 0 and isinstance(heads, int) and isinstance(width, int)
    if not is_plain or keys.shape[:2] != (batch, heads) or values.shape[:3] != (batch, heads, keys.shape[3]):
        return None
    if not all(dim.at_most(1, size) for size in (heads, width, u.shape[3])):
        return None  # the kernel divides by them
    if not dim.at_most(1, keys.shape[3]) and keys.shape[3] != rows:
        return None

    def tokens(x: UOp, perm: tuple[int, ...]) -> UOp:
        view = View.transpose(x.shape, perm)
        return x.view(view.reshape((*view.shape[:2], product(view.shape[2:]))), compose=True)

    inputs = tokens(queries, HEADS_LAST), tokens(keys, (0, 3, 1, 2)), tokens(values, HEADS_LAST)
    result = Type(u.dtype, (batch, rows, heads * u.shape[3]))
    node = Node("MultiHeadAttention", (result,), (("num_heads", heads), ("scale", scale)), domain="com.microsoft")
    return u.arena.node(node, inputs)[0].reshape((batch, rows, heads, u.shape[3])).transpose(HEADS_LAST)


@specialize.rule(Op.MATMUL)
def attend_head_by_head(u: UOp) -> UOp | None:
    """On the CPU, attention whose scores would not fit in the cache is computed one head at a time."""
    heads = u.shape[1] if u.rank == 4 else 0
    if not u.arena.target.cpu or not isinstance(heads, int) or not 1 < heads <= MOST_HEADS:
        return None
    if not _outgrows_cache(u.src[0]) or not (chain := scores_chain(u)):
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
