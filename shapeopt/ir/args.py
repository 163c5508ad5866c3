"""What a UOp holds besides its sources."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shapeopt.ir import dim
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.steps import Spelling
from shapeopt.ir.tensor import DType
from shapeopt.ir.view import View

Ints = tuple[int, ...]


class Type(NamedTuple):
    """None stands for unknown; a value that is no tensor has neither."""

    dtype: DType | None = None
    shape: Shape | None = None

    def contradicts(self, other: Type) -> bool:
        """Whether no value can have both types."""
        if self == other or self.dtype is None or other.dtype is None or self.shape is None or other.shape is None:
            return False
        if self.dtype != other.dtype or len(self.shape) != len(other.shape):
            return True
        return any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(self.shape, other.shape))


class Attrs(dict[str, Any]):
    """ONNX attributes that mean the same in every opset. Never changed once made."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items())) if self else 0


@dataclass(frozen=True)
class Sizes:
    """A small integer tensor whose elements are known as Dims."""

    values: Shape
    type: Type


@dataclass(frozen=True)
class Move:
    """A View, and the cheapest operators known to spell it."""

    view: View
    steps: Spelling

    def __hash__(self) -> int:
        return hash(self.view)


@dataclass(frozen=True)
class Reduce:
    kind: str  # the ONNX name without its "Reduce"
    axes: Ints  # sorted; each stays, with length 1
    pooled: bool = False  # written as a global pool


@dataclass(frozen=True)
class Window:
    """The geometry of a pool or a convolution, with one entry for each spatial axis."""

    kernel: Ints
    strides: Ints
    dilations: Ints
    before: Ints
    after: Ints
    auto_pad: str = ""  # SAME_UPPER or SAME_LOWER, in place of `before` and `after`

    @staticmethod
    def plain(kernel: Ints) -> Window:
        ones, zeros = (1,) * len(kernel), (0,) * len(kernel)
        return Window(kernel, ones, ones, zeros, zeros)

    @property
    def is_padded(self) -> bool:
        return bool(self.auto_pad) or any(self.before + self.after)

    def span(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1

    def slack(self, axis: int, size: Dim) -> Dim:
        """How far the window can move along an axis."""
        return size - 1 if self.auto_pad else size + self.before[axis] + self.after[axis] - self.span(axis)

    def positions(self, sizes: Shape) -> Shape:
        return tuple(self.slack(axis, size) // self.strides[axis] + 1 for axis, size in enumerate(sizes))


@dataclass(frozen=True)
class Pool:
    kind: str  # Max or Mean
    window: Window
    counts_pads: bool = False  # even without pads: a window may hang over the end of a small image
    whole: bool = False  # the window is known to fit at least once

    def positions(self, sizes: Shape) -> Shape:
        """onnxruntime rounds towards zero, so a window that nearly fits still gives a value."""
        if self.whole:
            return self.window.positions(sizes)
        slacks = (self.window.slack(axis, size) for axis, size in enumerate(sizes))
        return tuple(dim.truncdiv(slack, stride) + 1 for slack, stride in zip(slacks, self.window.strides))


@dataclass(frozen=True)
class Conv:
    window: Window
    group: int = 1
    output_padding: Ints = ()  # ConvTranspose only


@dataclass(frozen=True)
class Pad:
    before: Shape
    after: Shape
    mode: str = "constant"

    @property
    def axes(self) -> Ints:
        return tuple(axis for axis, pads in enumerate(zip(self.before, self.after)) if pads != (0, 0))


@dataclass(frozen=True)
class Ramp:
    """The integers `start + step * i` for `i` below `length`."""

    start: Dim
    step: int
    length: Dim
    dtype: DType


@dataclass(frozen=True)
class Node:
    """An ONNX operator that has no UOp of its own. Its sources are its inputs, then each body's captures."""

    op_type: str
    outputs: tuple[Type | None, ...]  # None for an optional output that is left out
    attrs: tuple[tuple[str, Hashable], ...] = ()  # written by lowering
    encoded: tuple[bytes, ...] = ()  # the model's own attributes
    given: Attrs = field(default_factory=Attrs, compare=False)  # the same, decoded, for the few that a rule reads
    domain: str = ""
    overload: str = ""
    bodies: tuple[Any, ...] = ()  # each is a `graph.Body`, which is made of UOps in turn
    identity: int = 0  # not 0 for a node that is never merged or folded

    @property
    def captures(self) -> int:
        return sum(len(body.graph.captures) for body in self.bodies)
