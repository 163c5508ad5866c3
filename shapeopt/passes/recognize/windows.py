"""Read a View's index map as a window: source index = start + position * stride + tap * dilation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shapeopt.ir import dim
from shapeopt.ir.args import Window
from shapeopt.ir.dim import Dim, Shape, product
from shapeopt.ir.steps import Cut, Slice
from shapeopt.ir.uop import Declined, UOp
from shapeopt.ir.view import Range, Sub, View, by_stride, merged, strides_of, tiling


class Axis(NamedTuple):
    """How one source axis is read."""

    size: Dim
    start: Dim
    positions: Dim
    stride: int
    kernel: int
    dilation: int

    @property
    def is_untouched(self) -> bool:
        return self.kernel == 1 and self.positions == self.size

    @property
    def is_consumed(self) -> bool:
        return self.positions == 1 and self.kernel == self.size

    @property
    def end(self) -> Dim:
        return self.start + (self.positions - 1) * self.stride + (self.kernel - 1) * self.dilation + 1


@dataclass(frozen=True)
class Windows:
    axes: tuple[Axis, ...]
    kept: tuple[Range, ...]
    taps: tuple[Range, ...]

    def result_view(self, shape: Shape) -> View:
        """From one value for each position, in the source's axis order, to the order of the kept sub-axes."""
        return _ordered(self.kept, [(a.positions, a.stride) for a in self.axes], shape)

    def tap_view(self) -> View:
        """From one value for each tap, in the source's axis order, to the order of the taps."""
        view = _ordered(self.taps, [(a.kernel, a.dilation) for a in self.axes], ())
        return view.reshape((view.extent,))


def _ordered(ranges: Sequence[Range], runs: Sequence[tuple[Dim, int]], shape: Shape) -> View:
    lengths = tuple(length for length, _ in runs)
    strides = strides_of(lengths)
    subs = (Sub(r.length, 0 if r.axis is None else r.stride // runs[r.axis][1] * strides[r.axis]) for r in ranges)
    return View(product(lengths), 0, merged(subs), shape)


def windows_in(view: View, kept: Sequence[Sub], taps: Sequence[Sub], frame: Shape) -> Windows | None:
    """`kept` and `taps` share out the view's sub-axes; `frame` is a shape for its source."""
    placed = view.index_map(frame, (*kept, *taps))
    if placed is None:
        return None
    moving, tapping = (
        [r for group in part for r in group] for part in (placed.ranges[: len(kept)], placed.ranges[len(kept) :])
    )
    axes = []
    for axis, size in enumerate(frame):
        runs = [
            merged(by_stride([Sub(r.length, r.stride) for r in part if r.axis == axis])) for part in (moving, tapping)
        ]
        (positions, stride), (kernel, dilation) = (run[0] if run else Sub(1, 1) for run in runs)
        numbers = dim.static((stride, kernel, dilation))
        if max(map(len, runs)) > 1 or numbers is None or min(numbers) < 1:
            return None
        axes.append(Axis(size, placed.offsets[axis], positions, *numbers))
    return None if any(r.axis is None for r in tapping) else Windows(tuple(axes), tuple(moving), tuple(tapping))


def frames(view: View, kept: Sequence[Sub], taps: Sequence[Sub], source: Shape) -> Iterator[Shape]:
    """The source's own shape; and where the windows tile it, the shape in which each tap ends an axis."""
    yield source
    if view.covers and (order := tiling((*kept, *taps), view.extent)):
        sizes: list[Dim] = []
        for before, sub in zip((None, *order), order):
            sizes += [sizes.pop() * sub.length if before and sub in taps and before not in taps else sub.length]
        # Axes of length 1 stay where the source has them.
        rest = iter(sizes)
        fits = len(sizes) == sum(size != 1 for size in source)
        yield tuple(1 if size == 1 else next(rest) for size in source) if fits else tuple(sizes)


def window_over(x: UOp, axes: Sequence[Axis]) -> tuple[UOp, Window]:
    """`x`, cropped where it must be, and the window over its trailing `axes`."""
    zeros = (0,) * len(axes)
    kernel, strides, dilations = zip(*((axis.kernel, axis.stride, axis.dilation) for axis in axes))
    window = Window(kernel, strides, dilations, zeros, zeros)
    first = x.rank - len(axes)
    natural = window.positions(x.shape[first:])
    cuts = tuple(
        Cut(first + index, axis.start, axis.end)
        for index, axis in enumerate(axes)
        if axis.start != 0 or natural[index] != axis.positions
    )
    if not all(cut.resolve(x.shape[cut.axis]) == (cut.start, cut.end - cut.start) for cut in cuts):
        raise Declined("the windows may not fit the input at every size")
    return x.view(Slice(x.shape, cuts).view), window
