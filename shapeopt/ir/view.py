"""The shape-transform descriptor: one normal form for every way of moving elements without computing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from shapeopt.ir.dim import Dim, Shape, at_most, divide, generic, long_division, product, static, total
from shapeopt.ir.tensor import Array


class Sub(NamedTuple):
    """A sub-axis: `length` steps of `stride` elements through the source. A stride of 0 broadcasts."""

    length: Dim
    stride: Dim


Axes = tuple[tuple[Sub, ...], ...]


class Range(NamedTuple):
    """A sub-axis placed on one axis of the source, or on none."""

    length: Dim
    axis: int | None
    stride: Dim


class IndexMap(NamedTuple):
    """The source index on axis `a` is `offsets[a]` plus `stride * i` for each range on `a`."""

    offsets: Shape
    ranges: tuple[tuple[Range, ...], ...]  # for each sub-axis that was placed, outermost first

    def on(self, axis: int) -> list[Sub]:
        return [Sub(r.length, r.stride) for group in self.ranges for r in group if r.axis == axis]

    def subs(self, strides: Shape) -> tuple[Sub, ...]:
        """The ranges as steps through a source whose axes have these strides."""
        ranges = (r for group in self.ranges for r in group)
        return tuple(Sub(r.length, 0 if r.axis is None else r.stride * strides[r.axis]) for r in ranges)


def by_stride(subs: Iterable[Sub]) -> list[Sub]:
    """The sub-axes that move, in memory order."""
    return sorted((sub for sub in subs if sub.stride != 0), key=lambda sub: -abs(generic(sub.stride)))


def lattice(offsets: Sequence[Dim]) -> tuple[Sub, ...] | None:
    """Sub-axes that visit `offsets` in this order, from the first."""
    subs: list[Sub] = []
    while len(offsets) > 1:
        stride = offsets[1] - offsets[0]
        run = next((n for n in range(2, len(offsets)) if offsets[n] - offsets[n - 1] != stride), len(offsets))
        if len(offsets) % run or any(
            offset != offsets[n - n % run] + n % run * stride for n, offset in enumerate(offsets)
        ):
            return None
        subs.append(Sub(run, stride))
        offsets = offsets[::run]
    return tuple(reversed(subs))


def strides_of(shape: Shape) -> Shape:
    strides: list[Dim] = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return tuple(strides)


def merged(subs: Iterable[Sub]) -> tuple[Sub, ...]:
    """Without sub-axes of length 1, and with contiguous neighbours as one."""
    result: list[Sub] = []
    for sub in subs:
        if sub.length != 1:
            if result and result[-1].stride == sub.stride * sub.length:
                sub = Sub(result.pop().length * sub.length, sub.stride)
            result.append(sub)
    return tuple(result)


@dataclass(frozen=True)
class View:
    """Walk `subs` from `offset` through a flat source of `extent` elements, and give the result `shape`.

    The shapes hold for every size. The walk needs to hold only when the result is not empty.
    """

    extent: Dim
    offset: Dim
    subs: tuple[Sub, ...]
    shape: Shape

    @staticmethod
    def of(extent: Dim, offset: Dim, subs: Iterable[Sub], shape: Shape) -> View:
        view = View(extent, offset, merged(subs), shape)
        return View.identity(shape) if view.is_reshape else view

    @staticmethod
    def of_axes(extent: Dim, axes: Sequence[Sequence[Sub]], offset: Dim = 0) -> View:
        shape = tuple(product(sub.length for sub in axis) for axis in axes)
        return View.of(extent, offset, (sub for axis in axes for sub in axis), shape)

    @staticmethod
    @lru_cache(maxsize=4096)
    def identity(shape: Shape) -> View:
        """Also the view that reshapes anything to `shape`."""
        count = product(shape)
        return View(count, 0, merged([Sub(count, 1)]), shape)

    @staticmethod
    def transpose(source: Shape, perm: Sequence[int]) -> View:
        strides = strides_of(source)
        return View.of_axes(product(source), [[Sub(source[axis], strides[axis])] for axis in perm])

    @staticmethod
    def expand(source: Shape, shape: Shape) -> View:
        """Each source axis is 1, or as long as the one it becomes."""
        source = (1,) * (len(shape) - len(source)) + source
        subs = [Sub(new, 0 if old == 1 else stride) for old, new, stride in zip(source, shape, strides_of(source))]
        return View.of(product(source), 0, subs, shape)

    @staticmethod
    def windows(source: Shape, picks: dict[int, tuple[Dim, Axes]]) -> View:
        """Replace some source axes, each by a start and by any number of axes that step through it."""
        strides = strides_of(source)
        axes = [
            [Sub(sub.length, sub.stride * strides[axis]) for sub in group]
            for axis, size in enumerate(source)
            for group in (picks[axis][1] if axis in picks else [[Sub(size, 1)]])
        ]
        return View.of_axes(product(source), axes, total(start * strides[axis] for axis, (start, _) in picks.items()))

    @cached_property
    def is_reshape(self) -> bool:
        return self.offset == 0 and self.subs == (() if self.extent == 1 else (Sub(self.extent, 1),))

    @cached_property
    def broadcasts(self) -> bool:
        return any(sub.stride == 0 for sub in self.subs)

    @cached_property
    def covers(self) -> bool:
        """Whether, broadcasts aside, each source element is read exactly once and no axis is flipped."""
        return self.offset == 0 and tiling(self.subs, self.extent) is not None

    @property
    def is_permutation(self) -> bool:
        return self.covers and not self.broadcasts

    @cached_property
    def axes(self) -> Axes | None:
        """The sub-axes of each result axis; None after a reshape that cuts across them."""
        return regroup(self.subs, self.shape)

    def reshape(self, shape: Shape) -> View:
        return View.of(self.extent, self.offset, self.subs, shape)

    def then(self, outer: View) -> View | None:
        """This view followed by `outer`, if that is one view."""
        return _compose(self, outer)

    def inverse(self, source: Shape) -> View:
        """For a permutation, the view that leads back."""
        return _inverse(self, source)

    def index_map(self, source: Shape, subs: Sequence[Sub] | None = None) -> IndexMap | None:
        """Where `subs` (by default the view's own) lie on the axes of `source`, if none runs over an edge."""
        if product(source) != self.extent or self.extent == 0:
            return None
        return _place(self.offset, self.subs if subs is None else tuple(subs), source)

    def apply(self, values: Array) -> Array:
        assert self.is_static and isinstance(self.offset, int)
        flat = np.ascontiguousarray(values).reshape(-1)
        lengths, strides = static(s.length for s in self.subs), static(s.stride * flat.itemsize for s in self.subs)
        return np.lib.stride_tricks.as_strided(flat[self.offset :], lengths, strides).reshape(static(self.shape))

    @cached_property
    def is_static(self) -> bool:
        return static((self.extent, self.offset, *self.shape, *(d for sub in self.subs for d in sub))) is not None


def tiling(subs: Iterable[Sub], extent: Dim) -> tuple[Sub, ...] | None:
    """The sub-axes that move, in memory order, if together they step through `extent` elements once."""
    moving = [sub for sub in subs if sub.stride != 0]
    by_stride = {sub.stride: sub for sub in moving}
    order: list[Sub] = []
    covered: Dim = 1
    while covered in by_stride:
        order.append(by_stride.pop(covered))
        covered = covered * order[-1].length
    return tuple(reversed(order)) if len(order) == len(moving) and covered == extent else None


def regroup(subs: Sequence[Sub], shape: Shape) -> Axes | None:
    """Share `subs` out among the axes of `shape`, splitting where an axis ends inside one."""
    left = list(subs)
    axes: list[tuple[Sub, ...]] = []
    for size in reversed(shape):
        group: list[Sub] = []
        while size != 1:
            if not left:
                return None
            sub = left.pop()
            if (rest := divide(size, sub.length)) is not None:
                size = rest
            elif (outer := divide(sub.length, size)) is not None:
                left.append(Sub(outer, sub.stride * size))
                sub, size = Sub(size, sub.stride), 1
            else:
                return None
            group.append(sub)
        axes.append(tuple(reversed(group)))
    return None if left else tuple(reversed(axes))


@lru_cache(maxsize=4096)
def _inverse(view: View, source: Shape) -> View:
    strides = dict(zip(view.subs, strides_of(tuple(sub.length for sub in view.subs))))
    order = tiling(view.subs, view.extent) or ()
    return View.of(view.extent, 0, (Sub(sub.length, strides[sub]) for sub in order), source)


@lru_cache(maxsize=4096)
def _compose(inner: View, outer: View) -> View | None:
    if outer.is_reshape:
        return inner.reshape(outer.shape)
    if inner.is_reshape:
        return outer
    placed = outer.index_map(tuple(sub.length for sub in inner.subs))
    if placed is None:
        return None
    subs = placed.subs(tuple(sub.stride for sub in inner.subs))
    offset = inner.offset + total(start * sub.stride for start, sub in zip(placed.offsets, inner.subs))
    return View.of(inner.extent, offset, subs, outer.shape)


@lru_cache(maxsize=4096)
def _place(offset: Dim, subs: tuple[Sub, ...], source: Shape) -> IndexMap | None:
    """Write flat steps as digits in the mixed radix `source`, innermost digit first. A carry would not be affine."""
    ranges: list[list[Range]] = [[Range(sub.length, None, 0)] if sub.stride == 0 else [] for sub in subs]
    pending = {slot: sub for slot, sub in enumerate(subs) if sub.stride != 0 and sub.length != 1}
    offsets: list[Dim] = []
    for axis in reversed(range(len(source))):
        size, here = source[axis], {}
        for slot, sub in list(pending.items()):
            outer, inner = _split(sub, size) if axis else (None, sub)
            del pending[slot]
            if outer and outer.length != 1:
                pending[slot] = outer
            if inner:
                here[slot] = inner
                ranges[slot].insert(0, Range(inner.length, axis, inner.stride))
        if axis:
            offset, start = long_division(offset, size)
            if not fits(start, here.values(), size):
                offset, start = offset - 1, start + size
                if not fits(start, here.values(), size):
                    return None
        offsets.append(start if axis else offset)
    return None if pending else IndexMap(tuple(reversed(offsets)), tuple(map(tuple, ranges)))


def _split(sub: Sub, size: Dim) -> tuple[Sub | None, Sub | None]:
    """The part of `sub` that steps over whole rows of `size`, and the part that stays in a row."""
    if (rows := divide(sub.stride, size)) is not None:
        return Sub(sub.length, rows), None
    sign = -1 if at_most(sub.stride, 0) else 1
    if (per_row := divide(size, sign * sub.stride)) is not None and (rows := divide(sub.length, per_row)) is not None:
        return Sub(rows, sign), Sub(per_row, sub.stride)
    return None, sub


def fits(start: Dim, subs: Iterable[Sub], size: Dim) -> bool:
    """Whether every index that `subs` reach from `start` provably lies in `range(size)`."""
    first = last = start
    for sub in subs:
        if at_most(0, sub.stride):
            last += (sub.length - 1) * sub.stride
        elif at_most(sub.stride, 0):
            first += (sub.length - 1) * sub.stride
        else:
            return False
    return at_most(0, first) and at_most(last, size - 1)
