"""Index arithmetic. A variable is a symbol like a size, so an index is a Dim and equal ones are one object."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from shapeopt.ir import dim
from shapeopt.ir.dim import Dim, Shape, Symbol, at_most
from shapeopt.ir.view import strides_of
from shapeopt.schedule.kernel import Guard, Let, Lookup, Range, Statement

Index = tuple[Dim, ...]


def ravel(index: Sequence[Dim], shape: Shape) -> Dim:
    return dim.total(i * stride for i, stride in zip(index, strides_of(shape)))


class Variables:
    """The variables of one kernel. Their definitions are appended to `statements`."""

    def __init__(self, statements: list[Statement]) -> None:
        self.lengths: dict[Symbol, Dim] = {}  # where a variable is evaluated, it lies below its length
        self._statements = statements
        self._counts: Counter[str] = Counter()
        self._named: dict[tuple[Dim, Dim], Dim] = {}

    def _new(self, letter: str, length: Dim) -> Dim:
        symbol = Symbol(-1 - len(self.lengths), f"{letter}{self._counts[letter]}")  # sizes have the other serials
        self._counts[letter] += 1
        self.lengths[symbol] = length
        return dim.symbol(symbol)

    def ranges(self, letter: str, lengths: Iterable[Dim]) -> tuple[Index, tuple[Range, ...]]:
        """An index that walks these lengths, and its ranges: a length of 1 needs none."""
        ranges = [Range(0 if length == 1 else self._new(letter, length), length) for length in lengths]
        return tuple(r.variable for r in ranges), tuple(r for r in ranges if r.length != 1)

    def let(self, value: Dim, length: Dim) -> Dim:
        if isinstance(value, int):
            return value
        if (value, length) not in self._named:
            variable = self._named[value, length] = self._new("t", length)
            self._statements.append(Let(variable, value))
        return self._named[value, length]

    def lookup(self, position: Statement, size: Dim) -> Dim:
        variable = self._new("t", size)
        self._statements.append(Lookup(variable, position, size))
        return variable

    def guards(self, index: Iterable[Dim], shape: Iterable[Dim]) -> tuple[Guard, ...]:
        """What has to be checked before `index` is used on `shape`."""
        return tuple(Guard(i, size) for i, size in zip(index, shape) if not self._fits(i, size))

    def divmod(self, index: Dim, size: Dim) -> tuple[Dim, Dim]:
        """Terms that step over whole rows go to the quotient; only what may carry is really divided."""
        whole, rest = dim.long_division(index, size)
        if self._fits(rest, size):
            return whole, rest
        if not at_most(0, rest):
            whole, rest = 0, index
        last = self._extreme(rest, 1)
        carry = self.let(rest // size, dim.maximum(last, 0) // size + 1)
        return whole + carry, rest - carry * size

    def unravel(self, address: Dim, shape: Shape) -> Index:
        index: list[Dim] = [0] * len(shape)
        moving = [axis for axis, size in enumerate(shape) if size != 1]
        for axis in reversed(moving):
            address, index[axis] = (0, address) if axis == moving[0] else self.divmod(address, shape[axis])
        return tuple(index)

    def _fits(self, index: Dim, size: Dim) -> bool:
        return at_most(0, self._extreme(index, -1)) and at_most(self._extreme(index, 1), size - 1)

    def _extreme(self, index: Dim, sign: int) -> Dim:
        """A bound from above or, for a `sign` of -1, from below: each variable is at one of its ends."""

        def bound(atom: dim.Atom, c: int) -> Dim:
            if atom.symbol is None or atom.symbol not in self.lengths:
                return dim.polynomial([((atom,), 1)])
            return self.lengths[atom.symbol] - 1 if c * sign > 0 else 0

        return dim.total(c * dim.product(bound(atom, c) for atom in atoms) for atoms, c in dim.terms(index))
