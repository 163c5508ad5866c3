"""Operators that enlarge an image."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.args import Move
from shapeopt.ir.steps import Resize
from shapeopt.ir.uop import UOp


def resized_sizes(resize: UOp) -> dim.Shape | None:
    return (resize.src[3].dims or None) if len(resize.src) > 3 else None


def upsampling_factors(u: UOp) -> tuple[int, ...] | None:
    """The factor for each axis, where `u` repeats each position of an image."""
    if not isinstance(u.arg, Move) or (source := u.src[0].shape)[:2] != u.shape[:2] or len(source) != u.rank:
        return None
    factors = dim.static(dim.divide(new, old) or 0 for new, old in zip(u.shape, source))
    return factors if factors and min(factors) > 0 and Resize(source, factors).view == u.arg.view else None
