"""After a mismatch: find the rewrite at fault, and leave out as little as it takes for the result to verify."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from shapeopt.api.options import Options
from shapeopt.errors import CannotVerify, CheckFailed
from shapeopt.ir.uop import Origin
from shapeopt.report.data import Blame, Omission
from shapeopt.report.labels import node_names
from shapeopt.rewrite.registry import RULES
from shapeopt.rewrite.trace import Site

MOST_ATTEMPTS = 48
_NO_RULE = "it is wrong with no rewrite at all, so no rule is at fault"
_REMEDIES = 2  # the attempts that follow a bisection: without the rewrite, and without its rule


@dataclass(frozen=True)
class Plan:
    """Which rewrites are made."""

    options: Options
    limit: int | None = None
    left_out: frozenset[Site] = frozenset()
    as_read: bool = False  # the result is the original, which has not even been through the IR
    omissions: tuple[Omission, ...] = ()  # all that it leaves out, for the report
    picks: Mapping[str, str] | None = None

    def skipping(self, rule: str) -> Plan:
        return replace(self, options=replace(self.options, skip=(*self.options.skip, rule)))

    def noting(self, omission: Omission) -> Plan:
        return replace(self, omissions=(*self.omissions, omission))


Firings = Sequence[tuple[Site, tuple[Origin, ...]]]  # without their UOps, which would keep an arena alive


class Outcome(NamedTuple):
    mismatch: str  # empty if the result is right
    firings: Firings


Attempt = Callable[[Plan, str], Outcome]  # rewrites and verifies; the text says what for


class Backoff:
    def __init__(self, plan: Plan, outcome: Outcome, probe: Attempt, propose: Attempt) -> None:
        """`plan` led to the mismatch in `outcome`. `probe` keeps nothing; what `propose` made last is the result."""
        self._plan, self._outcome, self._probe, self._propose = plan, outcome, probe, propose
        self._first_mismatch, self._start, self._attempts = outcome.mismatch, time.monotonic(), 0
        self._longest_right = replace(plan, limit=0)  # of the beginnings that bisection has tried
        self._why_unknown = ""
        self.blame: Blame | None = None

    def explain(self) -> CheckFailed:
        """The error that names the first bad rewrite."""
        if (number := self._bisect()) == 0:
            return self._failure(_NO_RULE)
        if number:
            site, origins = self._outcome.firings[number - 1]
            try:
                without = self._try(self._probe, self._plan.skipping(site.rule), f"trying without {site.rule}")
                self.blame = Blame(number, site.rule, node_names(origins), skip_helps=not without.mismatch)
            except CannotVerify as error:
                self._why_unknown = str(error)
        return self._failure(str(self.blame or f"the rewrite at fault was not found: {self._why_unknown}"))

    def recover(self) -> None:
        """Propose ever more cautious results, until one is right. Raises CheckFailed if none is."""
        while number := self._bisect():
            if self._leave_out(number):
                return
        mismatch = self._outcome.mismatch
        if any(not RULES[site.rule].exact for site, _ in self._outcome.firings):
            exact = replace(self._plan, options=replace(self._plan.options, exact=True))
            if self._holds(exact.noting(Omission("inexact", mismatch)), "exact rules only"):
                return
        if kept := self._longest_right.limit:
            if not self._holds(
                self._longest_right.noting(Omission("rest", mismatch, number=kept + 1)), "fewer rewrites"
            ):
                raise self._unsteady()
            return
        nothing = Omission("rest", mismatch + f"; {_NO_RULE}" * (number == 0), number=1)
        bare = replace(self._longest_right, as_read=self._plan.options.opset is None)
        if not self._holds(bare.noting(nothing), "no rewrites"):
            raise self._failure(_NO_RULE)

    def _leave_out(self, number: int) -> bool:
        """Whether it is enough to drop this rewrite, or else its rule. If not, the search goes on without the rule."""
        site, origins = self._outcome.firings[number - 1]
        omission = Omission("rewrite", self._outcome.mismatch, site.rule, node_names(origins), number)
        alone = replace(self._plan, left_out=self._plan.left_out | {site})
        if self._holds(alone.noting(omission), f"without rewrite {number:,}"):
            return True
        self._plan = self._plan.skipping(site.rule).noting(replace(omission, scope="rule"))
        self._outcome = self._try(self._propose, self._plan, f"backing off, without {site.rule}")
        return not self._outcome.mismatch

    def _bisect(self) -> int | None:
        """The number of the first rewrite after which the result is wrong: 0 if it takes none, None if unknown.

        The whole result is tried again before its last rewrite is accused: the fault may have been elsewhere.
        """
        count = len(self._outcome.firings)
        right, wrong = -1, count + 1
        while wrong - right > 1:
            if not self._can_afford((wrong - right - 1).bit_length() + _REMEDIES):
                return None
            middle = (right + wrong) // 2
            plan = replace(self._plan, limit=middle)
            try:
                outcome = self._try(self._probe, plan, f"bisecting at rewrite {middle:,} of {count:,}")
            except CannotVerify as error:  # the mismatch stands, though its cause stays unknown
                self._why_unknown = str(error)
                return None
            right, wrong = (right, middle) if outcome.mismatch else (middle, wrong)
            if not outcome.mismatch and middle > (self._longest_right.limit or 0):
                self._longest_right = plan
        if wrong > count:
            raise self._unsteady()
        return wrong

    def _can_afford(self, attempts: int) -> bool:
        spent, allowed = time.monotonic() - self._start, self._plan.options.blame_seconds
        if self._attempts + attempts > MOST_ATTEMPTS:
            self._why_unknown = f"that would take more than {MOST_ATTEMPTS} attempts"
        elif spent + attempts * spent / max(self._attempts, 1) >= allowed:
            self._why_unknown = f"that would take more than --blame-seconds {allowed:g}"
        return not self._why_unknown

    def _holds(self, plan: Plan, description: str) -> bool:
        return not self._try(self._propose, plan, f"backing off, {description}").mismatch

    def _try(self, attempt: Attempt, plan: Plan, task: str) -> Outcome:
        self._attempts += 1
        return attempt(plan, task)

    def _failure(self, cause: str) -> CheckFailed:
        return CheckFailed(f"the result is wrong: {self._first_mismatch}; {cause}")

    def _unsteady(self) -> CannotVerify:
        return CannotVerify(
            "one result both failed and passed, so the cause is in its files or this machine, not in a rule: "
            f"{self._outcome.mismatch}"
        )
