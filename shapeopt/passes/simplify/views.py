"""Compose data movement into one View, and spell that at least cost."""

from __future__ import annotations

import numpy as np

from shapeopt.ir import dim, generate, steps
from shapeopt.ir.args import Move
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import lattice
from shapeopt.rewrite.stages import fold, simplify


@fold.rule(Op.IDENTITY, Op.VIEW)
def drop_identity(u: UOp) -> UOp | None:
    """An Identity, a Dropout at inference, or a view that leaves everything in place is its source."""
    return u.src[0] if u.op is Op.IDENTITY or (u.is_reshape and u.shape == u.src[0].shape) else None


@fold.rule(Op.GATHER)
def gather_as_view(u: UOp) -> UOp | None:
    """A Gather whose constant indices step evenly only moves data in a pattern."""
    x, indices = u.src
    if indices.op is not Op.CONST or u.is_constant or 0 in x.shape or not dim.at_most(1, indices.count):
        return None
    axis, at = u.attrs["axis"], indices.values.astype(np.int64)
    if isinstance(size := x.shape[axis], int):
        at = np.where(at < 0, at + size, at)
        if at.min() < 0 or at.max() >= size:
            return None
    start = int(at.flat[0])
    taps = tuple((n, int(np.take(at, 1, a).flat[0]) - start if n > 1 else 0) for a, n in enumerate(at.shape))
    step = steps.Gather(x.shape, axis, start, taps)
    if at.ndim == 1 and at.size <= generate.MOST_INDICES and len(subs := lattice(at.tolist()) or ()) > 1:
        step = steps.Gather(x.shape, axis, start, tuple((dim.number(n), dim.number(by)) for n, by in subs), joined=True)
    is_even = np.array_equal(step.indices, at) and (at.min() >= 0 or at.max() < 0)
    return x.step(step).written_like(u) if is_even else None


@simplify.rule(Op.VIEW)
def compose_views(u: UOp) -> UOp | None:
    """A view of a view is one view."""
    inner, outer = u.src[0].arg, u.arg_as(Move)
    if not isinstance(inner, Move) or not (both := inner.view.then(outer.view)):
        return None
    source = u.src[0].src[0]
    spelling = generate.cheapest(both, source.shape, u.arena.dialect, inner.steps + outer.steps)
    return None if spelling is None else source.moved(both, spelling)


@simplify.rule(Op.VIEW)
def respell_view(u: UOp) -> UOp | None:
    """A view is written with the operators that move the least data, and then with the fewest."""
    move = u.arg_as(Move)
    spelling = generate.cheapest(move.view, u.src[0].shape, u.arena.dialect, move.steps)
    return None if spelling is None or spelling == move.steps else u.src[0].moved(move.view, spelling)
