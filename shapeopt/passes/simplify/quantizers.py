"""Quantizers that give back what they were given.

Rejected: those with a Transpose or a Reshape between them, which onnxruntime drops as it loads the model, and which
other runtimes need around each operator of a quantized network.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from shapeopt.ir.args import Node
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.quantized import is_dequantized
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import simplify


@simplify.regional_rule("QuantizeLinear", must_pay=True)
def drop_requantization(u: UOp, users: Users) -> Iterator[Proposal]:
    """Dequantizing 8-bit values and quantizing them again, with the same scale and zero point, does nothing."""
    if not is_dequantized(values := u.src[0]) or not users.only(values):
        return
    stored, scale = values.src[:2]
    if u.src[1:] != values.src[1:] or stored.type != u.type or u.dtype.name not in ("int8", "uint8"):
        return
    if scale.op is not Op.CONST or scale.type != (FLOAT32, ()) or u.arg_as(Node).given.get("precision"):
        return
    # Each multiple of the scale, and its inverse, must be a normal number.
    if np.finfo(FLOAT32).tiny * 256 <= scale.values <= np.finfo(FLOAT32).max / 1024:
        yield {u: stored}
