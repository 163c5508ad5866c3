"""What a model's operators imply about its sizes: if it runs at all, these hold."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

from shapeopt.ir import dim
from shapeopt.ir.dim import Dim, Shape, Symbol


@dataclass
class Learned:
    """What holds in one graph and in its bodies, by the symbols' serials."""

    lows: ChainMap[int, int] = field(default_factory=ChainMap)
    values: ChainMap[int, Dim] = field(default_factory=ChainMap)
    one_with: ChainMap[int, frozenset[int]] = field(default_factory=ChainMap)
    branches: dict[Hashable, Learned] = field(default_factory=dict)

    def new_child(self) -> Learned:
        return Learned(self.lows.new_child(), self.values.new_child(), self.one_with.new_child())


class ImpliedSizes:
    """Hands out symbols and collects what is learned about them.

    Nothing that was handed out ever changes: lift starts over when `learned` is set, and gets better symbols.
    """

    def __init__(self) -> None:
        self._symbols: dict[Hashable, Symbol] = {}
        self._names: Counter[str] = Counter()
        self._here = Learned()
        self.start_over()

    def start_over(self) -> None:
        self.learned = False
        self.listening = True  # off inside a loop, whose sizes are only supposed
        self.now = 0  # 0 for the graph's inputs, then one more for each node
        self._born: dict[int, int] = {}
        self._exact: dict[Dim, tuple[Dim, Dim]] = {}  # quotients that leave no remainder, with their operands

    def size(self, key: Hashable, name: str, typical: int = 128) -> Dim:
        """The best description of the unknown size that `key` names."""
        if (symbol := self._symbols.get(key)) is None:
            self._names[name] += 1
            unique = name if self._names[name] == 1 else f"{name}.{self._names[name]}"
            symbol = self._symbols[key] = Symbol(len(self._symbols), unique, typical=typical)
        self._born[symbol.serial] = self.now
        return self.resolved(dim.symbol(symbol))

    def resolved(self, size: Dim) -> Dim:
        """Definitions build on one another, so each is worked out once, and used only while it stays short."""

        @cache
        def best(symbol: Symbol) -> Dim:
            value = self._here.values.get(symbol.serial)
            if value is not None and all(s.serial in self._born for s in dim.symbols(value)):
                value = dim.substitute(value, best)
                if not dim.is_tangled(value):
                    return value
            low, one_with = self._here.lows.get(symbol.serial, 0), self._here.one_with.get(symbol.serial, frozenset())
            return dim.symbol(symbol._replace(low=low, one_with=one_with))

        return dim.substitute(size, best)

    @contextmanager
    def in_branch(self, key: Hashable) -> Iterator[None]:
        """A branch may never run, so what its operators imply holds only inside it."""
        outer, exact = self._here, self._exact
        self._here = outer.branches.setdefault(key, outer.new_child())
        self._exact = exact.copy()
        try:
            yield
        finally:
            self._here, self._exact = outer, exact

    def _note_learning(self) -> None:
        """The branches learn anew, or a definition of theirs could close a cycle with this graph's."""
        self.learned = True
        self._here.branches.clear()

    def is_zero_only_with(self, size: Dim, shape: Shape) -> bool:
        """Whether a tensor of `shape` is empty whenever `size` is 0."""
        if dim.at_most(1, size) or size in shape or dim.divide(dim.product(shape), size) is not None:
            return True
        before = self._here, self.learned, self.listening
        self._here, self.listening = self._here.new_child(), True
        for length in shape:
            self.at_least(length, 1)
        size = self.resolved(size)
        self._here, self.learned, self.listening = before
        return dim.at_most(1, size)

    def known_before(self, size: Dim, time: int) -> bool:
        return all(self._born[s.serial] < time for s in dim.symbols(size))

    def quotient(self, a: Dim, b: Dim, called: Dim | None = None) -> Dim:
        """`a / b`, where the model fails unless `b` divides `a`. It may have a symbol already."""
        size = a // b if called is None else called
        if self.listening and dim.atom_of(size) and size * b != a:
            self._exact[size] = dim.cancel(a, b)
        return size

    def equal(self, a: Dim, b: Dim) -> None:
        if a == b or not self.listening:
            return
        for side, other in ((a, b), (b, a)):
            if side in self._exact and other not in self._exact:
                dividend, divisor = self._exact[side]
                self.equal(dividend, other * divisor)
            if (
                other == 1
                and (atom := dim.atom_of(side))
                and atom.kind == "floordiv"
                and dim.is_broadcast_of(*atom.args)
            ):
                self._never_widened(*atom.args)
        difference = self.resolved(a - b)
        if not isinstance(difference, int):
            self._solve(dim.cancel(difference, dim.terms(difference)[0][1])[0])

    def _never_widened(self, wide: Dim, size: Dim) -> None:
        """`size` is all that it broadcasts to, so where it is 1, so are the others."""
        own, whole = dim.atom_of(size), dim.atom_of(wide)
        if own and own.symbol and whole:
            known = self._here.one_with.get(own.symbol.serial, frozenset())
            others = {atom.symbol.serial for atom in map(dim.atom_of, whole.args) if atom and atom.symbol}
            if not others <= known:
                self._here.one_with[own.symbol.serial] = known | others
                self._note_learning()

    def _solve(self, zero: Dim) -> None:
        """Define the newest symbol that stands alone in `zero == 0` by those that exist before it."""
        alone = [(atoms[0].symbol, c) for atoms, c in dim.terms(zero) if len(atoms) == 1 and atoms[0].symbol]
        for symbol, c in sorted(alone, key=lambda pair: (self._born[pair[0].serial], pair[0].serial), reverse=True):
            value = dim.symbol(symbol) - c * zero
            defined = abs(c) == 1 and symbol not in dim.symbols(value) and symbol.serial not in self._here.values
            if defined and dim.at_most(0, value) and self.known_before(value, self._born[symbol.serial] + 1):
                self._here.values[symbol.serial] = value
                self._note_learning()
                self.at_least(value, symbol.low)
                return

    def at_least(self, size: Dim, bound: int) -> None:
        if dim.low(size) >= bound or not self.listening:
            return
        varying = [term for term in dim.terms(size) if term[0]]
        if len(varying) != 1 or varying[0][1] < 0:
            return
        atoms, c = varying[0]
        bound = -((dim.low(size - dim.polynomial(varying)) - bound) // c)
        if bound > 0:
            for atom in atoms:
                self._atom_at_least(atom, bound if len(atoms) == 1 else 1)

    def _atom_at_least(self, atom: dim.Atom, bound: int) -> None:
        if atom.symbol and bound > self._here.lows.get(atom.symbol.serial, 0):
            self._here.lows[atom.symbol.serial] = bound
            self._note_learning()
        elif atom.kind == "floordiv":
            self.at_least(atom.args[0], bound * max(dim.low(atom.args[1]), 1))
        else:
            for arg in atom.args:
                self.at_least(arg, bound if atom.kind == "min" else 1)
