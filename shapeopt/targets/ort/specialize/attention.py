"""Attention as one of the contrib operators."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.args import Node, Type
from shapeopt.ir.dim import product
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import View
from shapeopt.passes.patterns.attention import HEADS_LAST, score_bytes, scores_chain
from shapeopt.passes.patterns.match import scalings
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.ort.target import Ort


@specialize.rule(Op.MATMUL, exact=False, contrib=True, target=Ort)
def fuse_attention(u: UOp) -> UOp | None:
    """With `--contrib`, attention without a mask is onnxruntime's MultiHeadAttention.

    On the CPU that is faster only if the scores would not fit in the cache.
    """
    if u.rank != 4 or u.dtype != FLOAT32 or not (chain := scores_chain(u)):
        return None
    if score_bytes(u.src[0]) < Ort.of(u).fused_attention_bytes:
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
