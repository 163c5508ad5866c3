"""Build the sizes that are still needed: each once, and read from a tensor where that is shorter."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from shapeopt.emit.writer import Writer
from shapeopt.ir import dim
from shapeopt.ir.args import Sizes, Type
from shapeopt.ir.dim import Atom, Dim, Shape
from shapeopt.ir.graph import Reading
from shapeopt.ir.ops import BOOL, INT64
from shapeopt.ir.steps import Reshape
from shapeopt.ir.uop import UOp

# All that sizes may be built from. Which of them a model needs shows only as it is written.
OPERATORS = {"Shape", "Size", "Gather", "Concat", "Reshape", "Squeeze", "Cast"}
OPERATORS |= {"Add", "Sub", "Mul", "Div", "Min", "Abs", "Equal", "Less", "Where"}


class SizeBuilder:
    """All results are lowered int64 vectors. `find` supplies a size that no tensor offered so far has."""

    def __init__(self, writer: Writer, find: Callable[[Dim], Reading | None]) -> None:
        self.writer, self.arena, self.find = writer, writer.arena, find
        self.readings: dict[Dim, Reading] = {}
        self.shapes: dict[Shape, UOp] = {}
        self.built: dict[Shape, UOp] = {}

    def offer(self, value: UOp) -> None:
        """Allow sizes to be read from `value`."""
        if value.type.shape and value.shape not in self.shapes:
            self.shapes[value.shape] = value
            for axis, size in enumerate(value.shape):
                if not isinstance(size, int):
                    self.readings.setdefault(size, Reading(value, axis))

    def offer_flattened(self, value: UOp, count: Dim) -> None:
        """Allow the `count` of what was reshaped to `value` to be read from it, if one axis has all the elements."""
        axes = [axis for axis, size in enumerate(value.shape) if size != 1]
        if len(axes) == 1 and not isinstance(count, int):
            self.readings.setdefault(count, Reading(value, axes[0]))

    def tensor(self, sizes: Sizes) -> UOp:
        dtype, shape = sizes.type
        assert dtype is not None and shape is not None
        if shape == ():
            result = self._scalar(sizes.values[0])
        elif len(shape) > 1:
            result = self.writer.node(
                "Reshape", (self.vector(sizes.values), self.arena.sizes(shape)), Type(INT64, shape)
            )
        else:
            result = self.vector(sizes.values)
        return result if dtype == INT64 else self.writer.node("Cast", (result,), sizes.type, to=dtype)

    def _scalar(self, size: Dim) -> UOp:
        if (size,) in self.shapes:
            return self.writer.node("Size", (self.shapes[size,],), Type(INT64, ()))
        if size in self.readings and (size,) not in self.built and self.writer.opset < 15:
            value, axis = self.readings[size]
            return self.writer.node("Gather", (self._shape(value), self.arena.sizes([axis], ())), Type(INT64, ()))
        return self.writer.unit_axes(self.vector((size,)), Reshape((1,), ()))

    def vector(self, sizes: Shape) -> UOp:
        if sizes not in self.built:
            self.built[sizes] = self._vector(sizes)
        return self.built[sizes]

    def _vector(self, sizes: Shape) -> UOp:
        if dim.static(sizes) is not None:
            return self.arena.sizes(sizes)
        if sizes in self.shapes:
            return self._shape(self.shapes[sizes])
        runs = self._runs(sizes)
        if len(runs) > 1:
            return self.writer.node("Concat", tuple(map(self.vector, runs)), Type(INT64, (len(sizes),)), axis=0)
        if sizes[0] in self.readings:
            return self._read(*self.readings[sizes[0]], len(sizes))
        return self._compute(sizes[0])

    def _runs(self, sizes: Shape) -> list[Shape]:
        """Constants together, and sizes together that stand side by side in one tensor."""
        runs: list[Shape] = []
        for size in sizes:
            if runs and self._is_one_run((*runs[-1], size)):
                runs[-1] += (size,)
            else:
                runs.append((size,))
        return runs

    def _is_one_run(self, run: Shape) -> bool:
        if isinstance(run[-1], int) or run[0] not in self.readings:
            return dim.static(run) is not None
        value, axis = self.readings[run[0]]
        return value.shape[axis : axis + len(run)] == run and not all((size,) in self.built for size in run)

    def _shape(self, value: UOp) -> UOp:
        return self.writer.node("Shape", (value,), Type(INT64, (value.rank,)))

    def _read(self, value: UOp, axis: int, count: int) -> UOp:
        type = Type(INT64, (count,))
        if self.arena.dialect.opset >= 15:
            return self.writer.node("Shape", (value,), type, start=axis, end=axis + count)
        return self.writer.node("Gather", (self._shape(value), self.arena.sizes(range(axis, axis + count))), type)

    def _binary(self, op_type: str, a: Dim, b: Dim) -> UOp:
        return self.writer.node(op_type, (self.vector((a,)), self.vector((b,))), Type(INT64, (1,)))

    def _compute(self, size: Dim) -> UOp:
        if atom := dim.atom_of(size):
            return self._atom(size, atom)
        for known in self.readings:  # there can be thousands, and to subtract is slow
            if _varying(known) == _varying(size):
                return self._binary("Add", known, size - known)
        *rest, (atoms, c) = dim.terms(size)
        if rest:
            return self._binary("Add" if c > 0 else "Sub", dim.polynomial(rest), dim.polynomial([(atoms, abs(c))]))
        if c != 1:
            return self._binary("Mul", dim.polynomial([(atoms, 1)]), c)
        return self._binary("Mul", dim.polynomial([(atoms[:1], 1)]), dim.polynomial([(atoms[1:], 1)]))

    def _atom(self, size: Dim, atom: Atom) -> UOp:
        if atom.kind in ("symbol", "broadcast") and (reading := self.find(size)):
            return self._read(*reading, 1)
        if atom.kind == "floordiv":
            return self.vector(atom.args[:1]) if atom.args[1] == 1 else self._binary("Div", *atom.args)
        if atom.kind == "broadcast" and self.writer.opset >= 9:
            last, others = self.vector(atom.args[-1:]), self.vector((reduce(dim.broadcast, atom.args[:-1]),))
            is_one = self.writer.node("Equal", (last, self.arena.sizes([1])), Type(BOOL, (1,)))
            return self.writer.node("Where", (is_one, others, last), Type(INT64, (1,)))
        if atom.kind == "broadcast":  # the larger, unless one is 0
            pair = reduce(dim.broadcast, atom.args[:-1]), atom.args[-1]
            return self._binary("Mul", dim.maximum(*pair), reduce(dim.minimum, (*pair, 1)))
        a, b = atom.args
        if self.arena.dialect.opset >= 12:
            return self._binary("Min", a, b)
        type = Type(INT64, (1,))
        if self.arena.dialect.opset >= 9:  # OpenVINO drops an Abs of sizes, even of a negative difference
            is_less = self.writer.node("Less", (self.vector((a,)), self.vector((b,))), Type(BOOL, (1,)))
            return self.writer.node("Where", (is_less, self.vector((a,)), self.vector((b,))), type)
        distance = self.writer.node("Abs", (self._binary("Sub", a, b),), type)
        twice = self.writer.node("Sub", (self._binary("Add", a, b), distance), type)
        return self.writer.node("Div", (twice, self.arena.sizes([2])), type)


def _varying(size: Dim) -> list[object]:
    return [(atoms, c) for atoms, c in dim.terms(size) if atoms]
