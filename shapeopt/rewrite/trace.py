"""What the rules did, and what they declined to do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shapeopt.ir.args import Type
from shapeopt.ir.uop import Origin, UOp


class Site(NamedTuple):
    """A rule at one value. Unlike a firing's number, it stays the same when other firings are left out."""

    rule: str
    tensor: str
    origins: tuple[Origin, ...]


class Firing(NamedTuple):
    rule: str
    origins: tuple[Origin, ...]
    removed: Sequence[UOp]
    added: Sequence[UOp]
    result: Type
    site: Site


class Refusal(NamedTuple):
    rule: str
    origins: tuple[Origin, ...]
    reason: str


@dataclass
class Trace:
    firings: list[Firing] = field(default_factory=list)  # a firing's number is its position, from 1
    refusals: dict[tuple[str, UOp], Refusal] = field(default_factory=dict)
    caps: list[str] = field(default_factory=list)  # the limits on repetition that were reached

    def refuse(self, rule: str, root: UOp, reason: str) -> None:
        self.refusals[rule, root] = Refusal(rule, root.origins, reason)

    def note_cap(self, cap: str) -> None:
        if cap not in self.caps:
            self.caps.append(cap)
