"""The single data-movement operators that a View is spelled with."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.dim import Dim, Shape, at_most, product
from shapeopt.ir.tensor import Array
from shapeopt.ir.view import Sub, View

END = 2**63 - 1


class Dialect(NamedTuple):
    """What the written model may use."""

    opset: int
    allowzero: bool
    fuses_norms: bool = False  # the runtime fuses a spelled-out norm, if it has every parameter
    only_2d_pools: bool = False  # a pool along one axis gets a height of 1
    hard_swish_by_clip: bool = False  # before opset 14 it is Add, Clip, Mul and Div, which OpenVINO fuses
    shuffles_by_gather: bool = True  # ncnn has no Gather
    whole_group_norm_shapes: bool = False  # pnnx knows no group norm whose last Reshape copies a size by a 0
    wary_size_names: bool = False  # in `value_info`, where they can make other runtimes fail or run slower


@dataclass(frozen=True)
class Step:
    source: Shape
    copies: ClassVar[bool] = True

    @cached_property
    def view(self) -> View:
        return self._view()

    def _view(self) -> View:
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def operator(self) -> str:
        return type(self).__name__

    @property
    def computes_sizes(self) -> bool:
        """Whether an operand has to be worked out while the model runs."""
        return False

    def is_safe(self, dialect: Dialect) -> bool:
        """Whether the dialect can say this for every size."""
        return True


@dataclass(frozen=True)
class Reshape(Step):
    target: Shape
    inferred: int | None = None  # where the model had a -1 that we cannot justify ourselves
    copies = False

    def _view(self) -> View:
        return View.identity(self.target)

    @cached_property
    def operator(self) -> str:
        """Squeeze, Unsqueeze and Flatten need no sizes, so they are right for empty tensors too."""
        source, target = self.source, self.target
        able = {
            "Squeeze": len(target) < len(source) and unit_axes(source, target) is not None,
            "Unsqueeze": len(target) > len(source) and unit_axes(target, source) is not None,
            "Reshape": dim.static(self.operand) is not None,
            "Flatten": self.flatten_axis is not None,
        }
        return next((name for name in able if able[name]), "Reshape")

    @property
    def flatten_axis(self) -> int | None:
        cuts = (*range(1, len(self.source) + 1), 0) if len(self.target) == 2 else ()
        return next((a for a in cuts if (product(self.source[:a]), product(self.source[a:])) == self.target), None)

    @cached_property
    def operand(self) -> Shape:
        """The shape operand for `allowzero=0`: a 0 copies the source's size, and -1 needs no other size to be 0."""
        operand = [0 if self._is_copied(axis) else size for axis, size in enumerate(self.target)]
        if 0 in self.target:
            return tuple(operand)
        dynamic = [axis for axis, size in enumerate(self.target) if not isinstance(size, int)]
        maybe_zero = [axis for axis in dynamic if not at_most(1, self.target[axis])]
        computed = [axis for axis in dynamic if operand[axis] != 0]
        # onnxruntime turns a lone computed size into -1, which fails if another size is 0. So none is left alone.
        if computed and len(maybe_zero) <= 1:
            operand[max(maybe_zero or computed, key=lambda axis: len(str(self.target[axis])))] = -1
        elif len(computed) == 1:
            copied = next(axis for axis in maybe_zero if axis not in computed)
            operand[copied] = self.target[copied]
        return tuple(operand)

    def _is_copied(self, axis: int) -> bool:
        return not isinstance(self.target[axis], int) and self.source[axis : axis + 1] == (self.target[axis],)

    @cached_property
    def needs_allowzero(self) -> bool:
        """Whether a size may be 0 where the source's is not."""
        return self.operator == "Reshape" and not self.is_literal(self.operand)

    def is_literal(self, operand: Shape) -> bool:
        """Whether a 0 in `operand`, which copies the source's size, always means 0."""
        if any(size == 0 and self.source[axis:][:1] != (0,) for axis, size in enumerate(self.target)):
            return False
        return all(
            isinstance(size, int) or at_most(1, size) or any(_is_zero_too(old, size) for old in self.source[axis:][:1])
            for axis, size in enumerate(operand)
        )

    @property
    def computes_sizes(self) -> bool:
        return self.operator == "Reshape" and dim.static(self.operand) is None

    def is_safe(self, dialect: Dialect) -> bool:
        return dialect.allowzero or not self.needs_allowzero


def _is_zero_too(size: Dim, other: Dim) -> bool:
    """Whether `size` is 0 whenever `other` is."""
    return bool(dim.divide(size, other)) or (size != 0 and isinstance(dim.cancel(other, size)[0], int))


def unit_axes(longer: Shape, shorter: Shape) -> tuple[int, ...] | None:
    """The axes of length 1 whose removal turns `longer` into `shorter`."""
    removed: list[int] = []
    for axis, size in enumerate(longer):
        if shorter[axis - len(removed) :][:1] != (size,):
            if size != 1:
                return None
            removed.append(axis)
    return tuple(removed) if len(longer) - len(removed) == len(shorter) else None


@dataclass(frozen=True)
class Transpose(Step):
    perm: tuple[int, ...]

    def _view(self) -> View:
        return View.transpose(self.source, self.perm)


@dataclass(frozen=True)
class Expand(Step):
    target: Shape

    def _view(self) -> View:
        return View.expand(self.source, self.target)

    @property
    def operand(self) -> Shape:
        source = (1,) * (len(self.target) - len(self.source)) + self.source
        return tuple(1 if old == new and not isinstance(new, int) else new for old, new in zip(source, self.target))

    @property
    def computes_sizes(self) -> bool:
        return dim.static(self.operand) is None

    def is_safe(self, dialect: Dialect) -> bool:
        return dialect.opset >= 8


@dataclass(frozen=True)
class Tile(Step):
    repeats: Shape

    def _view(self) -> View:
        tiled = enumerate(zip(self.repeats, self.source))
        return View.windows(self.source, {axis: (0, ((Sub(n, 0), Sub(size, 1)),)) for axis, (n, size) in tiled})

    @property
    def computes_sizes(self) -> bool:
        return dim.static(self.repeats) is None


@dataclass(frozen=True)
class Resize(Step):
    """Nearest-neighbour upsampling by whole numbers."""

    factors: tuple[int, ...]

    def _view(self) -> View:
        scaled = enumerate(zip(self.factors, self.source))
        return View.windows(self.source, {axis: (0, ((Sub(size, 1), Sub(n, 0)),)) for axis, (n, size) in scaled})

    def is_safe(self, dialect: Dialect) -> bool:
        return dialect.opset >= 11


@dataclass(frozen=True)
class DepthToSpace(Step):
    block: int
    mode: str

    def _view(self) -> View:
        (n, c, h, w), b = self.source, self.block
        depth = c // (b * b)
        if self.mode == "DCR":
            view = View.transpose((n, b, b, depth, h, w), (0, 3, 4, 1, 5, 2))
        else:
            view = View.transpose((n, depth, b, b, h, w), (0, 1, 4, 2, 5, 3))
        return view.reshape((n, depth, h * b, w * b))


@dataclass(frozen=True)
class SpaceToDepth(Step):
    block: int

    def _view(self) -> View:
        (n, c, h, w), b = self.source, self.block
        return View.transpose((n, c, h // b, b, w // b, b), (0, 3, 5, 1, 2, 4)).reshape((n, c * b * b, h // b, w // b))


class Cut(NamedTuple):
    """One axis of a Slice, with ONNX's bounds: negative ones count from the end, and all are clamped."""

    axis: int
    start: Dim
    end: Dim
    step: int = 1

    def resolve(self, size: Dim) -> tuple[Dim, Dim] | None:
        """The first index and the length, unless they hang on a sign that is not known."""
        if self.step > 0:
            start, end = _clamp(self.start, size), _clamp(self.end, size)
            if start is None or end is None:
                return None
            return start, dim.ceildiv(size if end - start == size else dim.maximum(end - start, 0), self.step)
        if self.step == 0 or _is_endless(self.end):  # onnxruntime and ONNX disagree on a backward step to END
            return None
        if isinstance(size, int) and isinstance(self.start, int) and isinstance(self.end, int):
            first, last, _ = slice(max(self.start, -size), self.end, self.step).indices(size)
            return first, len(range(first, last, self.step))
        if (self.start == -1 or _is_endless(self.start)) and _is_endless(-self.end):
            return size - 1, dim.ceildiv(size, -self.step)
        return None


def _is_endless(bound: Dim) -> bool:
    return isinstance(bound, int) and (bound >= dim.LARGEST or bound == 2**31 - 1)


def _clamp(bound: Dim, size: Dim) -> Dim | None:
    if bound == 0 or _is_endless(bound):
        return bound and size
    if at_most(0, bound):
        return dim.minimum(bound, size)
    if at_most(bound, -1):
        return 0 if at_most(bound, -dim.LARGEST) else dim.maximum(bound + size, 0)
    return None


@dataclass(frozen=True)
class Slice(Step):
    cuts: tuple[Cut, ...]  # each one resolves

    def _view(self) -> View:
        spans = [(cut, span) for cut in self.cuts if (span := cut.resolve(self.source[cut.axis]))]
        return View.windows(self.source, {cut.axis: (first, ((Sub(n, cut.step),),)) for cut, (first, n) in spans})

    @property
    def computes_sizes(self) -> bool:
        return dim.static(bound for cut in self.cuts for bound in (cut.start, cut.end)) is None

    def is_safe(self, dialect: Dialect) -> bool:
        return dialect.opset >= 10 or not (self.computes_sizes or any(cut.step != 1 for cut in self.cuts))


@dataclass(frozen=True)
class Gather(Step):
    """Indices that are an affine function of their position. They are all negative if `start` is."""

    axis: int
    start: int
    taps: tuple[tuple[int, int], ...]  # the length and stride of each axis of the indices
    joined: bool = False  # the indices are flattened to one axis

    @property
    def indices(self) -> Array:
        grids = np.indices([length for length, _ in self.taps], np.int64, sparse=True)
        indices = np.asarray(self.start + sum(grid * stride for grid, (_, stride) in zip(grids, self.taps)), np.int64)
        return indices.reshape(-1) if self.joined else indices

    def is_safe(self, dialect: Dialect) -> bool:
        return dialect.shuffles_by_gather or not (self.joined and len(self.taps) > 1)

    def _view(self) -> View:
        start = self.start + (self.source[self.axis] if self.start < 0 else 0)
        subs = tuple(Sub(*tap) for tap in self.taps)
        return View.windows(self.source, {self.axis: (start, (subs,) if self.joined else tuple(zip(subs)))})


Spelling = tuple[Step, ...]


def without_detours(steps: Spelling) -> Spelling:
    """Reshapes in a row as one, or none."""
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Reshape) and result and isinstance(result[-1], Reshape):
            step = Reshape(result.pop().source, step.target)
        if not isinstance(step, Reshape) or step.source != step.target:
            result.append(step)
    return tuple(result)


def moved(steps: Spelling) -> int:
    """How many elements the steps write, at typical sizes."""
    return sum(dim.typical(product(step.shape)) for step in steps if step.copies)


def node_count(steps: Spelling) -> int:
    """A clamped bound takes about three nodes to compute; other sizes can mostly be read from a tensor."""
    bounds = (bound for step in steps if isinstance(step, Slice) for cut in step.cuts for bound in (cut.start, cut.end))
    clamps = sum(bound.key.count("min") for bound in bounds if isinstance(bound, dim.Poly))
    return sum(1 + step.computes_sizes for step in steps) + 3 * clamps


def rank(steps: Spelling) -> int:
    return max((max(len(step.source), len(step.shape)) for step in steps), default=0)


def hazards(steps: Spelling, dialect: Dialect) -> set[Step]:
    """Steps that may stand only because the original has them too."""
    return {step for step in steps if not step.is_safe(dialect)}
