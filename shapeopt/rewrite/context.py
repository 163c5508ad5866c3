"""What one run asks of its rewrites."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from shapeopt.rewrite.registry import Rule
from shapeopt.rewrite.target import Target
from shapeopt.rewrite.trace import Site


@dataclass(frozen=True)
class Context:
    target: Target
    enabled: Callable[[Rule], bool]
    growth: int = 0  # the bytes by which constants may grow, in all
    firings: int | None = None  # after this many nothing more is changed, which is how a fault is bisected
    rank: int | None = None
    forbidden: frozenset[str] = frozenset()
    may_read_sizes: bool = True  # otherwise reading one more size would take a forbidden operator
    left_out: frozenset[Site] = frozenset()  # rewrites that verification found at fault
    picks: Mapping[str, str] | None = None  # the alternative for some choices, by key. None if the clock has no say
    deploys: bool = False  # an alternative that is known to win, and adds no weights, is taken without a pick
    tiles: bool = False  # otherwise the alternatives of the `tile` stage are only listed, and wait for the last run
