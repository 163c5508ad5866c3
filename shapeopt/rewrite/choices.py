"""Where several spellings compute the same, the first that is preferred stands, unless the clock has picked another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shapeopt.ir import dim
from shapeopt.ir.args import Move, Node
from shapeopt.ir.operators import operators
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Origin, UOp
from shapeopt.rewrite.ledger import Trade

UNCHANGED = "unchanged"  # the alternative that every site has


class Offer(NamedTuple):
    """An alternative that is right, or that has not been built because nothing would take it."""

    name: str
    trade: Trade | None
    keeps_promise: bool
    pays: bool


@dataclass
class Choice:
    """All the sites that have one key."""

    rule: str
    default: str
    picked: str
    alternatives: list[str] = field(default_factory=list)
    for_clock: list[str] = field(default_factory=list)  # those of them that should gain, but would break the promise
    roots: list[UOp] = field(default_factory=list)
    origins: dict[Origin, None] = field(default_factory=dict)  # of the nodes that its alternatives replace


def key_of(rule: str, root: UOp) -> str:
    """The same for sites that take the same time, such as those of repeated layers."""

    def type_of(u: UOp) -> str:
        return f"{u.dtype}{[dim.typical(size) for size in u.shape]}" if u.is_typed else "?"

    operands = ", ".join(type_of(x) for x in root.src if x.op is not Op.ABSENT)
    attributes: object = (
        root.arg.given if isinstance(root.arg, Node) else {} if isinstance(root.arg, Move) else root.arg
    )
    return f"{rule}: {'+'.join(operators(root))}({operands}) -> {type_of(root)}" + f"; {attributes}" * bool(attributes)


class Chooser:
    def __init__(self, picks: Mapping[str, str]) -> None:
        self.picks = picks
        self.choices: dict[str, Choice] = {}

    def pick(self, rule: str, root: UOp, offers: Sequence[Offer]) -> Trade | None:
        key, trades = key_of(rule, root), {UNCHANGED: None} | {offer.name: offer.trade for offer in offers}
        default = next((offer.name for offer in offers if offer.keeps_promise and offer.pays), UNCHANGED)
        picked = asked if (asked := self.picks.get(key)) in trades else default
        choice = self.choices.setdefault(key, Choice(rule, default, picked))
        if picked == asked:  # its other roots may not offer that
            choice.picked = picked
        choice.alternatives += [name for name in trades if name not in choice.alternatives]
        for_clock = (offer.name for offer in offers if offer.pays and not offer.keeps_promise)
        choice.for_clock += [name for name in for_clock if name not in choice.for_clock]
        replaced = (u for offer in offers if offer.trade for u in offer.trade.dead if not u.is_constant)
        choice.origins |= dict.fromkeys(origin for u in (root, *replaced) for origin in u.origins)
        if root not in choice.roots:
            choice.roots.append(root)
        return trades[picked]
