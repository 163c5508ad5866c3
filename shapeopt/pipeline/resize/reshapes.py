"""The constant sizes of a Reshape, as they follow those of its source."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from shapeopt.formats.lift.call import Call
from shapeopt.ir import dim
from shapeopt.ir.dim import Dim, Shape
from shapeopt.pipeline.resize.sizes import Baked, Sizes

Split = tuple[Dim, Dim]  # an axis, and the old size of its inner part
UNCLEAR = "regroups the axes in a way that is clear only at the old size"


class Reshapes:
    def __init__(self, sizes: Sizes, flipped: Split | None) -> None:
        """Where an axis is split into constants, the outer part follows it. Only in `flipped` the inner one does."""
        self._sizes, self._flipped = sizes, flipped
        self._factors: dict[Dim, Shape | None] = {}  # of the axes that were merged. None if in different orders
        self.guesses: dict[Split, Baked] = {}

    def followed(self, call: Call) -> Shape | None:
        """The sizes to put in the place of the node's own, if any."""
        sizes, source, given = self._sizes, call.x.shape, call.inputs[-1].dims
        if given is None:
            raise Baked(call, "has sizes that cannot be followed")
        # Among computed sizes a stale number fails the count of elements, unless a -1 makes up for it.
        suspects = {sizes.old(factor) for size in source for factor in self._factored(size) if sizes.varies(factor)}
        if any(map(sizes.varies, given)) and (-1 not in given or suspects.isdisjoint(given)):
            return None
        copies = () if call.attrs.get("allowzero") else source
        written = [copies[axis] if size == 0 and axis < len(copies) else size for axis, size in enumerate(given)]
        old, free = list(map(sizes.old, written)), written.index(-1) if -1 in written else None
        if free is not None:
            old[free] = dim.divide(sizes.old(call.x.count), -dim.product(old)) or 0
        target = self._regrouped(call, tuple(old), free)
        if any(sizes.varies(size) and size != new for size, new in zip(written, target)):
            raise Baked(call, UNCLEAR)
        if self._is_one_window(source, target):
            raise Baked(call, "may cut the old size into a single window")
        return None if all(size in (-1, new) for size, new in zip(written, target)) else target

    def _is_one_window(self, source: Shape, target: Shape) -> bool:
        """Whether each axis that varies gets a new one of size 1 before it, as in [N, 1, 7, 1, 7, C]."""
        axes = [axis for axis, size in enumerate(target) if self._sizes.varies(size)]
        is_added = len(target) >= len(source) + len(axes) and axes != [len(target) - 1]
        return is_added and all(axis > 1 and target[axis - 1] == 1 for axis in axes)

    def note(self, call: Call, result: Shape) -> None:
        """Remember which axes a Flatten, or a Reshape that computes its sizes, has merged."""
        with suppress(Baked):
            self._regrouped(call, tuple(map(self._sizes.old, result)), None, may_split=False)

    def _regrouped(self, call: Call, old: Shape, free: int | None, *, may_split: bool = True) -> Shape:
        """Each new axis takes the source's next ones, or a part of one, until it has its `old` size."""
        sizes, waiting, target = self._sizes, deque(size for size in call.x.shape if size != 1), []
        for axis, wanted in enumerate(old):
            taken: list[Dim] = []
            # An axis that was 1 fits anywhere, so it goes only to a -1, or to another such axis.
            takes_one = axis > 0 and wanted == 1
            while waiting and (wanted != 1 or (sizes.old(waiting[0]) == 1 and (axis == free or takes_one))):
                size = waiting.popleft()
                if sizes.old(size) == 1 and not (taken or takes_one or axis == free):
                    raise Baked(call, UNCLEAR)
                if rest := dim.divide(wanted, sizes.old(size)):
                    taken.append(size)
                    wanted, takes_one = rest, False
                elif factors := self._factors.get(size):
                    waiting.extendleft(reversed(factors))
                elif (inner := dim.divide(sizes.old(size), wanted)) and (may_split or not sizes.varies(size)):
                    inner_follows = {axis: False, axis + 1: True}.get(-1 if free is None else free)
                    waiting.extendleft(reversed(self._parts(call, size, (wanted, inner), inner_follows)))
                elif waiting and not (sizes.varies(size) or sizes.varies(waiting[0])):
                    waiting[0] *= size
                else:
                    raise Baked(call, UNCLEAR)
            target.append(self._merged(tuple(taken)))
        if waiting or tuple(map(sizes.old, target)) != old:
            raise Baked(call, UNCLEAR)
        return tuple(target)

    def _parts(self, call: Call, size: Dim, split: Shape, inner_follows: bool | None) -> Shape:
        if not self._sizes.varies(size):
            return split
        if size in self._factors or not self._sizes.has_formula(size) or not (numbers := dim.static(split)):
            raise Baked(call, UNCLEAR)
        outer, inner = numbers
        if inner_follows is None:
            reason = f"splits an axis into {outer} by {inner}, and nothing tells which of the two is to change"
            self.guesses.setdefault((size, inner), Baked(call, reason))
            inner_follows = (size, inner) == self._flipped
        parts = (outer, dim.ceildiv(size, outer)) if inner_follows else (dim.ceildiv(size, inner), inner)
        reason = f"splits an axis that must be a multiple of {outer if inner_follows else inner}"
        self._sizes.require(call, dim.product(parts), size, reason)
        return parts

    def _merged(self, taken: Shape) -> Dim:
        size = dim.product(taken)
        if len(taken) > 1 and self._sizes.varies(size):
            factors = tuple(factor for each in taken for factor in self._factored(each))
            if self._factors.setdefault(size, factors) != factors:
                self._factors[size] = None
        return size

    def _factored(self, size: Dim) -> Sequence[Dim]:
        return self._factors.get(size) or [size]
