"""Where several spellings compute the same, the first that is preferred stands, unless another has been picked."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shapeopt.ir import dim
from shapeopt.ir.args import Move, Node
from shapeopt.ir.operators import operators
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Origin, UOp
from shapeopt.rewrite.ledger import Trade

UNCHANGED = "unchanged"  # the alternative that every site has


class Pick(NamedTuple):
    key: str
    alternative: str


class Gain(NamedTuple):
    """What an alternative saves against the site as it is, and what it adds to the loaded constants."""

    time: float
    extra_bytes: float = 0

    @staticmethod
    def total(gains: Collection[Gain]) -> Gain:
        return Gain(math.fsum(each.time for each in gains), sum(each.extra_bytes for each in gains))

    def over(self, other: Gain) -> Gain:
        return Gain(self.time - other.time, self.extra_bytes - other.extra_bytes)


NO_GAIN = Gain(0)


class Offer(NamedTuple):
    """An alternative that is right, or that has not been built because nothing would take it."""

    name: str
    trade: Trade | None
    keeps_promise: bool
    pays: bool
    gain: Gain | None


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
    # By alternative, and then by the name of the root: a later sweep may meet the same root as another UOp.
    estimates: dict[str, dict[object, Gain]] = field(default_factory=dict)

    def gain(self, name: str) -> Gain:
        """At all its roots."""
        return Gain.total(self.estimates.get(name, {}).values())

    @property
    def for_deploy(self) -> dict[str, Gain]:
        """The alternatives that are known to beat the default, and by how much."""
        gains = {name: self.gain(name).over(self.gain(self.default)) for name in self.for_clock}
        return {name: gain for name, gain in gains.items() if name in self.estimates and gain.time > 0}


def affordable(gains: Mapping[Pick, Gain], room: float) -> dict[Pick, Gain]:
    """One pick for each site, within `room` bytes: again and again, the step that gains most for each byte."""
    chosen: dict[str, Pick] = {}

    def step(pick: Pick) -> Gain:
        return gains[pick].over(gains[chosen[pick.key]] if pick.key in chosen else NO_GAIN)

    while steps := {pick: each for pick in gains if (each := step(pick)).time > 0 and each.extra_bytes <= room}:
        pick = max(steps, key=lambda pick: steps[pick].time / max(steps[pick].extra_bytes, 1))
        chosen[pick.key] = pick
        room -= steps[pick].extra_bytes
    return {pick: gains[pick] for pick in chosen.values()}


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
        self.picks = dict(picks)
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
        for offer in offers:
            if offer.gain:
                choice.estimates.setdefault(offer.name, {})[root.name or root] = offer.gain
        replaced = (u for offer in offers if offer.trade for u in offer.trade.dead if not u.is_constant)
        choice.origins |= dict.fromkeys(origin for u in (root, *replaced) for origin in u.origins)
        if root not in choice.roots:
            choice.roots.append(root)
        return trades[picked]
