"""The rewrite driver: it sweeps, has each replacement decided, and makes and numbers those that are accepted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import filterfalse

import numpy as np

from shapeopt.ir.graph import Graph, Users, bodies, toposort, with_bodies
from shapeopt.ir.ops import LEAVES, Op
from shapeopt.ir.uop import Arena, Declined, Origin, UOp, origins_of
from shapeopt.rewrite.context import Context
from shapeopt.rewrite.decision import Decider, Surroundings
from shapeopt.rewrite.ledger import Ledger, Proposal, Trade
from shapeopt.rewrite.registry import Alternative, Rule, Stage
from shapeopt.rewrite.rounding.magnifiers import Need
from shapeopt.rewrite.rounding.sensitivity import Sensitivity
from shapeopt.rewrite.trace import Firing, Site, Trace

MOST_SWEEPS = 64
MOST_ORIGINS = 64  # that one UOp remembers, so that long chains stay linear

RulesByRoot = dict[Op, list[Rule]]
Claim = Callable[[Rule, tuple[Origin, ...], UOp, Iterable[str]], bool]  # `Rewriter.claim`


class Rewriter:
    """Every change to a graph passes through here, so that it can be refused, skipped, counted and blamed."""

    def __init__(self, arena: Arena, context: Context) -> None:
        self.arena, self.context, self.enabled, self.trace = arena, context, context.enabled, Trace()
        self._decider = Decider(context, self.trace)
        self.chooser, self._growth = self._decider.chooser, self._decider.growth
        self._indexed = cache(self._index)
        self._settled: dict[Stage, set[UOp]] = defaultdict(set)  # rules are pure: what did not match never will
        self._finished: dict[Stage, Graph] = {}
        self._lifted: set[UOp] = set()

    def _index(self, stage: Stage) -> tuple[RulesByRoot, RulesByRoot]:
        """The enabled rules of `stage`: the local ones, and the regional ones."""

        def by_root(rules: list[Rule]) -> RulesByRoot:
            found: RulesByRoot = {}
            for rule in (self._bound(rule) for rule in rules if self.enabled(rule) and opset >= rule.since):
                for op in dict.fromkeys(rule.roots):
                    found.setdefault(op, []).append(rule)
            return found

        opset = self.arena.dialect.opset
        return by_root(stage.local), by_root(stage.regional)

    def _bound(self, rule: Rule) -> Rule:
        return replace(rule, apply=partial(rule.apply, target=self.context.target)) if rule.reads_target else rule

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
        self._lifted.update(u.src)
        for rule, offered in self._matches(self._indexed(stage)[0].get(u.op, ()), u):
            around = _unread(u, lambda new: Trade(new, toposort(new.values(), self._lifted), [u]))
            if trade := self._make(rule, u, [offered], around):
                return self.eagerly(stage, trade.proposal[u])
        return u

    def claim(
        self, rule: Rule, origins: tuple[Origin, ...], result: UOp, adds: Iterable[str] = (), *, is_twin: bool = False
    ) -> bool:
        """Whether lift or spelling may apply a rule that it carries out itself, and which `adds` these operators.

        `is_twin` says that a node goes because `result` does its work already.
        """
        site, around = Site(rule.name, result.name, origins), _unread(result, lambda same: Trade(same, adds=set(adds)))
        if not self.enabled(rule) or not self._decider.decide(
            rule, site, result, [Alternative({result: result})], around
        ):
            return False
        self.trace.firings.append(Firing(rule.name, origins, [result] * is_twin, [], result.type, site))
        return True

    def _run(self, stage: Stage, graph: Graph, given: Proposal, need: Callable[[], Need]) -> Graph:
        """`given` has values for a body's captures, and `need` tells what rounding must keep of its outputs."""
        graph = self._sweep(stage, graph, given, Sensitivity(graph, need))
        return self._sweep_regions(stage, graph, Sensitivity(graph, need))

    def _sweep(self, stage: Stage, graph: Graph, given: Proposal, needs: Sensitivity) -> Graph:
        """Rebuild the graph in order, and apply local rules to each value until none is accepted."""
        rules, settled = self._indexed(stage)[0], self._settled[stage]
        waiting = (u for u in filterfalse(settled.__contains__, graph.order) if u.op in rules)
        if not (given or graph.has_bodies or next(waiting, None)):
            return graph
        pending, users = graph.uses, cache(partial(Users, graph))
        ledger, trees = Ledger({}), {op for op in rules if any(rule.outermost for rule in rules[op])}
        new: Proposal = {}
        uses, rebuilt = ledger.uses, new.__getitem__
        for old in graph.order:
            src = tuple(map(rebuilt, old.src))
            u = given.get(old, old) if src == old.src else old.with_sources(src)
            if u in uses:  # the same work was done before
                for source in src:
                    uses[source] -= 1
                uses[u] += pending[old]
                new[old] = u
                continue
            uses[u] = pending[old]
            if graph.has_bodies and bodies(u):
                entered = with_bodies(u, partial(self._enter, stage, partial(needs.of_bodies, old)))
                if entered is not u:
                    ledger.settle(ledger.weigh({u: entered}))
                    u = entered
            while u.op in rules and u not in settled:
                usable = rules[u.op]
                if u.op in trees and _is_inner(old, users()):
                    usable = [rule for rule in usable if not rule.outermost]
                trade, is_settled = None, usable is rules[u.op]
                for rule, offered in self._matches(usable, u):
                    is_settled = False
                    if trade := self._make(rule, u, [offered], Surroundings(ledger.weigh, needs, old)):
                        break
                if not trade:
                    if is_settled:
                        settled.add(u)
                    break
                ledger.settle(trade)
                u = trade.proposal[u]
                if uses[u] > pending[old]:  # it is a value that this sweep has finished with
                    break
            new[old] = u
        return graph.mapped(rebuilt)

    def _matches(self, rules: Sequence[Rule], root: UOp) -> Iterator[tuple[Rule, Alternative]]:
        """What each of these local rules offers for `root`. Nearly all offer nothing, so that is the short path."""
        for rule in rules:
            if rule.is_picky and not self._admits(rule, root):
                continue
            try:
                found = rule.apply(root)
            except Declined as reason:
                self.trace.refuse(rule.name, root, str(reason))
                continue
            if found and (offered := _alternative(rule, root, found)):
                yield rule, offered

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
            return ledger.weigh(proposal, users) if _is_current(proposal, ledger, users) else None

        for u in roots:
            for rule in rules[u.op]:
                if u not in ledger.uses or (rule.outermost and _is_inner(u, users)):
                    continue
                if rule.is_picky and not self._admits(rule, u):
                    continue
                for alternatives in self._candidates(rule, u, users):
                    if trade := self._make(rule, u, alternatives, Surroundings(weigh, needs, u)):
                        ledger.settle(trade)
                        ledger.forwards |= trade.proposal
                        break
        return _rebuilt(graph, ledger.resolve) if ledger.forwards else graph

    def _candidates(self, rule: Rule, root: UOp, users: Users) -> Iterator[list[Alternative]]:
        """Each set of alternatives that a regional rule has for `root`."""
        alternatives = []
        try:
            for each in rule.apply(root, users):
                if offered := _alternative(rule, root, each):
                    if isinstance(each, Alternative):
                        alternatives.append(offered)
                    else:
                        yield [offered]
        except Declined as reason:
            self.trace.refuse(rule.name, root, str(reason))
        else:
            if alternatives:
                yield alternatives

    def _admits(self, rule: Rule, root: UOp) -> bool:
        return rule.takes(root) and (self.context.picks is not None or not rule.pays or rule.pays(root))

    def _make(self, rule: Rule, root: UOp, alternatives: list[Alternative], around: Surroundings) -> Trade | None:
        """Trace the trade that is decided on, if any, and hand on the names and origins of what it removes."""
        site = Site(rule.name, root.name, root.origins)
        if not (trade := self._decider.decide(rule, site, root, alternatives, around)):
            return None
        proposal, removed = trade.proposal, trade.dead[::-1]
        origins = origins_of(removed)
        for old, new in proposal.items():
            if new.op is not Op.PARAM:
                new.name = new.name or old.name
        for u in trade.born:
            if u.op is not Op.CONST and not u.origins:
                same = [old for old, new in proposal.items() if new is u] if len(proposal) > 1 else []
                u.origins = (origins_of(same) or origins)[:MOST_ORIGINS]
        self.trace.firings.append(Firing(rule.name, origins, removed, trade.born, next(iter(proposal)).type, site))
        return trade


def _alternative(rule: Rule, root: UOp, found: UOp | Proposal | Alternative) -> Alternative | None:
    """What a rule has returned, in one form. None if it changes nothing."""
    if not found or found is root or (isinstance(found, Alternative) and found.proposal == {root: root}):
        return None
    pays = not rule.pays or rule.pays(root)
    if isinstance(found, Alternative):
        return found._replace(pays=pays and found.pays)
    return Alternative({root: found} if isinstance(found, UOp) else found, pays=pays)


def _unread(u: UOp, weigh: Callable[[Proposal], Trade]) -> Surroundings:
    """For a value whose readers are not known, so that they may need anything of it."""
    return Surroundings(weigh, Sensitivity(Graph((), (u,)), lambda: max(Need)), u)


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
