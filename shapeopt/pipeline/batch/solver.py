"""Choose one value for each variable, where each constraint lists the combinations that it allows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

Variable = TypeVar("Variable", bound=Hashable)
Value = TypeVar("Value")


class Contradiction(Exception):
    def __init__(self, constraint: int) -> None:
        self.constraint = constraint


class Solver(Generic[Variable, Value]):
    """Keeps the constraints arc consistent. Wishes are granted first come, first served, and never taken back."""

    def __init__(self, values: dict[Variable, list[Value]], constraints: Sequence[list[dict[Variable, Value]]]) -> None:
        """Each constraint has some options, all for the same variables. Raises Contradiction."""
        self.values, self._options = values, dict(enumerate(constraints))
        self._constraints_on: dict[Variable, list[int]] = defaultdict(list)
        for index, options in enumerate(constraints):
            for variable in options[0]:
                self._constraints_on[variable].append(index)
        self._undo: list[tuple[dict[Any, Any], object, object]] = []
        self._propagate(list(reversed(self._options)))

    def wish_value(self, variable: Variable, is_wanted: Callable[[Value], object]) -> None:
        self._wish(self.values, variable, is_wanted, self._constraints_on[variable])

    def wish_option(self, constraint: int, is_wanted: Callable[[dict[Variable, Value]], object]) -> None:
        self._wish(self._options, constraint, is_wanted, [constraint])

    def settle(self, variable: Variable) -> Value:
        """The first of its values that contradicts nothing. Raises Contradiction."""
        while len(values := self.values[variable]) > 1:
            self.wish_value(variable, lambda value: value == values[0])
            if len(self.values[variable]) > 1:
                self.values[variable] = values[1:]
                self._propagate(self._constraints_on[variable])
        return values[0]

    def _wish(self, table: dict[Any, Any], key: object, is_wanted: Callable[[Any], object], touched: list[int]) -> None:
        if not 0 < len(wanted := list(filter(is_wanted, table[key]))) < len(table[key]):
            return
        self._undo.clear()
        self._narrow(table, key, wanted)
        try:
            self._propagate(touched)
        except Contradiction:
            for changed, place, old in reversed(self._undo):
                changed[place] = old

    def _narrow(self, table: dict[Any, Any], key: object, left: list[Any]) -> None:
        self._undo.append((table, key, table[key]))
        table[key] = left

    def _propagate(self, start: list[int]) -> None:
        """Drop each option that needs a value which is gone, and each value that a constraint has no option for."""
        waiting = dict.fromkeys(start)
        while waiting:
            index, _ = waiting.popitem()
            options = [o for o in self._options[index] if all(value in self.values[x] for x, value in o.items())]
            if not options:
                raise Contradiction(index)
            self._narrow(self._options, index, options)
            for x in options[0]:
                if len(left := [v for v in self.values[x] if any(o[x] == v for o in options)]) < len(self.values[x]):
                    self._narrow(self.values, x, left)
                    waiting |= dict.fromkeys(self._constraints_on[x])
