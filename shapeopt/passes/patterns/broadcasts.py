"""Which operators broadcast, and which values can be repeated."""

from __future__ import annotations

from shapeopt.ir.ops import FLOAT16, FLOAT32
from shapeopt.ir.steps import DepthToSpace, Resize, SpaceToDepth, Spelling
from shapeopt.ir.uop import UOp


def is_strict(u: UOp) -> bool:
    """Whether `u` may need an operand in its full shape: PRelu does, and so do Max, Min, Sum and Mean in opset 7."""
    return u.attrs.get("op_type") == "PRelu" or u.arena.dialect.opset < 8


def can_repeat(u: UOp, spelling: Spelling = ()) -> bool:
    """Whether onnxruntime can repeat the element type of `u`, which may differ from its source's, by these steps."""
    if any(isinstance(step, Resize | DepthToSpace | SpaceToDepth) for step in spelling):
        return u.dtype in (u.src[0].dtype, FLOAT16, FLOAT32)
    return u.dtype.kind in "biuf"  # not bfloat16
