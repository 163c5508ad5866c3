"""The figures of a model, each in one linear pass."""

from collections import Counter
from collections.abc import Iterable

from shapeopt.formats import serialize, wire
from shapeopt.formats.domains import operator_name
from shapeopt.formats.model import Model
from shapeopt.formats.walk import all_nodes
from shapeopt.ir.graph import Graph
from shapeopt.report.data import Figures
from shapeopt.schedule import summary


def figures(model: Model, graph: Graph, file_bytes: int) -> Figures:
    """`graph` is the UOp form of `model`."""
    operators = tally(operator_name(node) for node in all_nodes(model.proto.graph))
    operators.pop("Constant", None)  # a weight by another spelling
    return Figures(sum(operators.values()), operators, file_bytes, *summary.figures(graph))


def stored_bytes(model: Model) -> int:
    """The size of the files that `model` was loaded from, or would have been."""
    if model.path is None:
        return inline_bytes(model)
    return sum(path.stat().st_size for path in {model.path, *(file.path for file in model.data_files.values())})


def inline_bytes(model: Model) -> int:
    return wire.total_size(serialize.with_inline_weights(model))


def tally(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(names).most_common())
