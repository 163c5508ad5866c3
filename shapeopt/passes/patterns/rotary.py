"""Rotary position embeddings: `x * cos + concat(-second_half, first_half) * sin`."""

from __future__ import annotations

from typing import NamedTuple

from shapeopt.ir import dim
from shapeopt.ir.ops import Op
from shapeopt.ir.steps import Cut, Slice
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import View
from shapeopt.passes.patterns.formula import matches
from shapeopt.passes.patterns.match import traced


class Rotary(NamedTuple):
    """Each is [batch, heads, tokens, width], or broadcasts to that."""

    x: UOp
    cos: UOp
    sin: UOp

    @staticmethod
    def of(u: UOp) -> Rotary | None:
        if u.op is not Op.ADD or u.rank != 4 or not isinstance(u.shape[3], int) or u.shape[3] % 2:
            return None
        for x, cos, turned, sin in matches(u, lambda x, cos, turned, sin: x * cos + turned * sin):
            fits = u.dtype.kind == "f" and four_axes(x) == u.shape and cos.shape[-1:] == sin.shape[-1:] == u.shape[3:]
            if fits and _is_quarter_turn(turned, heads := x.reshape(u.shape)):
                return Rotary(heads, cos, sin)
        return None


def halves(u: UOp) -> list[tuple[UOp, View | None]]:
    """The two halves of the last axis, each as a view of what `u` is traced to."""
    (source, view), half = traced(u), u.shape[-1] // 2
    return [(source, view.then(Slice(u.shape, (Cut(u.rank - 1, at, at + half),)).view)) for at in (0, half)]


def _is_quarter_turn(u: UOp, x: UOp) -> bool:
    if u.shape != x.shape or len(u.parts(3)) != 2:
        return False
    return u.src[0].op is Op.NEG and [traced(u.src[1]), traced(u.src[0].src[0])] == halves(x)


def four_axes(u: UOp) -> dim.Shape:
    return (1,) * (4 - u.rank) + u.shape
