"""Casts that change nothing, alone or before another."""

from __future__ import annotations

import numpy as np

from shapeopt.ir.ops import BOOL, Op
from shapeopt.ir.tensor import DType
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.stages import fold, simplify


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every `narrow` value is a `wide` one. numpy thinks that a double holds an int64."""
    if narrow == BOOL:
        return True
    if narrow.kind in "iu" and wide.kind == "f":
        return 8 * narrow.itemsize <= int(np.finfo(wide).nmant) + 1
    return bool(np.can_cast(narrow, wide)) and (wide.kind in "iuf" or wide == narrow)


@fold.rule(Op.CAST)
def drop_cast(u: UOp) -> UOp | None:
    """A Cast to the type that a value has does nothing."""
    return u.src[0] if u.dtype == u.src[0].dtype else None


@simplify.rule(Op.CAST)
def merge_casts(u: UOp) -> UOp | None:
    """A Cast that loses nothing need not come before another."""
    middle = u.src[0]
    if middle.op is not Op.CAST or not _holds(middle.dtype, (x := middle.src[0]).dtype):
        return None
    # An integer that is out of range wraps around; a float that is does not.
    wraps = x.dtype.kind in "iu" and middle.dtype.kind == "f" and u.dtype.kind in "iu" and not _holds(u.dtype, x.dtype)
    return None if wraps else x if x.dtype == u.dtype else u.redo(x)
