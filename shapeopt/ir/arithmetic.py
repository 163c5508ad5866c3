"""Python's operators on UOps, so that a formula reads as one. A number becomes a constant of the UOp's type."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Self

from shapeopt.ir.ops import Op
from shapeopt.ir.tensor import DType


class Arithmetic:
    """Each builds exactly one operator, with its operands in the order written."""

    __slots__ = ()
    __array_ufunc__ = None  # so that a numpy number on the left does not take the UOp for an array

    def apply(self, op: Op, *others: Self | float, **attrs: Hashable) -> Self:
        raise NotImplementedError

    def constant(self, values: Any) -> Self:
        raise NotImplementedError

    def __add__(self, other: Self | float) -> Self:
        return self.apply(Op.ADD, other)

    def __sub__(self, other: Self | float) -> Self:
        return self.apply(Op.SUB, other)

    def __mul__(self, other: Self | float) -> Self:
        return self.apply(Op.MUL, other)

    def __truediv__(self, other: Self | float) -> Self:
        return self.apply(Op.DIV, other)

    def __rsub__(self, number: float) -> Self:
        return self.constant(number) - self

    def __rtruediv__(self, number: float) -> Self:
        return self.constant(number) / self

    def __pow__(self, other: Self | float, /) -> Self:
        return self.apply(Op.POW, other)

    def __matmul__(self, other: Self) -> Self:
        return self.apply(Op.MATMUL, other)

    def __neg__(self) -> Self:
        return self.apply(Op.NEG)

    def __abs__(self) -> Self:
        return self.apply(Op.ABS)

    def exp(self) -> Self:
        return self.apply(Op.EXP)

    def log(self) -> Self:
        return self.apply(Op.LOG)

    def sqrt(self) -> Self:
        return self.apply(Op.SQRT)

    def relu(self) -> Self:
        return self.apply(Op.RELU)

    def map(self, op_type: str, **attrs: Hashable) -> Self:
        """An elementwise operator that has no Op of its own."""
        return self.apply(Op.MAP, op_type=op_type, **attrs)

    def cast(self, dtype: DType) -> Self:
        return self.apply(Op.CAST, to=dtype)

    def gather(self, indices: Self, axis: int) -> Self:
        return self.apply(Op.GATHER, indices, axis=axis)
