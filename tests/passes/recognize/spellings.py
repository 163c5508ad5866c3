"""Random windows, and the ways in which models spell them."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from passes.building import END, Builder

BLANKS = {"Max": -math.inf, "Min": math.inf, "Sum": 0.0, "Mean": 0.0}


class Slide(NamedTuple):
    """A window along one axis. `spare` elements after the last one are not read."""

    axis: int
    kernel: int
    stride: int
    dilation: int
    positions: int
    start: int
    spare: int

    @property
    def span(self):
        return (self.kernel - 1) * self.dilation + 1

    @property
    def size(self):
        return self.start + (self.positions - 1) * self.stride + self.span + self.spare

    @property
    def indices(self):
        return self.start + np.add.outer(
            np.arange(self.positions) * self.stride, np.arange(self.kernel) * self.dilation
        )


class Image:
    """An input, padded or not, with a window on each of its spatial axes."""

    def __init__(self, rng, kind, *, tiled=False, dynamic=False, product=False):
        self.rng, self.kind, self.dynamic, self.op = rng, kind, dynamic, Builder(19)
        spatial, self.is_channels_last = rng.randint(1, 3), rng.random() < 0.4
        lead = 2 - self.is_channels_last if product else rng.randint(0, 3)
        self.slides = [self._slide(lead + index, tiled) for index in range(spatial)]
        if product and self.is_channels_last:  # enough overlap to pay for two Transposes
            self.slides = [Slide(slide.axis, 3, 1, 1, 6, 0, 0) for slide in self.slides]
        self.shape = [rng.randint(1, 3) for _ in range(lead)] + [slide.size for slide in self.slides]
        self.shape += [rng.randint(1, 3)] * self.is_channels_last
        self.rank = len(self.shape)
        self.channel = self.rank - 1 if self.is_channels_last else 1
        if product:  # enough work for a Conv to pay
            self.shape[self.channel] *= 16
        pads = self._pads() if (not tiled if dynamic else rng.random() < 0.3) else [0] * 2 * self.rank
        declared = [size - pads[axis] - pads[self.rank + axis] for axis, size in enumerate(self.shape)]
        self.sizes = [{}]
        if lead and rng.random() < 0.5:
            declared[0], self.shape[0], self.sizes = "N", 0, [{"N": n} for n in (2, 1, 0)]
        for slide in self.slides if dynamic else ():
            own, name = declared[slide.axis], f"S{slide.axis}"
            declared[slide.axis] = name
            grown = (own, slide.kernel if tiled else 1, own + (slide.kernel if tiled else 1))
            self.sizes = [sizes | {name: size} for sizes, size in zip(self.sizes * 3, grown)]
        self.x = self.op.input(declared)
        self.x = self.op("Pad", self.x, pads, BLANKS[kind]) if any(pads) else self.x

    def _slide(self, axis, tiled):
        rng = self.rng
        kernel, start, spare = rng.randint(2, 3), rng.choice([0, 0, 0, 1]), rng.choice([0, 0, 1])
        stride, dilation = (kernel, 1) if tiled else (rng.randint(1, 3), rng.choice([1, 1, 2]))
        if self.dynamic:
            start, spare, dilation = 0, 0, 1
        return Slide(axis, kernel, stride, dilation, rng.randint(2, 3), start, spare)

    def _pads(self):
        pads = [0] * 2 * self.rank
        if not any(slide.start or slide.spare or slide.dilation > 1 for slide in self.slides):
            for slide in self.slides:
                # A window must fit a dynamic image at every size.
                total = slide.kernel - 1 if self.dynamic else self.rng.randint(0, 2)
                pads[slide.axis], pads[self.rank + slide.axis] = total // 2, total - total // 2
        return pads

    def reduce(self, x, axes):
        """At once, or axis by axis."""
        if self.rng.random() < 0.5:
            return self.op(f"Reduce{self.kind}", x, list(axes), keepdims=0)
        for axis in sorted(axes, reverse=True):
            x = self.op(f"Reduce{self.kind}", x, [axis], keepdims=0)
        return x

    def lanes(self):
        """One strided Slice for each tap."""
        axes, steps = [slide.axis for slide in self.slides], [slide.stride for slide in self.slides]
        taps = itertools.product(*(range(slide.kernel) for slide in self.slides))
        for tap in taps:
            starts = [slide.start + index * slide.dilation for slide, index in zip(self.slides, tap)]
            ends = [start + (s.positions - 1) * s.stride + 1 for s, start in zip(self.slides, starts)]
            if self.dynamic:
                ends = [end - slide.size or END for slide, end in zip(self.slides, ends)]
            yield self.op("Slice", self.x, starts, ends, axes, steps)

    def fold(self, lanes):
        """In any order, as any tree."""
        count, lanes = len(lanes), list(lanes)
        op_type = self.kind if self.kind in ("Max", "Min") else self.rng.choice(["Add", "Add", "Sum"])
        while len(lanes) > 1:
            self.rng.shuffle(lanes)
            taken = {"Add": 2, "Sum": count}.get(op_type, self.rng.randint(2, 3))
            lanes[:taken] = [self.op(op_type, *lanes[:taken])]
        return self.op("Div", lanes[0], float(count)) if self.kind == "Mean" else lanes[0]

    def unfolded(self):
        """As PyTorch's `unfold`: the taps of each axis become a new last one."""
        x, rank, op = self.x, self.rank, self.op
        for slide in self.slides:
            axis = slide.axis
            if self.rng.random() < 0.5:
                x = op("Gather", x, slide.indices, axis=axis)
            else:
                rows = (op("Slice", x, row[:1], row[-1:] + 1, [axis], [slide.dilation]) for row in slide.indices)
                x = op("Concat", *(op("Unsqueeze", row, [axis]) for row in rows), axis=axis)
            rank += 1
            x = op("Transpose", x, perm=[*(a for a in range(rank) if a != axis + 1), axis + 1])
        return x

    def positions(self):
        """The shape of the result, as Reshape takes it."""
        positions = {slide.axis: slide.positions for slide in self.slides}
        return [positions.get(axis, size) for axis, size in enumerate(self.shape)]

    @property
    def taps(self):
        return math.prod(slide.kernel for slide in self.slides)


def blocks(image):
    op, x, slides = image.op, image.x, image.slides
    if any(slide.start or slide.spare for slide in slides):
        ends = [-slide.spare or END for slide in slides]
        x = op("Slice", x, [slide.start for slide in slides], ends, [slide.axis for slide in slides])
    kernels, shape = {slide.axis: slide.kernel for slide in slides}, op("Shape", x)
    sizes = []
    for axis in range(image.rank):
        size = op("Gather", shape, [axis])
        sizes += [op("Div", size, kernels[axis]), [kernels[axis]]] if axis in kernels else [size]
    split = op("Reshape", x, op("Concat", *sizes, axis=0))
    return image.reduce(split, [slide.axis + index + 1 for index, slide in enumerate(slides)])


def unfold(image):
    return image.reduce(image.unfolded(), range(image.rank, image.rank + len(image.slides)))


def im2col(image):
    x = image.x
    for slide in reversed(image.slides):
        x = image.op("Gather", x, slide.indices.T, axis=slide.axis)
    return image.reduce(x, [slide.axis + index for index, slide in enumerate(image.slides)])


def fold(image):
    return image.fold(list(image.lanes()))


def stack(image):
    axis = image.rng.randint(0, image.rank)
    lanes = [image.op("Unsqueeze", lane, [axis]) for lane in image.lanes()]
    if image.rng.random() < 0.3:
        image.rng.shuffle(lanes)
    return image.reduce(image.op("Concat", *lanes, axis=axis), [axis])


def unfold_and_fold(image):
    """The taps are flattened to lanes, which are folded one by one and squeezed."""
    op, last = image.op, image.rank
    lanes = op("Reshape", image.unfolded(), [*image.positions(), image.taps])
    return op("Squeeze", image.fold([op("Slice", lanes, [n], [n + 1], [last]) for n in range(image.taps)]), [last])


def product(image):
    """Every channel of every window, times a matrix."""
    op, rank, spatial = image.op, image.rank, len(image.slides)
    channel = image.channel
    contracted = [channel, *range(rank, rank + spatial)]
    image.rng.shuffle(contracted)
    kept = [axis for axis in range(rank) if axis != channel]
    sizes, depth = [image.positions()[axis] for axis in kept], image.taps * image.shape[channel]
    matrix = np.random.default_rng(0).standard_normal((depth, 4)).astype(np.float32)
    if image.rng.random() < 0.5:
        rows = op("Transpose", image.unfolded(), perm=kept + contracted)
        return op("MatMul", op("Reshape", rows, [*sizes, depth]), matrix)
    columns = op("Transpose", image.unfolded(), perm=[0, *contracted, *kept[1:]])
    return op("MatMul", matrix.T, op("Reshape", columns, [sizes[0], depth, math.prod(sizes[1:])]))
