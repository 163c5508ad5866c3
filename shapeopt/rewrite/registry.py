"""The registry of rules: the one source for rewriting, `inspect`, `--skip`, `--exact` and the docs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from shapeopt.ir.graph import Users
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp

Proposal = dict[UOp, UOp]
Local = Callable[[UOp], UOp | None]
Regional = Callable[[UOp, Users], Iterator[Proposal]]
Apply = TypeVar("Apply", Local, Regional)


@dataclass(frozen=True)
class Rule(Generic[Apply]):
    name: str
    doc: str
    stage: str
    roots: tuple[Op, ...]
    apply: Apply
    exact: bool  # it keeps the arithmetic and its order
    must_pay: bool  # it is kept only if the cost falls
    outermost: bool  # it waits for the root of a tree of one operator


RULES: dict[str, Rule[Local] | Rule[Regional]] = {}


class Stage:
    """Rules that sweep the graph together."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.local: list[Rule[Local]] = []
        self.regional: list[Rule[Regional]] = []

    def rule(
        self, *roots: Op, exact: bool = True, must_pay: bool = False, outermost: bool = False
    ) -> Callable[[Local], Local]:
        """Register a function from a UOp to an equal one, or to None."""
        return lambda apply: self._register(self.local, apply, roots, exact, must_pay, outermost)

    def regional_rule(self, *roots: Op, exact: bool = True, must_pay: bool = True) -> Callable[[Regional], Regional]:
        """Register a function that proposes to replace several UOps at once. The first that is accepted stands."""
        return lambda apply: self._register(self.regional, apply, roots, exact, must_pay, False)

    def declare(self, name: str, doc: str) -> Rule[Local]:
        """Register a rule that its owner carries out, because it acts before there is a UOp to match."""
        rule: Rule[Local] = Rule(name, doc, self.name, (), lambda _: None, True, False, False)
        RULES[name] = rule
        return rule

    def _register(self, rules: list[Rule[Apply]], apply: Apply, roots: tuple[Op, ...], *flags: bool) -> Apply:
        rule = Rule(apply.__name__, inspect.getdoc(apply) or "", self.name, roots, apply, *flags)
        rules.append(rule)
        RULES[rule.name] = rule
        return apply
