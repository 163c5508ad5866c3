"""Products that say more than they need to."""

from __future__ import annotations

from shapeopt.ir.args import Move
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import View
from shapeopt.passes.patterns.match import WIDE_FLOATS, either_order
from shapeopt.rewrite.stages import algebra

PLAIN_GEMM = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0}


@algebra.rule(Op.ADD, types=[FLOAT32], exact=False, must_pay=True)
def matmul_as_gemm(u: UOp) -> UOp | None:
    """A product of matrices and its bias are one Gemm, unless the bias widens the result."""
    for product, bias in either_order(u, Op.ADD):
        if product.shape != u.shape or bias.op is not Op.CONST:
            continue
        if product.op is Op.MATMUL and all(x.rank == 2 for x in product.src):
            return product.src[0].apply(Op.GEMM, product.src[1], bias, **PLAIN_GEMM)
        if product.op is Op.GEMM and product.src[2].op is Op.ABSENT:
            return product.src[0].apply(Op.GEMM, product.src[1], bias, **product.attrs | {"beta": 1.0})
    return None


@algebra.rule(Op.MATMUL, Op.GEMM, types=WIDE_FLOATS, must_pay=True)
def transpose_in_gemm(u: UOp) -> UOp | None:
    """Gemm transposes a matrix as it reads it."""
    if any(x.rank != 2 for x in u.src[:2]) or (u.op is Op.MATMUL and u.arena.dialect.opset < 11):
        return None
    attrs, operands = dict(u.attrs or PLAIN_GEMM), list(u.src[:2])
    for index, flag in enumerate(("transA", "transB")):
        x = operands[index]
        if isinstance(x.arg, Move) and x.src[0].rank == 2 and x.arg.view == View.transpose(x.src[0].shape, (1, 0)):
            operands[index], attrs[flag] = x.src[0], int(not attrs[flag])
    bias = u.src[2] if u.op is Op.GEMM else u.arena.absent
    return operands[0].apply(Op.GEMM, operands[1], bias, **attrs) if operands != list(u.src[:2]) else None
