"""The figures of a model, each in one linear pass."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from shapeopt.formats.disk import wire
from shapeopt.formats.domains import operator_name
from shapeopt.formats.lift.known import MERGE_DUPLICATES
from shapeopt.formats.model import Model
from shapeopt.formats.profile import size_profile
from shapeopt.formats.walk import all_nodes
from shapeopt.formats.writing import serialize
from shapeopt.ir.graph import Graph
from shapeopt.ir.operators import written_operators
from shapeopt.report.data import AddedNodes, Figures
from shapeopt.rewrite.registry import RULES
from shapeopt.rewrite.trace import Firing
from shapeopt.schedule import summary
from shapeopt.schedule.storage import RESHAPES


def figures(model: Model, graph: Graph, file_bytes: int, firings: Iterable[Firing] = ()) -> Figures:
    """`graph` is the UOp form of `model`, less the duplicates that lifting has merged in `firings`."""
    operators = tally(operator_name(node) for node in all_nodes(model.proto.graph))
    operators.pop("Constant", None)  # a weight by another spelling
    kernels = sum(count for name, count in operators.items() if name not in (*RESHAPES, "Identity"))
    twins = (u for firing in firings if firing.rule == MERGE_DUPLICATES.name for u in firing.removed)
    return Figures(sum(operators.values()), operators, file_bytes, *summary.figures(graph, twins), kernels)


def assumed_sizes(model: Model, given: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """What the size profile takes each dynamic axis of an input to be, under its name if it has one."""
    graph = model.proto.graph
    profile, sizes = size_profile(graph, given), dict[str, int]()
    for value in graph.input:
        for index, (axis, size) in enumerate(zip(value.type.tensor_type.shape.dim, profile.get(value.name, ()))):
            if not axis.HasField("dim_value") or axis.dim_value < 0:
                name = axis.dim_param.strip("?")
                sizes[name if name and sizes.get(name, size) == size else f"{value.name}[{index}]"] = size
    return sizes


def added_nodes(firings: Iterable[Firing]) -> list[AddedNodes]:
    """The rules that add more nodes than they remove, the one that adds most first."""
    counts: Counter[str] = Counter()
    for firing in firings:
        old, new = (sum(len(written_operators(u)) for u in side) for side in (firing.removed, firing.added))
        counts[firing.rule] += new - old
    return [AddedNodes(rule, count, RULES[rule].doc.partition("\n")[0]) for rule, count in (+counts).most_common()]


def stored_bytes(model: Model) -> int:
    """The size of the files that `model` was loaded from, or would have been."""
    if model.path is None:
        return inline_bytes(model)
    return sum(path.stat().st_size for path in {model.path, *(file.path for file in model.data_files.values())})


def inline_bytes(model: Model) -> int:
    return wire.total_size(serialize.with_inline_weights(model))


def tally(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(names).most_common())
