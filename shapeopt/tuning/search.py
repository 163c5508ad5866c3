"""The search for the fastest picks.

One trial changes many sites at once, and its profile says what each change did. A round tries the open moves against
the best result so far, joins the winners, and times them together, since each one's neighbours have changed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from shapeopt.rewrite.choices import UNCHANGED, Gain, Pick, affordable
from shapeopt.runtime.session import Refused
from shapeopt.tuning.trials import OpenChoice, OutOfTime, Picks, Trial, TrialRunner
from shapeopt.tuning.usage import Effect, Place

# Shares of the model's time.
_LEAST_SITE = 0.002
_LEAST_TRIAL = 0.02  # in all the sites of a trial
_LEAST_GAIN = 0.001  # of one move
_LEAST_PROGRESS = 0.005  # of one round
# Shares of a site's time.
_NOISE = 0.04
_CLOSE = 0.15  # a move that loses by more has clearly lost
_MOST_PASSES = 4


class Search:
    def __init__(self, runner: TrialRunner, start: Trial, extra_bytes: int, progress: Callable[[str], None]) -> None:
        self._runner, self._start, self._progress = runner, start, progress
        self._most_bytes = start.nbytes + extra_bytes
        self.best = self._base = start  # the round's trials are compared with the second
        self._best_gain = 0.0  # in this round
        self._speedup = self._base_speedup = 1.0
        self._closed: set[Pick] = set()
        self._reopened: set[Pick] = set()
        self._losses: Counter[str] = Counter()
        self.timed: dict[Pick, Effect] = {}
        self.sites = dict(start.sites)  # all that were met
        self.ran_out = False

    def run(self) -> None:
        """What only the clock may pick comes first: it changes the most, and with that what suits its neighbours.

        Time that is left goes to the moves that came close, since their neighbours may have changed or noise misled.
        """
        try:
            for _ in range(_MOST_PASSES):
                while self._round(for_clock=True) or self._round(for_clock=False):
                    pass
                self._closed -= {move for move, each in self.timed.items() if -each.gain < _CLOSE * each.before}
        except OutOfTime:
            self.ran_out = True

    def _round(self, *, for_clock: bool) -> bool:
        """Whether it found a better result, whose sites may have further moves."""
        self._base, self._best_gain = self.best, _LEAST_PROGRESS * self.best.seconds
        self._base_speedup = self._speedup
        found: dict[Pick, Effect] = {}
        while batch := self._next_batch(for_clock):
            if not self._runner.has_time_for(trials=2 if any(map(self._wins, found.values())) else 1):
                self.ran_out = True
                break
            self._closed.update(batch)
            found |= (effects := self._try(batch))
            if len({self._base.sites[move.key].rule for move in batch}) > 1:  # one may have taken another's site away
                self._reopen(move for move in batch if move not in effects)
            self._losses.update(move.key for move, each in effects.items() if -each.gain > _CLOSE * each.before)
        self._join(self._affordable({move: effect for move, effect in found.items() if self._wins(effect)}))
        if self.best is not self._base:
            self._review(found)
        return self.best is not self._base

    def _next_batch(self, for_clock: bool) -> list[Pick]:
        """The costliest sites first. Sites of one rule change together, as a chain needs; other neighbours wait."""
        base, moves = self._base, list[tuple[float, Pick]]()
        for key, site in base.sites.items():
            names = (
                name for name in site.alternatives if name != site.picked and (name in site.for_clock) == for_clock
            )
            untried = next((move for name in names if (move := Pick(key, name)) not in self._closed), None)
            share = self._runner.seconds_at(base, site) / base.seconds / 2 ** self._losses[key]
            if untried and share >= _LEAST_SITE:
                moves.append((share, untried))
        shares = {move: share for share, move in sorted(moves, reverse=True)}
        while shares:
            batch = (
                self._apart(shares, self._runner.layout.around) if self._runner.sees_kernels else [next(iter(shares))]
            )
            if sum(map(shares.pop, batch)) >= _LEAST_TRIAL:
                return batch
        return []

    def _apart(self, moves: Iterable[Pick], reach: Callable[[list[Place]], Iterable[Place]]) -> list[Pick]:
        """Each that is out of the reach of the earlier ones of other rules."""
        rules: dict[Place, set[str]] = defaultdict(set)
        kept = []
        for move in moves:
            site = self._base.sites[move.key]
            if all(rules[place] <= {site.rule} for place in site.places):
                kept.append(move)
                for place in reach(site.places):
                    rules[place].add(site.rule)
        return kept

    def _try(self, moves: Iterable[Pick]) -> dict[Pick, Effect]:
        """Time the round's base with these moves, and keep the result if it is the best."""
        picks = dict(moves)
        rules = Counter(self._base.sites[key].rule for key in picks)
        so_far = f", about {self._speedup:.2f}x so far" * (self.best is not self._start)
        self._progress(f"trial {self._runner.trials + 1}, {', '.join(rules)}{so_far}")
        effects: dict[str, Effect] = {}
        with suppress(Refused):  # then none of them is taken
            trial = self._runner.measure({**self._base.picks, **picks})
            effects = self._runner.effects(self._base, trial)
            self.sites = trial.sites | self.sites
            # Each move has a price, so that noise does not keep those that do nothing.
            gain = sum(effect.gain - _LEAST_GAIN * self._base.seconds for effect in effects.values())
            if gain > self._best_gain and trial.nbytes <= self._most_bytes and any(map(self._wins, effects.values())):
                self.best, self._best_gain = trial, gain
                self._speedup = self._base_speedup / max(1 - gain / self._base.seconds, _LEAST_GAIN)
        self._runner.keep_only(self._start, self.best)
        found = {Pick(key, picks[key]): effect for key, effect in effects.items() if key in picks}
        self.timed |= found
        return found

    def _wins(self, effect: Effect) -> bool:
        return effect.gain > max(_NOISE * effect.before, _LEAST_GAIN * self._base.seconds)

    def _affordable(self, winners: Mapping[Pick, Effect]) -> list[Pick]:
        ranked = sorted(winners, key=lambda move: -winners[move].gain)
        fitting = self._apart(ranked, lambda places: places)
        gains = {move: Gain(winners[move].gain, winners[move].extra_bytes) for move in fitting}
        return list(affordable(gains, self._most_bytes - self._base.nbytes))

    def _join(self, moves: list[Pick]) -> None:
        """Time the moves together, and once more without those that then lose or do not fit."""
        for _ in range(2):
            if not moves or self._picks_with(moves) == self.best.picks or not self._runner.has_time_for(trials=1):
                return
            effects = self._try(moves)
            lost = sum(max(-effect.gain, 0) for effect in effects.values())
            holding = self._affordable({move: effect for move, effect in effects.items() if effect.gain > 0})
            is_best = self._picks_with(moves) == self.best.picks
            if len(holding) == len(moves) or (is_best and lost < _LEAST_PROGRESS * self._base.seconds):
                return
            moves = holding

    def _picks_with(self, moves: Iterable[Pick]) -> Picks:
        return {**self._base.picks, **dict(moves)}

    def _review(self, found: Mapping[Pick, Effect]) -> None:
        """A site's best move gets one more try if it came close, and now has other neighbours. A winner stays."""
        taken = {key for key, name in self.best.picks.items() if name != self._base.picks.get(key)}
        around = self._runner.layout.around
        changed = around(around(place for key in taken for place in self._base.sites[key].places))
        for move in {move.key: move for move in sorted(found, key=lambda move: found[move].gain)}.values():
            effect, site = found[move], self._base.sites[move.key]
            is_close = -effect.gain < _CLOSE * effect.before and not changed.isdisjoint(around(site.places))
            if move.key in taken:
                if self._wins(effect):
                    self._closed.add(Pick(move.key, site.picked))
                    self._closed.update(Pick(key, UNCHANGED) for key in self._uncovered_at(site))
            elif (is_close or self._wins(effect)) and self.best.nbytes + effect.extra_bytes <= self._most_bytes:
                self._reopen([move])

    def _uncovered_at(self, site: OpenChoice) -> list[str]:
        new = ((key, each) for key, each in self.best.sites.items() if key not in self._base.sites)
        return [key for key, each in new if not set(each.places).isdisjoint(site.places)]

    def _reopen(self, moves: Iterable[Pick]) -> None:
        fresh = set(moves) - self._reopened
        self._reopened |= fresh
        self._closed -= fresh
