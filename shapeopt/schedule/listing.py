"""A schedule as plain data, for `inspect --kernels`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from shapeopt.ir.args import Node
from shapeopt.ir.graph import Graph
from shapeopt.ir.operators import operators
from shapeopt.ir.printing import format_type
from shapeopt.rewrite.cost import nbytes
from shapeopt.schedule.build import schedule
from shapeopt.schedule.code import format_code
from shapeopt.schedule.kernel import Buffer, Kernel, Range, Schedule, inner_ranges
from shapeopt.schedule.policy import POLICIES, Policy


@dataclass(frozen=True)
class RangeEntry:
    name: str
    length: int | str
    reduces: bool

    def __str__(self) -> str:
        return f"{self.name}<{self.length}"


@dataclass(frozen=True)
class BufferEntry:
    param: int  # the kernel's code calls it `p0`, `p1`, ...
    buffer: int  # the same in every kernel
    name: str
    kind: str
    type: str
    bytes: int

    def __str__(self) -> str:
        return f"{self.name} {self.type}"


@dataclass(frozen=True)
class SizeEntry:
    name: str
    tensor: str
    axis: int

    def __str__(self) -> str:
        return f"{self.name}={self.tensor}.shape[{self.axis}]"


@dataclass(frozen=True)
class KernelEntry:
    number: int
    body: str  # empty in the main graph; "3.then_branch" in that body of kernel 3
    operators: list[str]
    nodes: list[str]  # of the original model
    ranges: list[RangeEntry]  # none for an opaque kernel
    sizes: list[SizeEntry]
    reads: list[BufferEntry]
    writes: list[BufferEntry]
    bytes: int
    code: list[str]


def kernel_listing(graph: Graph, policy: Policy | str = "operator") -> list[KernelEntry]:
    """The kernels in order, each followed by those of its bodies. A policy may be named by its key in `POLICIES`."""
    entries: list[KernelEntry] = []
    _list(schedule(graph, POLICIES[policy] if isinstance(policy, str) else policy), "", entries)
    return entries


def _list(scheduled: Schedule, body: str, entries: list[KernelEntry]) -> None:
    for kernel in scheduled.kernels:
        number = len(entries)
        entries.append(_entry(kernel, number, body))
        for index, inner in enumerate(kernel.bodies):
            _list(inner, f"{number}.{kernel.root.arg_as(Node).bodies[index].attribute}", entries)


def _entry(kernel: Kernel, number: int, body: str) -> KernelEntry:
    params = [_buffer(param, buffer) for param, buffer in enumerate(kernel.params)]
    return KernelEntry(
        number,
        body,
        operators=[name for u in kernel.values for name in operators(u)],
        nodes=[origin.name for origin in kernel.origins if origin.name],
        ranges=_ranges(kernel.ranges, reduces=False) + _ranges(inner_ranges(kernel.statements), reduces=True),
        sizes=[SizeEntry(symbol.name, value.name, axis) for symbol, (value, axis) in kernel.sizes.items()],
        reads=params[len(kernel.writes) :],
        writes=params[: len(kernel.writes)],
        bytes=kernel.bytes_moved,
        code=format_code(kernel),
    )


def _ranges(ranges: Iterable[Range], reduces: bool) -> list[RangeEntry]:
    return [RangeEntry(str(variable), n if isinstance(n, int) else str(n), reduces) for variable, n in ranges]


def _buffer(param: int, buffer: Buffer) -> BufferEntry:
    value = buffer.value
    return BufferEntry(param, buffer.number, buffer.name, buffer.kind, format_type(value.type), nbytes(value))
