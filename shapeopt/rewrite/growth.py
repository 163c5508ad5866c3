"""The bytes by which rewrites may make the constants grow."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from shapeopt.ir.graph import Graph
from shapeopt.ir.ops import Op
from shapeopt.ir.tensor import Tensor
from shapeopt.ir.uop import SMALL_BYTES, UOp
from shapeopt.rewrite.ledger import Trade

FOLD_SHARE = 0.015


def allowance(weight_bytes: int, max_fold_size: int | None, runs: int = 1) -> int:
    """The default is for each run. The user's limit is for all of them together."""
    return int(runs * FOLD_SHARE * weight_bytes) if max_fold_size is None else max_fold_size


class Growth:
    """A rule gets room for all that it wants in a sweep, or for none of it.

    Otherwise each further run on the result would have a new allowance, and go on where the last one stopped.
    """

    def __init__(self, allowance: int) -> None:
        self._allowance = allowance
        self._least = math.inf  # the fewest bytes that the constants have had
        self._spent = 0
        self._readers: Counter[UOp] = Counter()
        self._taken: Counter[str] = Counter()  # by each rule, in this sweep
        self._short: set[str] = set()  # the rules that a new allowance would let go on
        self._repaying: set[str] = set()  # those that did in one body what they had done in another
        self._denied: set[str] = set()

    def start_sweep(self, graph: Graph) -> None:
        self._readers = graph.constant_readers.copy()
        stored = _bytes(self._readers)
        self._least = min(self._least, stored)
        self._spent = int(stored - self._least)
        self._taken, self._short, self._repaying = Counter(), set(), set()

    def of(self, trade: Trade) -> int:
        """A constant is stored once, however many bodies read it."""
        added = _bytes(u for u in trade.born if not self._readers[u])
        return added - _bytes(u for u in trade.dead if self._readers[u] <= 1)

    def allows(self, rule: str, growth: int) -> bool:
        if growth <= max(0 if rule in self._denied else self._allowance - self._spent, SMALL_BYTES):
            return True
        if growth <= self._allowance:
            self._short.add(rule)
        return False

    def spend(self, rule: str, trade: Trade, growth: int) -> None:
        self._spent = max(self._spent + growth, 0)
        self._taken[rule] += growth
        if growth < -SMALL_BYTES and _bytes(u for u in trade.born if self._readers[u]) > SMALL_BYTES:
            self._repaying.add(rule)
        self._readers.update(u for u in trade.born if u.op is Op.CONST)
        self._readers.subtract(u for u in trade.dead if self._readers[u] > 0)

    def deny_unfinished(self) -> bool:
        """Whether a rule ran out of room part of the way through the sweep, which must then be made again.

        One that changes the weights of two branches gets its room back from the second, and goes on in later sweeps.
        """
        unfinished = {rule for rule in self._short - self._denied - self._repaying if self._taken[rule] > SMALL_BYTES}
        self._denied |= unfinished
        return bool(unfinished)


def _bytes(values: Iterable[UOp]) -> int:
    return sum(u.arg.nbytes for u in values if isinstance(u.arg, Tensor))
