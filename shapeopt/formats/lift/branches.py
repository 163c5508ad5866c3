"""Decide an If by what follows it.

PyTorch writes `squeeze(axis)` as an If whose branches differ in rank. Where one branch hands a later operator
a rank that it rejects, every run that succeeds takes the other.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field

from shapeopt.formats.lift.call import Call

MOST_TRIALS = 16
MOST_TRIED_NODES = 50_000  # each trial lifts the whole model
# onnxruntime takes a vector for a Gemm's first operand.
RANKS = {"LSTM": (3,), "GRU": (3,), "RNN": (3,), "Gemm": (1, 2), "DepthToSpace": (4,), "SpaceToDepth": (4,)}


@dataclass
class Branches:
    """What one lift assumed about Ifs, and what it found. Graphs and Ifs are named by their paths."""

    taken: dict[Hashable, bool] = field(default_factory=dict)
    doubtful: dict[Hashable, Hashable] = field(default_factory=dict)  # from an If to the graph that it is in
    demanding: set[Hashable] = field(default_factory=set)  # graphs in which a rank that matters is not known
    failing: set[Hashable] = field(default_factory=set)  # graphs that cannot run to their end

    def check_rank(self, call: Call, graph: Hashable) -> None:
        if ranks := _accepted_ranks(call):
            if call.x.type.shape is None:
                self.demanding.add(graph)
            elif call.x.rank not in ranks:
                self.failing.add(graph)

    def worth_trying(self) -> list[Hashable]:
        return [key for key, graph in self.doubtful.items() if graph in self.demanding]


def _accepted_ranks(call: Call) -> Collection[int] | None:
    """Of the first input; None if any will do."""
    op_type = call.node.op_type
    if op_type in ("Conv", "ConvTranspose") and (weight := call.input(1)) and weight.type.shape is not None:
        return (weight.rank,)
    if op_type == "Transpose" and "perm" in call.attrs:
        return (len(call.attrs["perm"]),)
    return RANKS.get(op_type)


def decide(found: Branches, trial: Callable[[dict[Hashable, bool]], Branches], nodes: int) -> dict[Hashable, bool]:
    """The branches that must be taken. `trial` lifts the model, which has so many `nodes`, under assumptions."""
    tried: set[Hashable] = set()
    most = min(MOST_TRIALS, MOST_TRIED_NODES // max(2 * nodes, 1))
    while len(tried) < most and (left := [key for key in found.worth_trying() if key not in tried]):
        tried.add(key := left[0])
        outcomes = [trial(found.taken | {key: choice}) for choice in (False, True)]
        running = [outcome for outcome in outcomes if found.doubtful[key] not in outcome.failing]
        if len(running) == 1:
            found = running[0]
    return found.taken
