"""A tensor as a grid of boxes, each of which is a view of some value: what slice assignments leave behind."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Pad
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.graph import toposort
from shapeopt.ir.ops import Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import Declined, UOp, concat
from shapeopt.ir.view import Range, Sub, View, strides_of
from shapeopt.passes.patterns.match import is_wide_float, traced
from shapeopt.rewrite.cost import cost

MOST_CELLS, MOST_CUT_AXES = 4096, 4


@dataclass(frozen=True)
class Patch:
    """The element at `i` of the whole is the element `offset + i . strides` of `value`.

    So neighbouring cells that continue one another have equal patches.
    """

    value: UOp
    extent: Dim  # its count, as a Reshape of it may have restated that
    offset: Dim
    strides: Shape

    @property
    def is_fill(self) -> bool:
        return self.value.op is Op.CONST and self.value.shape == ()

    def seen_from(self, corner: Sequence[Dim]) -> Patch:
        """For a whole that starts at `corner` of this one's."""
        return replace(self, offset=self.offset + dim.total(n * stride for n, stride in zip(corner, self.strides)))


@dataclass(frozen=True, eq=False)
class Patchwork:
    edges: tuple[Shape, ...]  # of the cells, along each axis and in order. A cell may turn out empty
    cells: Array  # of patches

    @staticmethod
    def of(u: UOp, shape: Shape) -> Patchwork:
        """`u`, reshaped, in one piece."""
        value, view = traced(u)
        axes = view.reshape(shape).axes
        if (fill := _one_value(value)) is not None:
            patch = Patch(fill, 1, 0, (0,) * len(shape))
        elif axes is not None and all(len(subs) <= 1 for subs in axes):
            patch = Patch(value, view.extent, view.offset, tuple(subs[0].stride if subs else 0 for subs in axes))
        else:
            patch = Patch(u, dim.product(shape), 0, strides_of(shape))
        return Patchwork(tuple((0, size) for size in shape), np.full((1,) * len(shape), patch))

    @property
    def shape(self) -> Shape:
        return tuple(edges[-1] - edges[0] for edges in self.edges)

    def through(self, view: View) -> Patchwork | None:
        """The elements of `view`. An axis of it that spans several of these stays several."""
        if view.axes is None:
            return None
        placed = view.index_map(self.shape, [sub for axis in view.axes for sub in axis or [Sub(1, 0)]])
        if not placed:
            return None
        ranges, part = [each for group in placed.ranges for each in group], self
        divided = [axis for axis, edges in enumerate(self.edges) if len(edges) > 2]
        for axis in divided:
            (length, stride), *more = placed.on(axis) or [Sub(1, 1)]
            span = placed.offsets[axis], placed.offsets[axis] + length
            if more or stride != 1 or not (cut := part._cut(axis, span)):
                return None
            part = cut._between(axis, *span)
            if not placed.on(axis) and len(part.edges[axis]) > 2:
                return None

        def moved(patch: Patch) -> Patch:
            return replace(
                patch.seen_from(placed.offsets), strides=tuple(sub.stride for sub in placed.subs(patch.strides))
            )

        def edges(each: Range) -> Shape:
            own = part.edges[each.axis] if each.axis is not None and each.axis in divided else (0, each.length)
            return tuple(edge - own[0] for edge in own)

        order = [each.axis for each in ranges if each.axis is not None and each.axis in divided]
        grid = tuple(map(edges, ranges))
        cells = np.moveaxis(part.cells, order, range(len(order))).reshape([len(each) - 1 for each in grid])
        return Patchwork(grid, np.asarray(np.frompyfunc(moved, 1, 1)(cells)))

    def with_box(self, corner: Shape, box: Patchwork) -> Patchwork | None:
        """With `box` written over it, from `corner` on."""
        whole = self
        for axis, start in enumerate(corner):
            if not (finer := whole._cut(axis, [start + edge for edge in box.edges[axis]])):
                return None
            whole = finer
        ends = [start + size for start, size in zip(corner, box.shape)]
        spans = [slice(edges.index(start), edges.index(end)) for edges, start, end in zip(whole.edges, corner, ends)]
        for axis, start in enumerate(corner):
            if not (finer := box._cut(axis, [edge - start for edge in whole.edges[axis][spans[axis]]])):
                return None
            box = finer
        cells, origin = whole.cells.copy(), [-start for start in corner]
        if cells[*spans].shape != box.cells.shape or cells.size > MOST_CELLS:
            return None
        cells[*spans] = np.frompyfunc(lambda patch: patch.seen_from(origin), 1, 1)(box.cells)
        return Patchwork(whole.edges, cells) if sum(count > 1 for count in cells.shape) <= MOST_CUT_AXES else None

    def _cut(self, axis: int, points: Sequence[Dim]) -> Patchwork | None:
        """With these edges too, if it is known which cell each one lies in."""
        edges, cells = list(self.edges[axis]), self.cells
        for point in points:
            if point not in edges:
                around = enumerate(itertools.pairwise(edges))
                index = next((n for n, (a, b) in around if dim.at_most(point, b) and dim.at_most(a, point)), None)
                if index is None:
                    return None
                edges.insert(index + 1, point)
                cells = cells.take([*range(index + 1), *range(index, len(edges) - 2)], axis)
        return Patchwork((*self.edges[:axis], tuple(edges), *self.edges[axis + 1 :]), cells)

    def _between(self, axis: int, start: Dim, end: Dim) -> Patchwork:
        first, last = self.edges[axis].index(start), self.edges[axis].index(end)
        if first >= last:
            raise Declined("a slice of it is empty")
        edges = (*self.edges[:axis], self.edges[axis][first : last + 1], *self.edges[axis + 1 :])
        return Patchwork(edges, self.cells.take(range(first, last), axis))

    def assembled(self) -> UOp:
        """By Concats and Pads, with the axes in the order that copies least."""
        slabs = {axis: parts for axis in range(self.cells.ndim) if len(parts := self._slabs(axis)) > 1}
        if not slabs:
            patch: Patch = self.cells.flat[0].seen_from([edges[0] for edges in self.edges])
            axes = [[Sub(size, stride)] for size, stride in zip(self.shape, patch.strides)]
            return patch.value.view(View.of_axes(patch.extent, axes, patch.offset), compose=True)
        given = {patch.value for patch in self.cells.flat}
        return min(itertools.starmap(_joined, slabs.items()), key=lambda u: sum(map(cost, toposort([u], given))))

    def _slabs(self, axis: int) -> list[Patchwork]:
        edges, layers = self.edges[axis], np.moveaxis(self.cells, axis, 0).reshape(self.cells.shape[axis], -1)
        borders = [edges[n] for n in range(1, len(layers)) if (layers[n] != layers[n - 1]).any()]
        return [self._between(axis, *span) for span in itertools.pairwise([edges[0], *borders, edges[-1]])]

    @property
    def fill(self) -> UOp | None:
        """The one value of all elements, if it is one that a Pad can write."""
        patch, *others = set(self.cells.flat)
        return patch.value if not others and patch.is_fill and is_wide_float(patch.value) else None


def _one_value(u: UOp) -> UOp | None:
    if u.op is not Op.CONST or u.count == 0 or u.dtype.kind not in "biuf":
        return None
    bits = np.ascontiguousarray(u.values).reshape(-1).view(f"u{u.dtype.itemsize}")
    return u.constant(bits[:1].view(u.dtype)[0]) if (bits == bits[0]).all() else None


def _joined(axis: int, slabs: list[Patchwork]) -> UOp:
    """A fill around one other slab is a Pad."""
    inner = [slab for slab in slabs if not slab.fill]
    fills = {fill for slab in slabs if (fill := slab.fill)}
    if len(inner) != 1 or len(fills) != 1:
        return concat((slab.assembled() for slab in slabs), axis)
    x, (fill,), edges = inner[0].assembled(), fills, inner[0].edges[axis]
    before, after = list[Dim]([0] * x.rank), list[Dim]([0] * x.rank)
    if isinstance(pad := x.arg, Pad) and pad.mode == "constant" and x.src[1] is fill:
        x, before, after = x.src[0], list(pad.before), list(pad.after)
    before[axis] += edges[0] - slabs[0].edges[axis][0]
    after[axis] += slabs[-1].edges[axis][-1] - edges[-1]
    return x.pad(before, after, fill)
