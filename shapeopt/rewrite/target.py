"""What the driver asks of a target. Subclasses hold a runtime's numbers, and rules name the class that they are for."""

from __future__ import annotations

from typing import ClassVar, Self

from shapeopt.errors import BadInput
from shapeopt.ir.steps import Dialect
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import cost
from shapeopt.rewrite.ledger import Trade
from shapeopt.rewrite.options import RewriteOptions

TARGETS: dict[str, type[Target]] = {}


class Target:
    name: ClassVar[str]  # a subclass that has one can be asked for by it
    has_contrib: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TARGETS[cls.name] = cls

    def __init__(self, options: RewriteOptions) -> None:
        if options.contrib and not self.has_contrib:
            raise BadInput(
                f"--contrib adds operators that only onnxruntime has, so it cannot go with --target {self.name}"
            )

    @classmethod
    def of(cls, u: UOp) -> Self:
        """The one that `u` is being rewritten for."""
        target = u.arena.memo[Target]
        assert isinstance(target, cls)
        return target

    def dialect(self, opset: int, has_allowzero: bool) -> Dialect:
        """What may be written into a model of this opset, which may or may not have a Reshape with `allowzero`."""
        return Dialect(opset, opset >= 14 and has_allowzero)

    def cost(self, u: UOp) -> float:
        """How long `u` takes, in any unit. It picks among the alternatives of a choice."""
        return cost(u)

    def objection(self, trade: Trade) -> str | None:
        """How a rewrite that is right would break this target's promise, if it would."""
        return None

    def is_worth_timing(self, trade: Trade) -> bool:
        """Whether a portable rewrite can lose on some machine, so that `--tune` may leave it out."""
        return False
