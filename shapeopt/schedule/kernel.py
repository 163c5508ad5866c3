"""What a schedule is made of: buffers, and kernels whose statements compute one element of a result."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shapeopt.ir.args import Attrs
from shapeopt.ir.dim import Dim, Symbol
from shapeopt.ir.graph import Reading
from shapeopt.ir.tensor import DType
from shapeopt.ir.uop import Origin, UOp

BufferKind = Literal["input", "constant", "sizes", "temporary", "output"]


@dataclass(frozen=True, eq=False)
class Buffer:
    """Flat memory that is written once."""

    number: int
    name: str
    value: UOp
    kind: BufferKind


class Range(NamedTuple):
    """A variable that takes every value below `length`."""

    variable: Dim
    length: Dim


class Guard(NamedTuple):
    """Holds if `position` lies in `range(size)`."""

    position: Dim
    size: Dim


@dataclass(frozen=True, eq=False)
class Statement:
    """Refers only to earlier statements. Indices and addresses are affine in the kernel's variables."""

    @property
    def dims(self) -> tuple[Dim, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Let(Statement):
    """Names an index that is not affine, so that those which build on it are."""

    variable: Dim
    value: Dim

    @property
    def dims(self) -> tuple[Dim, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class Lookup(Statement):
    """Names an index that is data. A negative one counts back from `size`."""

    variable: Dim
    position: Statement
    size: Dim

    @property
    def dims(self) -> tuple[Dim, ...]:
        return (self.size,)


@dataclass(frozen=True, eq=False)
class Number(Statement):
    value: Dim | float
    dtype: DType

    @property
    def dims(self) -> tuple[Dim, ...]:
        return () if isinstance(self.value, float) else (self.value,)


@dataclass(frozen=True, eq=False)
class Load(Statement):
    param: int
    address: Dim
    dtype: DType

    @property
    def dims(self) -> tuple[Dim, ...]:
        return (self.address,)


@dataclass(frozen=True, eq=False)
class Apply(Statement):
    """An elementwise ONNX operator. An input that is left out is None."""

    operator: str
    operands: tuple[Statement | None, ...]
    attrs: Attrs
    dtype: DType


@dataclass(frozen=True, eq=False)
class Select(Statement):
    """Only the operand that is chosen is evaluated: the other's addresses may lie outside their buffers."""

    guards: tuple[Guard, ...]
    inside: Statement
    outside: Statement

    @property
    def dims(self) -> tuple[Dim, ...]:
        return tuple(d for guard in self.guards for d in guard)


@dataclass(frozen=True, eq=False)
class Accumulate(Statement):
    """An ONNX reduction over those points of `ranges` at which the guards hold."""

    kind: str
    operand: Statement
    ranges: tuple[Range, ...]
    guards: tuple[Guard, ...] = ()

    @property
    def dims(self) -> tuple[Dim, ...]:
        return tuple(d for pair in (*self.ranges, *self.guards) for d in pair)


def inner_ranges(statements: Iterable[Statement]) -> list[Range]:
    return [r for statement in statements if isinstance(statement, Accumulate) for r in statement.ranges]


@dataclass(frozen=True, eq=False)
class Store(Statement):
    """Ends a kernel, and writes its parameter 0."""

    address: Dim
    value: Statement

    @property
    def dims(self) -> tuple[Dim, ...]:
        return (self.address,)


@dataclass(frozen=True, eq=False)
class Call(Statement):
    """The only statement of an opaque kernel: the parameter that holds each input, or None if it is left out."""

    operands: tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class Kernel:
    values: tuple[UOp, ...]  # what it computes, sources first
    origins: tuple[Origin, ...]
    writes: tuple[Buffer, ...]
    reads: tuple[Buffer, ...]
    sizes: dict[Symbol, Reading]  # the size variables that it needs, each bound to an axis of a value
    statements: tuple[Statement, ...]
    bytes_moved: int
    ranges: tuple[Range, ...] = ()  # the statements run once at each of their points
    bodies: tuple[Schedule, ...] = ()

    @property
    def root(self) -> UOp:
        return self.values[-1]

    @property
    def params(self) -> tuple[Buffer, ...]:
        """Statements name a buffer by its position here."""
        return self.writes + self.reads


class Schedule(NamedTuple):
    kernels: list[Kernel]  # each after those that it depends on
    buffers: dict[UOp, Buffer]  # for each value that is in memory; a Reshape has its source's
