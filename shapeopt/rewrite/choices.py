"""Where several spellings compute the same, one chooser picks among them."""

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
from shapeopt.rewrite.target import Target

UNCHANGED = "unchanged"  # the alternative that every site has
REWRITTEN = "rewritten"  # the other one, of a rule that names none


class Offer(NamedTuple):
    """An alternative that the driver would accept. One that breaks the promise is built only once it is picked."""

    name: str
    trade: Trade | None
    keeps_promise: bool
    is_measured: bool


@dataclass
class Choice:
    """All the sites that have one key."""

    rule: str
    default: str
    picked: str
    alternatives: list[str] = field(default_factory=list)
    for_clock: list[str] = field(default_factory=list)  # those of them that only `--tune` may pick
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
    def __init__(self, target: Target, picks: Mapping[str, str] | None) -> None:
        """`picks` names an alternative for some keys. The others are picked by cost, and keep the promise.

        It is None where the clock has no say.
        """
        self._target, self.picks, self.is_tuning = target, picks or {}, picks is not None
        self.is_in_doubt = False  # the rule that is being applied has gone on against its own guess
        self.choices: dict[str, Choice] = {}

    def pick(self, key: str, rule: str, root: UOp, offers: Sequence[Offer]) -> Trade | None:
        trades = {UNCHANGED: None} | {offer.name: offer.trade for offer in offers}
        default = self._cheapest(offers)
        picked = asked if (asked := self.picks.get(key)) in trades else default
        choice = self.choices.setdefault(key, Choice(rule, default, picked))
        if picked == asked:  # its other roots may not offer that
            choice.picked = picked
        choice.alternatives += [name for name in trades if name not in choice.alternatives]
        choice.for_clock += [o.name for o in offers if not o.keeps_promise and o.name not in choice.for_clock]
        replaced = (u for offer in offers if offer.trade for u in offer.trade.dead if not u.is_constant)
        choice.origins |= dict.fromkeys(origin for u in (root, *replaced) for origin in u.origins)
        if root not in choice.roots:
            choice.roots.append(root)
        return trades[picked]

    def _cheapest(self, offers: Sequence[Offer]) -> str:
        savings = {UNCHANGED: 0.0}
        for name, trade, keeps_promise, is_measured in offers:
            if trade and keeps_promise:
                if is_measured:
                    return name
                savings[name] = sum(map(self._target.cost, trade.dead)) - sum(map(self._target.cost, trade.born))
        return max(savings, key=savings.__getitem__)


def may_pay(u: UOp, guess: bool) -> bool:
    """Whether a rule should go on at `u`, given its `guess` from fitted numbers at whether it gains there.

    The guess only sets the default: under `--tune` the rule goes on anyway, and what it offers is left to the clock.
    """
    chooser: Chooser = u.arena.memo[Chooser]
    chooser.is_in_doubt |= not guess
    return guess or chooser.is_tuning
