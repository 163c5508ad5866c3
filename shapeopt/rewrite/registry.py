"""The registry of rules: the one source for rewriting, `inspect`, `--skip`, `--exact` and the docs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Concatenate, NamedTuple, TypedDict, TypeVar, Unpack

from shapeopt.ir.graph import Users
from shapeopt.ir.operators import opaque_type
from shapeopt.ir.ops import Op
from shapeopt.ir.tensor import DType
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.choices import Gain
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.target import Target

REWRITTEN = "rewritten"


class Alternative(NamedTuple):
    """A replacement with what its rule knows about it. The first that keeps the promise and pays is the default."""

    proposal: Proposal | Callable[[], Proposal]  # a function is called only if the alternative may be taken
    name: str = REWRITTEN  # in choices files
    keeps_promise: bool = True
    pays: bool = True  # by a guess, which `--tune` does not trust
    gain: Gain | None = None  # if it is known to win on the target, so that `--deploy` may take it


Local = TypeVar("Local", bound=Callable[[UOp], UOp | Alternative | None])
Regional = TypeVar("Regional", bound=Callable[Concatenate[UOp, Users, ...], Iterator[Proposal | Alternative]])


@dataclass(frozen=True)
class Rule:
    name: str
    doc: str
    stage: str
    apply: Callable[..., Any]
    roots: tuple[Op, ...] = ()
    op_types: tuple[str, ...] = ()  # those that it takes of the operators that have no Op of their own
    types: Collection[DType] = ()  # of the root, if not all
    since: int = 0  # the least opset
    exact: bool = True  # it keeps the arithmetic and its order
    keeps_zeros: bool = True  # otherwise the rounding of its neighbours gets into an element that is exactly 0
    outermost: bool = False  # it waits for the root of a tree of one operator
    must_pay: bool = False  # it is kept only if the cost falls
    pays: Callable[[UOp], bool] | None = None  # a guess from the root, as in an Alternative
    target: type[Target] = Target  # it is for this one and its subclasses. Each of its sites is then a choice
    contrib: bool = False  # it needs `--contrib`

    @cached_property
    def is_picky(self) -> bool:
        """Whether it asks more of a root than its Op."""
        return bool(self.op_types or self.types or self.pays)

    @cached_property
    def reads_target(self) -> bool:
        return "target" in inspect.signature(self.apply).parameters

    def takes(self, root: UOp) -> bool:
        if self.op_types and root.op in (Op.NODE, Op.MAP) and opaque_type(root) not in self.op_types:
            return False
        return not self.types or (root.is_typed and root.dtype in self.types)


class Flags(TypedDict, total=False):
    types: Collection[DType]
    since: int
    exact: bool
    keeps_zeros: bool
    outermost: bool
    must_pay: bool
    pays: Callable[[UOp], bool]
    target: type[Target]
    contrib: bool


RULES: dict[str, Rule] = {}


class Stage:
    """Rules that sweep the graph together. A root is an Op, or the ONNX name of an operator that has none."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.local: list[Rule] = []
        self.regional: list[Rule] = []

    def rule(self, *roots: Op | str, **flags: Unpack[Flags]) -> Callable[[Local], Local]:
        """Register a function from a UOp to an equal one, or to None."""
        return lambda apply: self._register(self.local, apply, roots, flags)

    def regional_rule(self, *roots: Op | str, **flags: Unpack[Flags]) -> Callable[[Regional], Regional]:
        """Register a function that sees the users of each value, and the `target` if it has such a parameter.

        It yields proposals, of which the first that is accepted stands, or all its alternatives for one choice.
        """
        return lambda apply: self._register(self.regional, apply, roots, flags)

    def declare(self, name: str, doc: str, **flags: Unpack[Flags]) -> Rule:
        """Register a rule that its owner carries out, because it acts where there is no UOp to match."""
        RULES[name] = Rule(name, doc, self.name, lambda _: None, **flags)
        return RULES[name]

    def _register(self, rules: list[Rule], apply: Any, roots: tuple[Op | str, ...], flags: Flags) -> Any:
        op_types = tuple(root for root in roots if not isinstance(root, Op))
        ops = (*(root for root in roots if isinstance(root, Op)), *((Op.NODE, Op.MAP) if op_types else ()))
        rules.append(Rule(apply.__name__, inspect.getdoc(apply) or "", self.name, apply, ops, op_types, **flags))
        RULES[apply.__name__] = rules[-1]
        return apply
