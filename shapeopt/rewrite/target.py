"""What the driver asks of a target. Subclasses hold a runtime's numbers, and rules name the class that they are for."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import ClassVar, NamedTuple

from shapeopt.errors import BadInput
from shapeopt.ir.ops import Op
from shapeopt.ir.steps import Dialect
from shapeopt.rewrite.ledger import Trade
from shapeopt.rewrite.options import RewriteOptions

TARGETS: dict[str, type[Target]] = {}


class Limit(NamedTuple):
    """A way in which a rewrite that is right does harm where the model goes next."""

    runtime: str  # with the version in which that was seen or read
    reason: str
    ops: Collection[Op]  # only a rewrite that makes one of these can hit it
    is_hit: Callable[[Trade], bool]


class Target:
    name: ClassVar[str]  # a subclass that has one can be asked for by it
    has_contrib: ClassVar[bool] = False
    limits: tuple[Limit, ...] = ()  # those that its promise covers

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TARGETS[cls.name] = cls

    def __init__(self, options: RewriteOptions) -> None:
        if options.contrib and not self.has_contrib:
            raise BadInput(
                f"--contrib adds operators that only onnxruntime has, so it cannot go with --target {self.name}"
            )

    def dialect(self, opset: int, has_allowzero: bool) -> Dialect:
        """What may be written into a model of this opset, which may or may not have a Reshape with `allowzero`."""
        return Dialect(opset, opset >= 14 and has_allowzero)

    def objection(self, trade: Trade) -> str | None:
        """How a rewrite that is right would break this target's promise, if it would."""
        made = {u.op for u in (*trade.born, *trade.proposal.values())}
        return next((each.reason for each in self.limits if not made.isdisjoint(each.ops) and each.is_hit(trade)), None)

    def is_worth_timing(self, trade: Trade) -> bool:
        """Whether a portable rewrite can lose on some machine, so that `--tune` may leave it out."""
        return False
