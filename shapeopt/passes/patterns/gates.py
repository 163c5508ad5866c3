"""The gate of a hard-swish."""

import math

from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp

MISREAD_GATE = "OpenCV takes any product with this HardSigmoid for a HardSwish"


def is_swish_gate(u: UOp) -> bool:
    """Whether `u` is a HardSigmoid with the constants of a hard-swish, as loosely as runtimes match them."""
    if u.op is not Op.HARD_SIGMOID:
        return False
    alpha, beta = u.attrs.get("alpha", 0.2), u.attrs.get("beta", 0.5)
    return math.isclose(alpha, 1 / 6, rel_tol=1e-4) and math.isclose(beta, 0.5, rel_tol=1e-4)
