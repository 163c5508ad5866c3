"""The registry of rules: the one source for rewriting, `inspect`, `--skip`, `--exact` and the docs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar, Unpack

from shapeopt.ir.graph import Users
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.target import Target


class Alternative(NamedTuple):
    """One of the spellings that a rule offers for a site."""

    name: str
    propose: Callable[[], Proposal]
    keeps_promise: bool = True  # otherwise only the clock picks it
    is_measured: bool = False  # it is known to win here, for a reason that the target's cost does not see


Local = Callable[[UOp], UOp | None]
Regional = Callable[[UOp, Users], Iterator[Proposal]]
Offering = Callable[[UOp, Users], Iterator[Alternative]]
Apply = TypeVar("Apply", Local, Regional, Offering)


@dataclass(frozen=True)
class Rule(Generic[Apply]):
    name: str
    doc: str
    stage: str
    roots: tuple[Op, ...]
    apply: Apply
    exact: bool = True  # it keeps the arithmetic and its order
    must_pay: bool = False  # it is kept only if the cost falls
    outermost: bool = False  # it waits for the root of a tree of one operator
    target: type[Target] = Target  # it is for this one and its subclasses. Each of its sites is then a choice
    contrib: bool = False  # it needs `--contrib`
    keeps_promise: bool = True  # otherwise only the clock picks it
    keeps_zeros: bool = True  # otherwise the rounding of its neighbours gets into an element that is exactly 0
    uncovers: bool = False  # earlier stages may find more to do in what it writes
    has_alternatives: bool = False


class Flags(TypedDict, total=False):
    exact: bool
    must_pay: bool
    outermost: bool
    target: type[Target]
    contrib: bool
    keeps_promise: bool
    keeps_zeros: bool
    uncovers: bool


RULES: dict[str, Rule[Any]] = {}


class Stage:
    """Rules that sweep the graph together."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.local: list[Rule[Any]] = []
        self.regional: list[Rule[Any]] = []

    def rule(self, *roots: Op, **flags: Unpack[Flags]) -> Callable[[Local], Local]:
        """Register a function from a UOp to an equal one, or to None."""
        return lambda apply: self._register(self.local, apply, roots, **flags)

    def regional_rule(self, *roots: Op, **flags: Unpack[Flags]) -> Callable[[Regional], Regional]:
        """Register a function that proposes to replace several UOps at once. The first that is accepted stands."""
        flags.setdefault("must_pay", True)
        return lambda apply: self._register(self.regional, apply, roots, **flags)

    def choice(self, *roots: Op, **flags: Unpack[Flags]) -> Callable[[Offering], Offering]:
        """Register a function that offers all its alternatives for a site, so that the chooser can pick."""
        return lambda apply: self._register(self.regional, apply, roots, has_alternatives=True, **flags)

    def declare(self, name: str, doc: str, **flags: Unpack[Flags]) -> Rule[Local]:
        """Register a rule that its owner carries out, because it acts where there is no UOp to match."""
        rule: Rule[Local] = Rule(name, doc, self.name, (), lambda _: None, **flags)
        RULES[name] = rule
        return rule

    def _register(self, rules: list[Rule[Any]], apply: Apply, roots: tuple[Op, ...], **flags: Any) -> Apply:
        rule = Rule(apply.__name__, inspect.getdoc(apply) or "", self.name, roots, apply, **flags)
        rules.append(rule)
        RULES[rule.name] = rule
        return apply
