"""A permutation of one shape, carried over to the shapes around it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from shapeopt.ir.dim import Shape, product
from shapeopt.ir.view import Range, Sub, View, strides_of


@dataclass(frozen=True)
class Relayout:
    """For each new axis, the pieces of old axes that it is made of. The pieces are the two shapes' common dims."""

    view: View
    source: Shape
    axes: tuple[tuple[Range, ...], ...]  # none where the shapes have no common dims

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(view: View, source: Shape) -> Relayout | None:
        if not view.is_permutation:
            return None
        placed = view.axes and view.index_map(source, [sub for axis in view.axes for sub in axis])
        if not placed or not view.axes:
            return Relayout(view, source, ())
        groups = iter(placed.ranges)
        return Relayout(view, source, tuple(tuple(piece for _ in axis for piece in next(groups)) for axis in view.axes))

    def rebase(self, shape: Shape) -> View | None:
        """The same change for a value that broadcasts to the source, or differs along axes that stay whole.

        The view broadcasts if a new axis joins a piece that the value has with one that it lacks.
        """
        if shape == self.source or not self.axes:
            return self.view if shape == self.source else View.identity(()) if product(shape) == 1 else None
        return _rebase(self, shape)

    def new_axes(self, axes: Iterable[int], rank: int) -> tuple[int, ...] | None:
        """The new axes that hold exactly these axes of a value of `rank`."""
        old = {axis + len(self.source) - rank for axis in axes}
        new = tuple(index for index, pieces in enumerate(self.axes) if any(piece.axis in old for piece in pieces))
        return new if self.axes and all(piece.axis in old for index in new for piece in self.axes[index]) else None

    def new_axis(self, axis: int, rank: int) -> int | None:
        """Where an axis stands, if it is neither split nor joined."""
        new = self.new_axes([axis], rank) or ()
        return new[0] if len(new) == 1 and len(self.axes[new[0]]) == 1 else None


@lru_cache(maxsize=4096)
def _rebase(relayout: Relayout, shape: Shape) -> View | None:
    source = relayout.source
    shape = (1,) * (len(source) - len(shape)) + shape
    if len(shape) != len(source) or any(old == 1 and new != 1 for old, new in zip(source, shape)):
        return None
    strides, axes = strides_of(shape), []
    for pieces in relayout.axes:
        subs = []
        for length, axis, stride in pieces:
            assert axis is not None
            if shape[axis] in (1, source[axis]):
                subs.append(Sub(length, 0 if shape[axis] == 1 else stride * strides[axis]))
            elif len(pieces) == 1 and length == source[axis]:
                subs.append(Sub(shape[axis], strides[axis]))
            else:
                return None
        axes.append(subs if any(sub.stride != 0 for sub in subs) else [])
    return View.of_axes(product(shape), axes)
