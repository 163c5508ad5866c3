"""Decide an If by what follows it.

PyTorch writes `squeeze(axis)` as an If whose branches differ in rank. Where one branch hands a later operator
a rank that it rejects, every run that succeeds takes the other.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from shapeopt.formats.lift.call import Call

MOST_TRIALS = 16
RANKS = {"LSTM": 3, "GRU": 3, "RNN": 3, "Gemm": 2, "DepthToSpace": 4, "SpaceToDepth": 4}


@dataclass
class Branches:
    """What one lift assumed about Ifs, and what it found. Graphs and Ifs are named by their paths."""

    taken: dict[Hashable, bool] = field(default_factory=dict)
    doubtful: dict[Hashable, Hashable] = field(default_factory=dict)  # from an If to the graph that it is in
    failing: set[Hashable] = field(default_factory=set)  # graphs that cannot run to their end


def has_wrong_rank(call: Call) -> bool:
    x, weight, op_type = call.input(0), call.input(1), call.node.op_type
    if not x or x.type.shape is None:
        return False
    if op_type in ("Conv", "ConvTranspose") and weight and weight.type.shape is not None:
        return x.rank != weight.rank
    if op_type == "Transpose" and "perm" in call.attrs:
        return x.rank != len(call.attrs["perm"])
    return x.rank != RANKS.get(op_type, x.rank)


def decide(found: Branches, trial: Callable[[dict[Hashable, bool]], Branches]) -> dict[Hashable, bool]:
    """The branches that must be taken. `trial` lifts the model under assumptions."""
    tried: set[Hashable] = set()
    while len(tried) < MOST_TRIALS and (left := [key for key in found.doubtful if key not in tried]):
        tried.add(key := left[0])
        outcomes = {choice: trial(found.taken | {key: choice}) for choice in (False, True)}
        running = [outcome for outcome in outcomes.values() if found.doubtful[key] not in outcome.failing]
        if len(running) == 1:
            found = running[0]
    return found.taken
