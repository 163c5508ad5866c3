"""Quantizers, and the readers of a DequantizeLinear, which lifting leaves opaque."""

from __future__ import annotations

from shapeopt.ir.args import Node
from shapeopt.ir.operators import op_type, opaque_type
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp


def is_dequantized(u: UOp) -> bool:
    """Whether `u` is the float32 result of a DequantizeLinear."""
    return opaque_type(u) == "DequantizeLinear" and u.is_typed and u.dtype == FLOAT32


def is_quantizer(u: UOp) -> bool:
    return op_type(u) in ("QuantizeLinear", "DynamicQuantizeLinear")


def unwrapped(u: UOp) -> UOp:
    """Arithmetic on a dequantized value as the operator that rules know. Anything else stays as it is."""
    if opaque_type(u) not in ("Add", "Mul", "Div") or not any(map(is_dequantized, u.src)) or u.arg_as(Node).encoded:
        return u
    return u.src[0].apply(Op(op_type(u)), u.src[1]) if all(x.is_typed for x in (u, *u.src)) else u
