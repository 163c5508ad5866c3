"""Attention: a product of queries and keys, a Softmax, and a product with the values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from shapeopt.ir import dim
from shapeopt.ir.args import Move
from shapeopt.ir.dim import Shape
from shapeopt.ir.ops import ELEMENTWISE, FLOAT16, FLOAT32, Op
from shapeopt.ir.tensor import DType
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import View
from shapeopt.passes.patterns import masks
from shapeopt.passes.patterns.formula import Pattern, match
from shapeopt.passes.patterns.match import FURTHEST, folded, is_wide_float, scaling

HEADS_LAST = (0, 2, 1, 3)
LARGEST_SCALE = 1e4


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


@dataclass(frozen=True)
class Attention:
    """`softmax(scale * queries @ keys.T + bias) @ values`. Each is [batch, heads, tokens, width], or broadcasts."""

    product: UOp  # of the queries and the keys, as the model has it
    queries: UOp
    keys: UOp
    values: UOp
    scale: float
    bias: UOp | None
    zeroes_nan: bool  # a row of weights that is NaN becomes 0, as in PyTorch's scaled_dot_product_attention

    @staticmethod
    def of(u: UOp) -> Attention | None:
        """The one whose last product is `u`. With three axes, it has one head."""
        weights, values = u.src
        if weights.rank not in (3, 4) or values.rank != weights.rank:
            return None
        softmax = _source(weights, u.dtype)
        if guarded := match(softmax, zero_for_nan):
            softmax = _source(guarded[0], u.dtype)
        if softmax.op is not Op.SOFTMAX or softmax.attrs["axis"] != softmax.rank - 1:
            return None
        scores = _scores(_uncast(softmax.src[0], u.dtype), FURTHEST)
        if scores and softmax.shape != weights.shape:
            scores = _regrouped(scores, softmax.shape, weights.shape)
        if not scores or (scores.is_regrouped and scores.product.shape[:-1] != weights.shape[:-1]):
            return None
        if any(x.rank != u.rank or x.dtype != u.dtype for x in scores.product.src):
            return None
        (first, queries), (second, keys) = map(_unscaled, scores.product.src)
        keys = with_heads(keys)
        keys = keys.view(View.transpose(keys.shape, (0, 1, 3, 2)), compose=True)
        bias = scores.bias and with_heads(_padded(scores.bias, u.rank))
        scale = scores.scale * first * second
        return Attention(scores.product, with_heads(queries), keys, with_heads(values), scale, bias, bool(guarded))


class _Scores(NamedTuple):
    """`scale * product + bias`, in the shape of the value that it stands for."""

    product: UOp
    scale: float = 1.0
    bias: UOp | None = None
    is_regrouped: bool = False


def with_heads(u: UOp) -> UOp:
    return u if u.rank == 4 else u.reshape((u.shape[0], 1, *u.shape[1:]))


def _padded(u: UOp, rank: int) -> UOp:
    return u.reshape((1,) * (rank - u.rank) + u.shape)


def _uncast(u: UOp, dtype: DType) -> UOp:
    """A float16 model often takes its Softmax in float32."""
    is_between = u.op is Op.CAST and {u.dtype, u.src[0].dtype} == {FLOAT16, FLOAT32}
    return u.src[0] if is_between and dtype == FLOAT16 else u


def _source(u: UOp, dtype: DType) -> UOp:
    """Before any Cast, and any Reshape that keeps each row."""
    u = _uncast(u, dtype)
    return _source(u.src[0], dtype) if u.is_reshape and _keeps_rows(u.src[0].shape, u.shape) else u


def _keeps_rows(old: Shape, new: Shape) -> bool:
    return dim.product(old[:-1]) == dim.product(new[:-1])


def zero_for_nan(p: Pattern) -> Pattern:
    return p.apply(Op.IS_NAN).apply(Op.WHERE, 0, p)


def _unscaled(u: UOp) -> tuple[float, UOp]:
    """A tiny scale before the product, or any in float16, may be what keeps it from overflowing."""
    found = scaling(u) if is_wide_float(u) else None
    return found if found and 1 / LARGEST_SCALE < found[0] < LARGEST_SCALE else (1.0, u)


def _scores(u: UOp, depth: int) -> _Scores | None:
    if u.op is Op.MATMUL:
        return _Scores(u) if u.rank in (3, 4) else None
    if not depth or not u.is_typed or u.rank < 3:
        return None
    if found := scaling(u):
        inner = _scores(found[1], depth - 1)
        return inner._replace(scale=inner.scale * found[0]) if inner and not inner.bias else None
    if isinstance(u.arg, Move):
        inner = _scores(u.src[0], depth - 1) if u.arg.view.is_reshape else None
        return inner and _regrouped(inner, u.src[0].shape, u.shape)
    for position in {Op.ADD: (0, 1), Op.MAX: (0, 1), Op.WHERE: (1, 2)}.get(u.op, ()):
        if u.src[position].rank == u.rank and (inner := _scores(u.src[position], depth - 1)):
            return inner._replace(bias=bias) if (bias := _bias_after(u, position, inner.bias)) else None
    return None


def _bias_after(u: UOp, position: int, bias: UOp | None) -> UOp | None:
    """What `u` adds in all to the product, if its operand at `position` adds `bias`."""
    others = [x for index, x in enumerate(u.src) if index != position]
    if u.op is Op.ADD:
        return folded(bias + others[0]) if bias else others[0]
    if len(others) != (2 if u.op is Op.WHERE else 1) or not masks.drowns_scores(others[-1]):
        return None
    return folded(u.redo(*(bias or u.constant(0) if index == position else x for index, x in enumerate(u.src))))


def _regrouped(scores: _Scores, old: Shape, new: Shape) -> _Scores | None:
    """After a Reshape that keeps each row: heads go into the batch, or the heads of a group into the rows."""
    if not _keeps_rows(old, new) or not _keeps_rows(old, scores.product.shape):  # a bias may have added rows
        return None
    scores = scores._replace(is_regrouped=True)
    if not scores.bias:
        return scores
    bias = _padded(scores.bias, len(old))
    if len(old) == len(new) == 4 and old[0] == new[0] and bias.shape[1] == 1 and (group := dim.divide(old[1], new[1])):
        tiled = bias.expand((1, group, old[2], 1))
        return scores._replace(bias=tiled.reshape((bias.shape[0], 1, new[2], bias.shape[3])))
    return scores._replace(bias=bias.expand((*old[:-1], 1)).reshape((*new[:-1], bias.shape[-1])))
