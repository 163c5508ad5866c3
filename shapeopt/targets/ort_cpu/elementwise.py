"""When one slow elementwise kernel may become several fast ones."""

from shapeopt.ir.ops import FLOAT32
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import elements

LEAST_ELEMENTS = 4096  # with fewer, starting the further kernels takes what they save
BROADCASTING_OPSET = 8  # from which Max and Min broadcast


def is_worth_passes(u: UOp) -> bool:
    is_large = u.dtype == FLOAT32 and not u.is_constant and elements(u) >= LEAST_ELEMENTS
    return is_large and u.arena.dialect.opset >= BROADCASTING_OPSET
