"""What the rules that add onnxruntime's own operators share."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from shapeopt.ir.args import Type
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT16, FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.match import along, either_order
from shapeopt.rewrite.rounding.constants import peak

KERNEL_TYPES = (FLOAT32, FLOAT16)
LARGEST_BIAS = 1024  # a kernel adds its bias in an order of its own, in which a larger one could drown a term


def contrib(op_type: str, inputs: Sequence[UOp | None], outputs: Sequence[Type | None], **attrs: Hashable) -> list[UOp]:
    """The results of a `com.microsoft` operator. None stands for an input or an output that is left out."""
    return next(filter(None, inputs)).arena.operator(op_type, inputs, outputs, "com.microsoft", **attrs)


def without_bias(u: UOp, users: Users) -> tuple[UOp, UOp | None]:
    """The operands of `u`, if it adds a vector along the last axis for one reader. Otherwise `u` and None."""
    for x, constant in either_order(u, Op.ADD) if u in users and users.only(u) else ():
        is_bias = constant.op is Op.CONST and x.type == u.type and u.rank and peak(constant) <= LARGEST_BIAS
        if is_bias and (bias := along(constant, u, u.rank - 1)):
            return x, bias
    return u, None
