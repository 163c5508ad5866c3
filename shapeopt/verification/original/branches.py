"""See which branches of its If nodes a model takes."""

from collections.abc import Sequence

from onnx import GraphProto

from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.feeds.conditions import taken
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Values
from shapeopt.verification.cutting import bodies, cut


def watched(runnable: Runnable) -> tuple[Runnable, list[str]]:
    """`runnable` with an output for the condition of each If, and their names."""
    if not (conditions := _conditions(runnable.flow)):
        return runnable, []
    runnable = runnable.copy()
    nests = bodies.nests(runnable.flow)
    for index, name in conditions.items():
        if nests[index]:
            bodies.bring_out(runnable.flow.graph, nests[index], runnable.flow.nodes[index].input[0], name)
    names = list(dict.fromkeys(conditions.values()))
    return runnable.probing(names), names


def unreached(flow: Dataflow, runs: Sequence[Values]) -> list[tuple[str, GraphProto]]:
    """The branches that no run took, each with its description. Those nested in them are not listed again."""
    conditions = _conditions(flow)
    seen = taken(conditions.values(), runs)
    found = []
    for index, name in conditions.items():
        for branch in (node := flow.nodes[index]).attribute:
            then = branch.name == "then_branch"
            if (name, then) not in seen and (name, not then) in seen:
                found.append((f"{branch.name} of {cut.describe(node)}", branch.g))
    return found


def _conditions(flow: Dataflow) -> dict[int, str]:
    """By index in `flow.nodes`. The names count Ifs only, so a cut leaves them as they are."""
    ifs = ((index, nest) for index, nest in bodies.nests(flow).items() if flow.nodes[index].op_type == "If")
    return {
        index: f"condition#{turn}" if nest else flow.nodes[index].input[0] for turn, (index, nest) in enumerate(ifs)
    }
