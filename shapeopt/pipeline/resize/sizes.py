"""The sizes that depend on the axes which change, and what the nodes ask of them."""

from __future__ import annotations

from collections.abc import Mapping

from shapeopt.formats.lift.call import Call
from shapeopt.ir import dim
from shapeopt.ir.dim import Dim, Symbol
from shapeopt.ir.uop import UOp

LARGEST_STEP = 1024


class Baked(Exception):
    """A node is made for the old size, or may be."""

    def __init__(self, call: Call, reason: str) -> None:
        node = call.node
        which = repr(node.origin.name) if node.origin.name else f"that makes {node.output[0]!r}"
        super().__init__(f"the {node.op_type} node {which} {reason}")
        self.op_type = node.op_type


class Misfit(Baked):
    """The node cannot run at another size."""


class Sizes:
    """Symbols go by their serials."""

    def __init__(self) -> None:
        self.inputs: dict[int, int] = {}  # the old size of each input axis that changes
        self.seen: dict[Dim, Call] = {}  # the sizes that vary, and the first node that has each
        self._old: dict[int, int] = {}
        self._formulas: dict[int, Dim] = {}
        self._zeros: dict[Dim, Baked] = {}  # the conditions: each is 0 at the old size, and must be at the new one

    def add_input(self, size: Dim, old: int) -> int:
        (symbol,) = dim.symbols(size)
        self.inputs[symbol.serial] = self._old[symbol.serial] = old
        return symbol.serial

    def add(self, size: Dim, old: int, formula: Dim | None) -> None:
        """`size` is a symbol that a node's result has. Without a formula it is known only at the old size."""
        (symbol,) = dim.symbols(size)
        self._old[symbol.serial] = old
        if formula is not None:
            self._formulas[symbol.serial] = _at(formula, self._formulas)

    def varies(self, size: Dim) -> bool:
        return any(symbol.serial in self._old for symbol in dim.symbols(size))

    def varying_axes(self, u: UOp) -> list[int]:
        return [axis for axis, size in enumerate(u.type.shape or ()) if self.varies(size)]

    def roots(self, size: Dim) -> set[int]:
        """The symbols that it is a formula of."""
        return {symbol.serial for symbol in dim.symbols(_at(size, self._formulas))}

    def has_formula(self, size: Dim) -> bool:
        """Whether it is known how it follows from the input axes that change."""
        return self.roots(size) & self._old.keys() <= self.inputs.keys()

    def old(self, size: Dim) -> Dim:
        return _at(size, self._old)

    def require(self, call: Call, a: Dim, b: Dim, reason: str) -> None:
        """The node fails unless the two are equal."""
        if (zero := _at(a - b, self._formulas)) != 0:
            self._zeros.setdefault(zero, Baked(call, reason))

    def assume(self, call: Call, a: Dim, b: Dim, reason: str) -> None:
        """Unless the two are equal the node runs but may be wrong, so it must be possible to rule that out."""
        if len(self.roots(a - b)) > 1 or not self.has_formula(a - b):
            raise Baked(call, reason)
        self.require(call, a, b, reason)

    def join(self, call: Call, a: Dim, b: Dim) -> None:
        """The node fails unless the two are equal, and either may be fixed."""
        for varying, other in ((a, b), (b, a)):
            if self.varies(varying) and isinstance(other, int):
                names = [x.name for x in call.inputs if x.name and x.dims is None and not self.varying_axes(x)]
                raise Misfit(call, f"needs a size of {other}" + "".join(f", to fit {name!r}" for name in names[:1]))
        if self.varies(a) and self.varies(b):
            self.require(call, a, b, "would get sizes that do not fit each other")

    def broken(self, new: Mapping[int, int]) -> Baked | None:
        """The first node that is known to fail or to be in doubt at these input sizes."""
        for size, call in self.seen.items():
            if dim.at_most(_at(_at(size, self._formulas), new), 0) and self.old(size) != 0:
                return Baked(call, "would have an empty result")
        return next((fault for zero, fault in self._zeros.items() if isinstance(n := _at(zero, new), int) and n), None)

    def step(self, serial: int) -> int:
        """The least amount by which an input axis can change, any number of times. Raises Baked if there is none."""
        own = {zero: fault for zero, fault in self._zeros.items() if self.roots(zero) == {serial}}
        old, times = self.inputs[serial], dim.symbol(Symbol(-1, "times"))

        def fault(step: int) -> Baked | None:
            sizes = (old + step, old + times * step)  # a number is much quicker to try than the proof
            return next((own[zero] for size in sizes for zero in own if _at(zero, {serial: size}) != 0), None)

        step = 1
        while found := fault(step):
            if (step := step + 1) > LARGEST_STEP:
                raise found
        return step


def _at(size: Dim, values: Mapping[int, Dim]) -> Dim:
    return dim.substitute(size, lambda symbol: values.get(symbol.serial, dim.symbol(symbol)))
