"""One ONNX node as a lifter sees it, and the table of lifters."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from onnx import TensorProto, helper

from shapeopt.formats.lift.statements import Statement
from shapeopt.ir import dim
from shapeopt.ir.args import Attrs, Ints
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.implied import ImpliedSizes
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Arena, Declined, UOp

T = TypeVar("T")
ORDINARY = frozenset(
    helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name))
    for name in "BOOL FLOAT16 BFLOAT16 FLOAT DOUBLE INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64".split()  # noqa: SIM905
)


@dataclass(slots=True)
class Call:
    node: Statement
    inputs: tuple[UOp, ...]
    arena: Arena
    implied: ImpliedSizes
    needed: Container[str]  # the tensors that something reads

    @property
    def opset(self) -> int:
        return self.arena.dialect.opset

    @property
    def attrs(self) -> Attrs:
        return self.node.attrs

    @property
    def x(self) -> UOp:
        if not self.inputs or (x := self.inputs[0]).op is Op.ABSENT:
            raise Declined
        return x

    def input(self, index: int) -> UOp | None:
        return self.inputs[index] if index < len(self.inputs) and self.inputs[index].op is not Op.ABSENT else None

    def dims(self, index: int, attribute: str = "") -> Shape | None:
        """An integer operand, which older opsets have as an attribute. None if it is left out."""
        if attribute in self.attrs:
            return tuple(self.attrs[attribute])
        return None if (operand := self.input(index)) is None else known(operand.dims)

    def ints(self, index: int, attribute: str = "") -> Ints | None:
        return None if (dims := self.dims(index, attribute)) is None else known(dim.static(dims))

    def axis(self, default: int | None = None, rank: int | None = None) -> int:
        return axes_of([known(self.attrs.get("axis", default))], self.x.rank if rank is None else rank)[0]

    def require_one_result(self) -> None:
        require(not any(name and name in self.needed for name in self.node.output[1:]))

    def agree(self, a: Dim, b: Dim) -> None:
        """The operator fails unless the two sizes are equal."""
        if a != b:
            require(not isinstance(a - b, int))
            self.implied.equal(a, b)


def is_ordinary(u: UOp) -> bool:
    """Whether rules may see it: strings, complex numbers and the types of quantizers stay in NODEs."""
    return u.type.shape is not None and u.type.dtype in ORDINARY


def require(condition: object) -> None:
    """Otherwise the node stays a NODE. That covers invalid nodes too, as in a branch that never runs."""
    if not condition:
        raise Declined


def known(value: T | None) -> T:
    if value is None:
        raise Declined
    return value


def axes_of(axes: Iterable[int], rank: int) -> Ints:
    """Counted from the front."""
    result = tuple(axis + rank if axis < 0 else axis for axis in axes)
    require(all(0 <= axis < rank for axis in result) and len(set(result)) == len(result))
    return result


@lru_cache(maxsize=4096)
def require_broadcastable(*shapes: Shape) -> None:
    for axis in range(1, max(map(len, shapes)) + 1):
        require(len({s[-axis] for s in shapes if axis <= len(s) and isinstance(s[-axis], int)} - {1}) <= 1)


Lifter = Callable[[Call], UOp | Sequence[UOp]]
LIFTERS: dict[str, Lifter] = {}


def lifts(*op_types: str) -> Callable[[Lifter], Lifter]:
    def register(lifter: Lifter) -> Lifter:
        LIFTERS.update(dict.fromkeys(op_types, lifter))
        return lifter

    return register
