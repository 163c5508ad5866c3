"""Optionals whose contents are known."""

from __future__ import annotations

import numpy as np

from shapeopt.ir.operators import opaque_type
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.stages import fold


@fold.rule("OptionalHasElement", "OptionalGetElement")
def resolve_optional(u: UOp) -> UOp | None:
    """Asking an Optional that the graph made, or a plain tensor, for its element needs no Optional."""
    if (element := _element(u.src[0] if u.src else u.arena.absent)) is None:
        return None
    if opaque_type(u) == "OptionalHasElement":
        return u.arena.const(np.array(element.op is not Op.ABSENT))
    # The element of an empty one is the runtime's error to report, and what reads `u` may rely on its type.
    return element if element.op is not Op.ABSENT and (element.is_typed or not u.is_typed) else None


def _element(optional: UOp) -> UOp | None:
    """ABSENT if it is empty, and None if only the run knows."""
    while optional.op is Op.IDENTITY:
        optional = optional.src[0]
    if opaque_type(optional) == "Optional":
        return optional.src[0] if optional.src else optional.arena.absent
    return optional if optional.op is Op.ABSENT or optional.type.dtype is not None else None
