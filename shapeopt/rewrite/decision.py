"""The one way in which a rewrite is decided: is it right, does the target's promise allow it, and is it preferred."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from shapeopt.ir.operators import INTRODUCED
from shapeopt.ir.uop import Declined, UOp
from shapeopt.rewrite.choices import NO_GAIN, Chooser, Offer, key_of
from shapeopt.rewrite.context import Context
from shapeopt.rewrite.growth import Growth
from shapeopt.rewrite.ledger import Proposal, Trade
from shapeopt.rewrite.registry import Alternative, Rule
from shapeopt.rewrite.rounding.sensitivity import Sensitivity
from shapeopt.rewrite.rounding.sums import distributes_infinity, lengthens_sum
from shapeopt.rewrite.stages import tile
from shapeopt.rewrite.target import Target
from shapeopt.rewrite.trace import Site, Trace


class Surroundings(NamedTuple):
    """What is known of the graph around the root of a rewrite."""

    weigh: Callable[[Proposal], Trade | None]  # None if the proposal cannot be made now
    needs: Sensitivity
    analysed: UOp  # the root as `needs` knows it: a sweep may have rebuilt it since


class Decider:
    def __init__(self, context: Context, trace: Trace) -> None:
        self._context, self._trace = context, trace
        self.chooser, self.growth = Chooser(context.picks or {}), Growth(context.growth)

    def decide(
        self, rule: Rule, site: Site, root: UOp, alternatives: Sequence[Alternative], around: Surroundings
    ) -> Trade | None:
        """The trade to make, if any."""
        if self._is_barred(site):
            return None
        if self._context.deploys and rule.stage != tile.name and (free := _free_winner(alternatives)):
            self.chooser.picks.setdefault(key_of(rule.name, root), free.name)
        offers: list[Offer] = []
        for alternative in alternatives:
            try:
                offers += filter(None, [self._offer(rule, root, alternative, around)])
            except Declined as reason:
                self._trace.refuse(rule.name, root, str(reason))
        if not offers:
            return None
        if not self._is_choice(rule, offers):
            trade = offers[0].trade
        elif trade := self.chooser.pick(rule.name, root, offers):
            self._trace.refusals.pop((rule.name, root), None)
        if trade:
            self.growth.spend(rule.name, trade, self.growth.of(trade))
        return trade

    def _is_barred(self, site: Site) -> bool:
        """Whether bisection or backing off rules out a rewrite here."""
        most, left_out = self._context.firings, self._context.left_out
        return (most is not None and len(self._trace.firings) >= most) or (bool(left_out) and site in left_out)

    def _is_choice(self, rule: Rule, offers: Sequence[Offer]) -> bool:
        """Whether the clock may have a say. Otherwise the rewrite is good on every machine, and is simply made."""
        (_, trade, keeps_promise, pays, _), *others = offers
        is_plain = rule.target is Target and keeps_promise and pays and not others
        return not (is_plain and trade) or self._context.target.is_worth_timing(trade)

    def _offer(self, rule: Rule, root: UOp, alternative: Alternative, around: Surroundings) -> Offer | None:
        proposal, name, keeps_promise, pays, gain = alternative
        if not pays and self._context.picks is None:
            return None
        if callable(proposal):
            is_wanted = (keeps_promise and pays) or self.chooser.picks.get(key_of(rule.name, root)) == name
            if not is_wanted or (rule.stage == tile.name and not self._context.tiles):
                return Offer(name, None, keeps_promise, pays, gain)
            proposal = proposal()
        if not (trade := around.weigh(proposal)):
            return None
        if reason := self._excess(rule, trade) or (keeps_promise and _repeated_work(trade)):
            raise Declined(reason)
        if rule.must_pay and trade.saving <= 0:
            return None
        if reason := _rounding_fault(rule, root, trade, around):
            raise Declined(reason)
        withheld = f"only {'--deploy or ' * bool(gain)}--tune may pick it"
        if objection := self._context.target.objection(trade) if keeps_promise else withheld:
            self._trace.refuse(rule.name, root, objection)
        return Offer(name, trade, not objection, pays, gain)

    def _excess(self, rule: Rule, trade: Trade) -> str | None:
        """How `trade` goes beyond what the model can hold, or what the options allow."""
        context = self._context
        if not self.growth.allows(rule.name, growth := self.growth.of(trade)):
            return f"the file would grow by {growth:,} bytes"
        if trade.changes_type:
            return "the replacement has another type"
        if late := next((u for u in trade.born if u.arena.dialect.opset < INTRODUCED.get(u.op, 0)), None):
            return f"the model's opset has no {late.op}"
        if trade.adds_hazards:
            return "the result cannot be written safely for every size"
        if context.forbidden and (added := context.forbidden & trade.new_operators):
            return f"{min(added)} is forbidden"
        if not context.may_read_sizes and trade.new_sizes:
            return "it needs a size, and an operator that builds sizes is forbidden"
        if context.rank is not None and trade.new_rank > context.rank:
            return f"it needs rank {trade.new_rank}"
        return None


def _free_winner(alternatives: Sequence[Alternative]) -> Alternative | None:
    """The one that gains most, if it needs no room. Those that do must be weighed against all other sites."""
    known = ((each.gain, each) for each in alternatives if each.gain and each.pays)
    gain, best = max(known, key=lambda pair: pair[0].time, default=(NO_GAIN, None))
    return best if best and not best.keeps_promise and gain.time > 0 >= gain.extra_bytes else None


def _repeated_work(trade: Trade) -> str | None:
    return "an inner value is used elsewhere" if trade.bypassed and trade.saving < 0 else None


def _rounding_fault(rule: Rule, root: UOp, trade: Trade, around: Surroundings) -> str | None:
    if lengthens_sum(trade):
        return "it would add up more terms in a row"
    if not rule.exact and distributes_infinity(trade):
        return "its weights are not all finite"
    if not rule.keeps_zeros and around.needs[around.analysed]:
        return "it may be exactly 0, and an operator after it would magnify one rounding"
    return around.needs.objection([around.analysed if u is root else u for u in trade.proposal], trade, rule.exact)
