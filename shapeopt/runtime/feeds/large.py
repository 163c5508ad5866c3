"""Feeds as large as those that people use, where an estimate of their work allows it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.feeds.sizes import Axis, Guess
from shapeopt.runtime.feeds.work import PER_COMPARED, Work

_ROWS = 5
# Each is odd. Those under 512 fit the usual tables of positions, whose ends are 512, 256, 128, 77, 64 and 32.
_LENGTHS = (48003, 16003, 1031, 507, 259, 251, 123, 73, 59, 29)
_SOUND, _USUAL = 16003, 259  # samples; and tokens, frames or pixels on a side

# The work of one run.
_TRIFLE = 1e9  # what more than the usual length may take
_LIGHT_BUDGET = 4e9
_BUDGET = 1.5e10
_TEXT_BUDGET = 6e10  # a row of tokens meets each weight once for each token, so this allows 200 million weights


class LargeFeeds:
    def __init__(self, flow: Dataflow, is_light: bool, reads_tokens: bool) -> None:
        self._estimate = Work(flow)
        self.budget = _LIGHT_BUDGET if is_light else _BUDGET
        self._row_budget = _TEXT_BUDGET if reads_tokens and not is_light else self.budget
        self.most_bytes = 2 * 4 * self._row_budget / PER_COMPARED
        """Of a feed with its outputs. More shows that the estimate missed how the model grows."""
        self._has_filters = any("Conv" in node.op_type or node.op_type in ("DFT", "STFT") for node in flow.nodes)

    def work(self, guess: Guess) -> float:
        return self._estimate(guess.shapes, guess.rows)

    def thinned(self, guess: Guess) -> Guess:
        """`guess`, with a single row if it is costly."""
        return guess if self.work(guess) <= _BUDGET else guess.with_rows(1)

    def feed(self, small: Guess, larger: Guess, accepts: Callable[[Guess, int], bool]) -> None:
        """Only the sizes that differ between two accepted guesses can grow. `accepts` takes a guess and a style."""
        free = [group for group in larger.tying.extents if larger.sizes[group] != small.sizes[group]]
        plans = [(larger, free, 0)]
        if tokens := larger.tying.tokens:  # a long prefill, then a step over a long cache
            plans = [
                (larger.with_tokens(cached=0), [group for group in free if group == tokens[0]], 1),
                (larger.with_tokens(new=1), [group for group in free if group != tokens[0]], 0),
            ]
        taken = [
            next((g for g in self._longer(base, groups) if accepts(g, style)), small) for base, groups, style in plans
        ]
        if all(guess.rows < _ROWS for guess in taken) and small.tying.batch:
            wide = (guess for guess in small.with_rows(_ROWS).eased() if guess.rows == _ROWS)
            any(self.work(guess) <= self.budget and accepts(guess, 0) for guess in wide)

    def _longer(self, base: Guess, groups: Sequence[Axis]) -> Iterator[Guess]:
        """The best first: many long rows, then one, then whatever is still far longer than `base`."""
        if not groups:
            return
        is_sound = self._has_filters and len(groups) == 1 and base.with_rows(1).elements <= 3 * base.sizes[groups[0]]
        usual = _SOUND if is_sound else _USUAL
        lengths = [length for length in _LENGTHS if is_sound or length < _SOUND]
        options = [(_ROWS, length) for length in lengths if length >= usual and base.tying.batch]
        for rows, length in (*options, *((1, length) for length in lengths)):
            budget = _TRIFLE if length > usual else self.budget if rows > 1 else self._row_budget
            for unit in dict.fromkeys((1, base.unit)):  # a unit may have been needed only to be long enough
                guess = _stretched(base, groups, length, unit).with_rows(rows)
                gain = math.prod(guess.sizes[group] / base.sizes[group] for group in groups)
                if gain >= (1 if length >= usual else 2) and self.work(guess) <= budget:
                    yield guess


def _stretched(base: Guess, groups: Sequence[Axis], length: int, unit: int) -> Guess:
    """Odd multiples of `unit` from `length` on. Sizes that were equal stay so."""
    turns = list(dict.fromkeys(base.sizes[group] for group in groups))
    count = math.ceil(length / unit) | 1
    sizes = {group: unit * (count + 2 * turns.index(base.sizes[group])) for group in groups}
    return replace(base.with_sizes(sizes), is_forced=True)
