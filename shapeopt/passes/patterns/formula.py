"""Match a value against a formula, which is written as the one that would build it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from shapeopt.ir.arithmetic import Arithmetic
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp

COMMUTING = frozenset({Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.SUM, Op.AND, Op.OR, Op.XOR, Op.EQUAL})

Bound = dict["Pattern", UOp]


@dataclass(frozen=True, eq=False)
class Pattern(Arithmetic):
    """An operator, a number, or else a variable, which stands for one value wherever it occurs."""

    op: Op | None = None
    operands: Sequence[Pattern] = ()
    attrs: dict[str, Hashable] = field(default_factory=dict)  # any others may have any value
    number: float | None = None

    def apply(self, op: Op, *others: Pattern | float, **attrs: Hashable) -> Pattern:
        return Pattern(op, (self, *(x if isinstance(x, Pattern) else self.constant(x) for x in others)), attrs)

    def constant(self, values: Any) -> Pattern:
        return Pattern(number=values)

    def bindings(self, u: UOp, bound: Bound) -> Iterator[Bound]:
        if self.number is not None:
            yield from [bound] * (u.uniform == self.number)
        elif self.op is None:
            yield from [bound | {self: u}] * (bound.get(self, u) is u)
        elif u.op is self.op and len(u.src) == len(self.operands) and self._has_attrs(u):
            for src in dict.fromkeys((u.src, u.src[::-1]) if u.op in COMMUTING else (u.src,)):
                yield from self._operand_bindings(u, src, bound)

    def _has_attrs(self, u: UOp) -> bool:
        return all(u.attrs.get(name) == value for name, value in self.attrs.items())

    def _operand_bindings(self, u: UOp, src: Sequence[UOp], bound: Bound) -> list[Bound]:
        found = [bound]
        for operand, x in zip(self.operands, src):
            found = [further for each in found for further in operand.bindings(x, each)]
        # A number must not be what gives the result its shape.
        values = [x for operand, x in zip(self.operands, src) if operand.number is None]
        return found if len(values) == len(src) or any(x.shape == u.shape for x in values) else []


_PATTERNS: dict[CodeType, tuple[Pattern, list[Pattern]]] = {}


def matches(u: UOp, formula: Callable[..., Pattern]) -> Iterator[tuple[UOp, ...]]:
    """Each set of values of the parameters at which `formula` is `u`. It may use no variable from outside."""
    assert not formula.__closure__
    if (code := formula.__code__) not in _PATTERNS:
        variables = [Pattern() for _ in range(code.co_argcount)]
        _PATTERNS[code] = formula(*variables), variables
    pattern, variables = _PATTERNS[code]
    return (tuple(map(bound.__getitem__, variables)) for bound in pattern.bindings(u, {}))


def match(u: UOp, formula: Callable[..., Pattern]) -> tuple[UOp, ...] | None:
    return next(matches(u, formula), None)
