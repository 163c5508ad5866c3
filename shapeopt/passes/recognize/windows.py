"""Read a View's index map as a window: source index = start + position * stride + tap * dilation."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shapeopt.ir import dim
from shapeopt.ir.args import Pad, Window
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
    def slides(self) -> bool:
        return self.kernel > 1 and self.positions != 1

    @property
    def may_be_empty(self) -> bool:
        """A window needs something to stand on, so only an axis that none touches may be."""
        return self.is_untouched and not dim.at_most(1, self.size)

    @property
    def is_tiled(self) -> bool:
        return self.positions * self.kernel == self.size

    @property
    def has_position(self) -> bool:
        """Whether the window fits at least once, unless an input is empty."""
        filled = dim.substitute(self.positions, lambda symbol: dim.symbol(symbol._replace(low=max(symbol.low, 1))))
        return dim.at_most(1, filled)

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

    def transposed(self, perm: Sequence[int]) -> Windows:
        """The same windows, over the source with its axes in this order."""

        def moved(ranges: tuple[Range, ...]) -> tuple[Range, ...]:
            return tuple(r if r.axis is None else r._replace(axis=perm.index(r.axis)) for r in ranges)

        return Windows(tuple(self.axes[axis] for axis in perm), moved(self.kept), moved(self.taps))

    def positions_in(self, strides: Shape) -> tuple[Sub, ...]:
        """The kept sub-axes, as steps through a result that has these strides along the source's axes."""
        return _steps(self.kept, [axis.stride for axis in self.axes], strides)

    def result_view(self, shape: Shape) -> View:
        """From one value for each position, in the source's axis order, to the order of the kept sub-axes."""
        positions = tuple(axis.positions for axis in self.axes)
        return View.of(product(positions), 0, self.positions_in(strides_of(positions)), shape)

    def tap_view(self) -> View:
        """From one value for each tap, in the source's axis order, to the order of the taps."""
        kernels = tuple(axis.kernel for axis in self.axes)
        subs = _steps(self.taps, [axis.dilation for axis in self.axes], strides_of(kernels))
        return View(product(kernels), 0, subs, (product(kernels),))


def _steps(ranges: Sequence[Range], units: Sequence[int], strides: Shape) -> tuple[Sub, ...]:
    return merged(Sub(r.length, 0 if r.axis is None else r.stride // units[r.axis] * strides[r.axis]) for r in ranges)


class Walk(NamedTuple):
    """A view's walk, shared out between the sub-axes that its reader keeps and those that it reduces or contracts."""

    extent: Dim
    offset: Dim
    kept: Sequence[Sub]
    taps: Sequence[Sub]

    @staticmethod
    def of(view: View, consumed: Container[int]) -> Walk | None:
        if view.axes is None:
            return None
        kept = [sub for axis, subs in enumerate(view.axes) if axis not in consumed for sub in subs]
        taps = [sub for axis, subs in enumerate(view.axes) if axis in consumed for sub in subs]
        return Walk(view.extent, view.offset, kept, taps)

    def forwards(self) -> Walk:
        """For a reader to which the order of the taps does not matter: none runs backwards."""
        backward = [tap for tap in self.taps if dim.at_most(tap.stride, -1)]
        offset = self.offset + dim.total((length - 1) * stride for length, stride in backward)
        return self._replace(offset=offset, taps=[Sub(t.length, -t.stride) if t in backward else t for t in self.taps])

    def frames(self, source: Shape) -> Iterator[Shape]:
        """The source's own shape; and where the windows tile it, the shape in which each tap ends an axis."""
        yield source
        if self.offset == 0 and (order := tiling((*self.kept, *self.taps), self.extent)):
            sizes: list[Dim] = []
            for before, sub in zip((None, *order), order):
                ends_axis = before and sub in self.taps and before not in self.taps
                sizes.append(sizes.pop() * sub.length if ends_axis else sub.length)
            # Axes of length 1 stay where the source has them.
            rest = iter(sizes)
            fits = len(sizes) == sum(size != 1 for size in source)
            yield tuple(1 if size == 1 else next(rest) for size in source) if fits else tuple(sizes)

    def windows(self, frame: Shape) -> Windows | None:
        """The windows that it reads, if its source has the shape `frame`."""
        view = View(self.extent, self.offset, (*self.kept, *self.taps), ())
        if (placed := view.index_map(frame)) is None:
            return None
        kept = tuple(itertools.chain(*placed.ranges[: len(self.kept)]))
        taps = tuple(itertools.chain(*placed.ranges[len(self.kept) :]))
        axes = []
        for axis, (size, start) in enumerate(zip(frame, placed.offsets)):
            moves, tapping = _run(kept, axis), _run(taps, axis)
            numbers = moves and tapping and dim.static((moves.stride, *tapping))
            if not moves or not numbers or min(numbers) < 1:
                return None
            axes.append(Axis(size, start, moves.length, *numbers))
        return None if any(r.axis is None for r in taps) else Windows(tuple(axes), kept, taps)


def _run(ranges: Sequence[Range], axis: int) -> Sub | None:
    """The ranges on one axis, if together they step evenly."""
    first, *others = merged(by_stride(Sub(r.length, r.stride) for r in ranges if r.axis == axis)) or [Sub(1, 1)]
    return None if others else first


def regrouped(x: UOp, groups: Sequence[Sequence[int]]) -> UOp:
    """`x` with one axis for each group of its axes. A Pad stays last, so that a window can take it in."""
    pad = x.arg
    if isinstance(pad, Pad) and pad.mode == "constant" and all([axis] in groups for axis in pad.axes):
        before, after = ([dim.total(side[a] for a in group) for group in groups] for side in (pad.before, pad.after))
        return regrouped(x.src[0], groups).pad(before, after, x.src[1]).from_nodes_of(x)
    view = View.transpose(x.shape, [axis for group in groups for axis in group])
    return x.view(view.reshape(tuple(product(x.shape[axis] for axis in group) for group in groups)))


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
