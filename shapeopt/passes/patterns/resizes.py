"""Operators that enlarge an image."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.args import Move, Node
from shapeopt.ir.operators import opaque_type
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.steps import Resize
from shapeopt.ir.uop import UOp


def resized_sizes(resize: UOp) -> dim.Shape | None:
    return (resize.src[3].dims or None) if len(resize.src) > 3 else None


def resize_scales(resize: UOp) -> tuple[float, ...] | None:
    """The constant scales of a Resize from opset 11 on."""
    scales = resize.src[2]
    return tuple(scales.values.tolist()) if scales.op is Op.CONST and scales.shape == (resize.rank,) else None


def spatial_resize_mode(u: UOp) -> str | None:
    """The mode, where `u` is a plain Resize of the spatial axes of a float32 value."""
    if opaque_type(u) != "Resize" or u.arena.dialect.opset < 11 or not (u.is_typed and u.src[0].is_typed):
        return None
    given, x = u.arg_as(Node).given, u.src[0]
    if u.rank < 3 or u.dtype != FLOAT32 or u.shape[:2] != x.shape[:2] or 0 in (*u.shape, *x.shape):
        return None
    if given.get("antialias") or "axes" in given or given.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    return str(given.get("mode", "nearest")) if (resize_scales(u) or (1, 1))[:2] == (1, 1) else None


def upsampling_factors(u: UOp) -> tuple[int, ...] | None:
    """The factor for each axis, where `u` repeats each position of an image."""
    if not isinstance(u.arg, Move) or (source := u.src[0].shape)[:2] != u.shape[:2] or len(source) != u.rank:
        return None
    factors = dim.static(dim.divide(new, old) or 0 for new, old in zip(u.shape, source))
    return factors if factors and min(factors) > 0 and Resize(source, factors).view == u.arg.view else None
