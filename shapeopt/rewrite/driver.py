"""The rewrite driver: it sweeps, weighs each replacement, numbers those it accepts and records the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from shapeopt.ir.args import Node
from shapeopt.ir.graph import Graph, Users, toposort, with_bodies
from shapeopt.ir.ops import LEAVES, Op
from shapeopt.ir.uop import Arena, Declined, Origin, UOp
from shapeopt.rewrite.choices import REWRITTEN, Chooser, Offer, key_of
from shapeopt.rewrite.growth import Growth
from shapeopt.rewrite.ledger import Ledger, Proposal, Trade
from shapeopt.rewrite.registry import Alternative, Local, Rule, Stage
from shapeopt.rewrite.rounding.magnifiers import Need
from shapeopt.rewrite.rounding.sensitivity import Sensitivity
from shapeopt.rewrite.rounding.sums import distributes_infinity, lengthens_sum
from shapeopt.rewrite.target import Target
from shapeopt.rewrite.trace import Firing, Refusal, Site, Trace

MOST_SWEEPS = 64
MOST_ORIGINS = 64  # that one UOp remembers, so that long chains stay linear

RulesByRoot = dict[Op, list[Rule[Any]]]
RoundingCheck = Callable[[Trade, bool], str | None]  # `Sensitivity.objection`, for given roots
Claim = Callable[[Rule[Any], tuple[Origin, ...], UOp, Iterable[str]], bool]  # `Rewriter.claim`


class Limits(NamedTuple):
    """What one run allows its rewrites."""

    growth: int  # the bytes by which constants may grow, in all
    firings: int | None = None  # after this many nothing more is changed, which is how a fault is bisected
    rank: int | None = None
    forbidden: frozenset[str] = frozenset()
    left_out: frozenset[Site] = frozenset()  # rewrites that verification found at fault
    picks: Mapping[str, str] | None = None  # the alternative for some choices, by their keys


class Rewriter:
    """Every change to a graph passes through here, so that it can be refused, skipped, counted and blamed."""

    def __init__(self, arena: Arena, target: Target, enabled: Callable[[Rule[Any]], bool], limits: Limits) -> None:
        self.target, self.chooser = target, Chooser(target, limits.picks)
        arena.memo[Target], arena.memo[Chooser] = target, self.chooser
        self.arena, self.enabled, self.limits = arena, enabled, limits
        self.trace = Trace()
        self._growth = Growth(limits.growth)
        self._indexed = cache(self._index)
        self._settled: dict[Stage, set[UOp]] = defaultdict(set)  # rules are pure: what did not match never will
        self._finished: dict[Stage, Graph] = {}

    def _index(self, stage: Stage) -> tuple[RulesByRoot, RulesByRoot]:
        """The enabled rules of `stage`: the local ones, and the regional ones."""

        def by_root(rules: list[Rule[Any]]) -> RulesByRoot:
            chosen = list(filter(self.enabled, rules))
            return {op: [rule for rule in chosen if op in rule.roots] for rule in chosen for op in rule.roots}

        return by_root(stage.local), by_root(stage.regional)

    def _is_barred(self, site: Site) -> bool:
        """Whether bisection or backing off rules out a rewrite here."""
        is_spent = self.limits.firings is not None and len(self.trace.firings) >= self.limits.firings
        return is_spent or (bool(self.limits.left_out) and site in self.limits.left_out)

    def run(self, stage: Stage, graph: Graph) -> Graph:
        """One sweep of `stage` over `graph` and its bodies. The same object comes back if nothing changed."""
        if self._finished.get(stage) is graph:
            return graph
        fired = len(self.trace.firings)
        while True:  # a rule whose folds did not all fit is denied them all, and the sweep starts again
            self._growth.start_sweep(graph)
            with np.errstate(all="ignore"):  # a model's constants may be anything
                result = self._run(stage, graph, {}, lambda: Need.NOTHING)
            if not self._growth.deny_unfinished():
                break
            del self.trace.firings[fired:]
        if result is graph:
            self._finished[stage] = graph
        return result

    def exhaust(self, stages: Sequence[Stage], graph: Graph) -> Graph:
        """Sweep until nothing changes."""
        for _ in range(MOST_SWEEPS):
            before = graph
            for stage in stages:
                graph = self.run(stage, graph)
            if graph is before:
                return graph
        self.trace.note_cap(f"{MOST_SWEEPS} sweeps of {', '.join(stage.name for stage in stages)}")
        return graph

    def eagerly(self, stage: Stage, u: UOp) -> UOp:
        """Rewrite a UOp that was just lifted and has no users yet."""
        for rule in self._indexed(stage)[0].get(u.op, ()):
            if not self._is_barred(site := _site(rule, u)) and (new := self._attempt(rule, u)):
                self._record(site, {u: new}, [u], [] if new in u.src else [new])
                return self.eagerly(stage, new)
        return u

    def claim(
        self,
        rule: Rule[Any],
        origins: tuple[Origin, ...],
        result: UOp,
        adds: Iterable[str] = (),
        *,
        is_twin: bool = False,
    ) -> bool:
        """Whether lift or spelling may apply a rule that it carries out itself, and which `adds` these operators.

        `is_twin` says that a node goes because `result` does its work already.
        """
        if not self.enabled(rule) or self._is_barred(site := Site(rule.name, result.name, origins)):
            return False
        if forbidden := self.limits.forbidden.intersection(adds):
            return self._refuse(rule, result, f"{min(forbidden)} is forbidden")
        self.trace.firings.append(Firing(rule.name, origins, [result] * is_twin, [], result.type, site))
        return True

    def _run(self, stage: Stage, graph: Graph, given: Proposal, need: Callable[[], Need]) -> Graph:
        """`given` has values for a body's captures, and `need` tells what rounding must keep of its outputs."""
        graph = self._sweep(stage, graph, given, Sensitivity(graph, need))
        return self._sweep_regions(stage, graph, Sensitivity(graph, need))

    def _sweep(self, stage: Stage, graph: Graph, given: Proposal, needs: Sensitivity) -> Graph:
        """Rebuild the graph in order, and apply local rules to each value until none is accepted."""
        rules, settled = self._indexed(stage)[0], self._settled[stage]
        if not given and not any(_has_bodies(u) or (u.op in rules and u not in settled) for u in graph.order):
            return graph
        pending, users = graph.uses, cache(partial(Users, graph))
        ledger = Ledger({})
        new: Proposal = {}
        uses = ledger.uses
        for old in graph.order:
            src = tuple([new[source] for source in old.src])
            u = given.get(old, old) if src == old.src else old.with_sources(src)
            if u in uses:  # the same work was done before
                for source in src:
                    uses[source] -= 1
                uses[u] += pending[old]
                new[old] = u
                continue
            uses[u] = pending[old]
            if _has_bodies(u):
                entered = with_bodies(u, partial(self._enter, stage, partial(needs.of_bodies, old)))
                if entered is not u:
                    ledger.settle(ledger.weigh({u: entered}))
                    u = entered
            while u.op in rules and u not in settled:
                usable = [rule for rule in rules[u.op] if not (rule.outermost and _is_inner(old, users()))]
                better, matched = self._improve(u, usable, ledger, partial(needs.objection, [old]))
                if not better:
                    if not matched and len(usable) == len(rules[u.op]):
                        settled.add(u)
                    break
                u = better
                if uses[u] > pending[old]:  # it is a value that this sweep has finished with
                    break
            new[old] = u
        return graph.mapped(new.__getitem__)

    def _improve(
        self, u: UOp, rules: list[Rule[Local]], ledger: Ledger, rounding: RoundingCheck
    ) -> tuple[UOp | None, bool]:
        """The first replacement that is accepted, and whether any was offered."""
        matched = False
        for rule in rules:
            if new := self._attempt(rule, u):
                if self._accept(rule, u, [self._sole_alternative(rule, {u: new})], ledger, ledger.weigh, rounding):
                    return new, True
                matched = True
        return None, matched

    def _attempt(self, rule: Rule[Local], u: UOp) -> UOp | None:
        self.chooser.is_in_doubt = False
        try:
            new = rule.apply(u)
        except Declined as reason:
            self._refuse(rule, u, str(reason))
            return None
        return None if new is u else new

    def _enter(
        self, stage: Stage, need: Callable[[], Need], body: Graph, captured: tuple[UOp, ...]
    ) -> tuple[Graph, tuple[UOp, ...]]:
        """Sweep a body. Constants need no capture, and captures that nothing reads go."""
        constants = {param: u for param, u in zip(body.captures, captured) if u.op is Op.CONST}
        body = self._run(stage, body, constants, need)
        live = set(body.order)
        kept = {param: u for param, u in zip(body.captures, captured) if param in live}
        return body if len(kept) == len(captured) else replace(body, captures=tuple(kept)), tuple(kept.values())

    def _sweep_regions(self, stage: Stage, graph: Graph, needs: Sensitivity) -> Graph:
        """Collect the regional rules' replacements in the ledger, and then rebuild the graph once."""
        rules = self._indexed(stage)[1]
        if not (roots := [u for u in graph.order if u.op in rules]):
            return graph
        users, ledger = Users(graph), Ledger(dict(graph.uses))
        users.replaced = ledger.forwards

        def weigh(proposal: Proposal) -> Trade | None:
            proposal = {old: new for old, new in proposal.items() if old is not new}
            return ledger.weigh(proposal) if _is_current(proposal, ledger, users) else None

        def rounding(rule: Rule[Any], root: UOp, trade: Trade, is_exact: bool) -> str | None:
            if not rule.keeps_zeros and needs[root]:
                return "it may be exactly 0, and an operator after it would magnify one rounding"
            return needs.objection(trade.proposal, trade, is_exact)

        for u in roots:
            for rule in rules[u.op]:
                if u not in ledger.uses:
                    continue
                try:
                    for alternatives in self._alternatives(rule, u, users):
                        if trade := self._accept(rule, u, alternatives, ledger, weigh, partial(rounding, rule, u)):
                            ledger.forwards |= trade.proposal
                            break
                except Declined as reason:
                    self._refuse(rule, u, str(reason))
        return _rebuilt(graph, ledger.resolve) if ledger.forwards else graph

    def _alternatives(self, rule: Rule[Any], root: UOp, users: Users) -> Iterator[list[Alternative]]:
        """Each set of alternatives that a regional rule has for `root`, until one is accepted."""
        self.chooser.is_in_doubt = False
        if rule.has_alternatives:
            yield [self._unless_doubted(each) for each in rule.apply(root, users)]
        else:
            yield from ([self._sole_alternative(rule, proposal)] for proposal in rule.apply(root, users))

    def _sole_alternative(self, rule: Rule[Any], proposal: Proposal) -> Alternative:
        return self._unless_doubted(Alternative(REWRITTEN, lambda: proposal, rule.keeps_promise, is_measured=True))

    def _unless_doubted(self, alternative: Alternative) -> Alternative:
        """Leave it to `--tune` if the rule has guessed, through `may_pay`, that it does not gain."""
        return alternative._replace(keeps_promise=False) if self.chooser.is_in_doubt else alternative

    def _accept(
        self,
        rule: Rule[Any],
        root: UOp,
        alternatives: Sequence[Alternative],
        ledger: Ledger,
        weigh: Callable[[Proposal], Trade | None],
        rounding: RoundingCheck,
    ) -> Trade | None:
        """Make the trade that the chooser picks among those that are allowed, if it picks one."""
        if not alternatives or self._is_barred(site := _site(rule, root)):
            return None
        offers, key = [], partial(key_of, rule.name, root)
        for name, propose, keeps_promise, is_measured in alternatives:
            if rule.has_alternatives and not keeps_promise and self.chooser.picks.get(key()) != name:
                offers.append(Offer(name, None, keeps_promise=False, is_measured=False))
            elif (trade := weigh(propose())) and self._allows(rule, root, trade, rounding):
                if reason := self.target.objection(trade) if keeps_promise else "only --tune can tell that it gains":
                    self._refuse(rule, root, reason)
                offers.append(Offer(name, trade, not reason, is_measured))
        if not offers:
            return None
        if not self._is_choice(rule, offers[0]):
            trade = offers[0].trade
        elif trade := self.chooser.pick(key(), rule.name, root, offers):
            self.trace.refusals.pop((rule.name, root), None)
        if trade:
            self._growth.spend(rule.name, trade, self._growth.of(trade))
            ledger.settle(trade)
            self._record(site, trade.proposal, trade.dead[::-1], trade.born)
        return trade

    def _is_choice(self, rule: Rule[Any], offer: Offer) -> bool:
        """Whether the chooser decides. Otherwise the rewrite is good on every machine, and is simply made."""
        if rule.target is not Target or rule.has_alternatives or not offer.keeps_promise:
            return True
        return bool(offer.trade and self.target.is_worth_timing(offer.trade))

    def _allows(self, rule: Rule[Any], root: UOp, trade: Trade, rounding: RoundingCheck) -> bool:
        """The conditions that every rewrite must meet, whatever is picked."""
        if not self._growth.allows(rule.name, growth := self._growth.of(trade)):
            return self._refuse(rule, root, f"the file would grow by {growth:,} bytes")
        if trade.changes_type:
            return self._refuse(rule, root, "the replacement has another type")
        if trade.adds_hazards:
            return self._refuse(rule, root, "the result cannot be written safely for every size")
        if self.limits.forbidden and (added := self.limits.forbidden & trade.new_operators):
            return self._refuse(rule, root, f"{min(added)} is forbidden")
        if self.limits.rank is not None and trade.new_rank > self.limits.rank:
            return self._refuse(rule, root, f"it needs rank {trade.new_rank}")
        if trade.bypassed and trade.saving < 0 and rule.keeps_promise:
            return self._refuse(rule, root, "an inner value is used elsewhere")
        if rule.must_pay and trade.saving <= 0:
            return False
        if lengthens_sum(trade):
            return self._refuse(rule, root, "it would add up more terms in a row")
        if not rule.exact and distributes_infinity(trade):
            return self._refuse(rule, root, "its weights are not all finite")
        if reason := rounding(trade, rule.exact):
            return self._refuse(rule, root, reason)
        return True

    def _record(self, site: Site, proposal: Proposal, removed: list[UOp], added: list[UOp]) -> None:
        """Trace a firing, and hand on the names and origins of what it removed."""
        origins = _origins(removed)
        for old, new in proposal.items():
            if new.op is not Op.PARAM:
                new.name = new.name or old.name
        for u in added:
            if u.op is not Op.CONST and not u.origins:
                same = [old for old, new in proposal.items() if new is u] if len(proposal) > 1 else []
                u.origins = (_origins(same) or origins)[:MOST_ORIGINS]
        self.trace.firings.append(Firing(site.rule, origins, removed, added, next(iter(proposal)).type, site))

    def _refuse(self, rule: Rule[Any], root: UOp, reason: str) -> bool:
        self.trace.refusals[rule.name, root] = Refusal(rule.name, root.origins, reason)
        return False


def _site(rule: Rule[Any], root: UOp) -> Site:
    return Site(rule.name, root.name, root.origins)


def _has_bodies(u: UOp) -> bool:
    return isinstance(u.arg, Node) and bool(u.arg.bodies)


def _is_inner(u: UOp, users: Users) -> bool:
    """Whether `u` lies inside a tree of one operator."""
    return bool((user := users.only(u)) and {u.op, user.op} in ({u.op}, {Op.ADD, Op.SUM}))


def _rebuilt(graph: Graph, resolve: Callable[[UOp], UOp]) -> Graph:
    new: Proposal = {}
    for u in toposort(map(resolve, graph.roots), sources=lambda u: map(resolve, u.src)):
        new[u] = u.with_sources(tuple(new[resolve(source)] for source in u.src))
    return graph.mapped(lambda u: new[resolve(u)])


def _is_current(proposal: Proposal, ledger: Ledger, users: Users) -> bool:
    """A proposal that builds on a value that this sweep removed waits for the next: it could close a cycle."""
    if not proposal or not all(old in ledger.uses for old in proposal):
        return False
    unused = toposort(proposal.values(), ledger.uses)
    return not any(u in ledger.forwards or (u in users and u.op not in LEAVES) for u in unused)


def _origins(values: Sequence[UOp]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for u in values for origin in u.origins))
