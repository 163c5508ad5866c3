"""Operators that stay opaque, mostly because a rank is not known, and still provably do nothing."""

from __future__ import annotations

from shapeopt.ir.operators import opaque_type
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.simplify.identities import NEUTRAL
from shapeopt.rewrite.stages import simplify

VARIADIC = ("Concat", "Sum", "Mean", "Max", "Min")
ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor")
COMMUTATIVE = ("Add", "Mul", "And", "Or", "Xor")


@simplify.rule(Op.NODE)
def drop_opaque_identity(u: UOp) -> UOp | None:
    """Whatever the rank, x + 0, x * 1, a Cast to the same type, a double negation and a Concat of one do nothing."""
    op_type = opaque_type(u)
    x = _passed_through(u, op_type) if op_type and u.src else None
    return x if x and (x.is_typed or not u.is_typed) else None  # what reads `u` may rely on its type


def _passed_through(u: UOp, op_type: str) -> UOp | None:
    x = u.src[0]
    if op_type in ARITHMETIC:
        pairs = (u.src, u.src[::-1]) if op_type in COMMUTATIVE else (u.src,)
        return next((a for a, b in pairs if b.type.shape == () and b.uniform == NEUTRAL[Op(op_type)]), None)
    if op_type in ("Neg", "Not") and opaque_type(x) == op_type:
        return x.src[0]
    if op_type in ("Cast", "CastLike") and x.type.dtype is not None and u.type.dtype is not None:
        return x if x.dtype == u.dtype and x.dtype.isbuiltin == 1 else None
    return x if op_type in VARIADIC and len(u.src) == 1 else None
