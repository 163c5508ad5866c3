"""How long a sum is. onnxruntime adds from left to right in the sum's own type, so the error grows with the length."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from shapeopt.ir import dim
from shapeopt.ir.args import Node, Pool, Reduce
from shapeopt.ir.dim import Dim
from shapeopt.ir.operators import is_float, opaque_type
from shapeopt.ir.ops import PRODUCTS, Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import products
from shapeopt.rewrite.ledger import Trade
from shapeopt.rewrite.rounding.constants import peak

LANES = 16  # partial sums that a Sum or a Mean over the last axes keeps
SHORT = 256  # terms
LONGEST = 4096  # terms, which can be off by 6e-5


def lengthens_sum(trade: Trade) -> bool:
    """Whether it adds up more terms in a row than before. A sum that stays short may grow by a factor of LANES."""
    if not (new := [steps for u in trade.born if (steps := _steps(u))]):
        return False
    old = [steps for u in trade.dead if (steps := _steps(u))]
    allowed = [SHORT * LANES, *old, *(min(LANES * steps, LONGEST * LANES) for steps in map(dim.low, old))]
    return not all(any(dim.at_most(steps, most) for most in allowed) for steps in new)


def distributes_infinity(trade: Trade) -> bool:
    """Whether it saves multiplications by regrouping a layer whose constants are not finite: inf - inf is not 0."""
    if not 0 < sum(map(products, trade.born)) < sum(map(products, trade.dead)):
        return False
    constants = (x for u in trade.dead if u.op in PRODUCTS for x in u.src if x.op is Op.CONST and is_float(x))
    return not all(math.isfinite(peak(x)) for x in constants)


def reshapes_sum(trade: Trade) -> bool:
    """Whether a product or a sum gets other sizes, for which the runtime may add in another order."""

    def kernels(side: Sequence[UOp]) -> set[Hashable]:
        sums = (u for u in side if not u.is_constant and is_float(u) and (u.op in PRODUCTS or _steps(u)))
        return {(u.op, _steps(u), u.count, *((x.count, x.shape[-1:]) for x in u.src[:2])) for u in sums}

    return bool(new := kernels(trade.born)) and not new <= kernels(trade.dead)


def _steps(u: UOp) -> Dim:
    """The additions in a row, times LANES."""
    if opaque_type(u) == "ScatterElements" and u.src[1].is_typed and is_float(u):
        given = u.arg_as(Node).given
        return LANES * (u.src[1].shape[given.get("axis", 0)] + 1) if given.get("reduction") == "add" else 0
    if not isinstance(u.arg, Pool | Reduce) or u.arg.kind in ("Max", "Min") or not is_float(u):
        return 0
    if isinstance(u.arg, Pool):
        return LANES * math.prod(u.arg.window.kernel)
    shape, axes = u.src[0].shape, u.arg.axes
    is_last = all(axis in axes or shape[axis] == 1 for axis in range(axes[0], u.rank))
    is_vectorized = is_last and u.arg.kind in ("Sum", "Mean") and not u.arg.pooled
    return dim.product(shape[axis] for axis in axes) * (1 if is_vectorized else LANES)
