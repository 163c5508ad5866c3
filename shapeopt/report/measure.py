"""The figures of a model, each in one linear pass."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from shapeopt.formats.disk import wire
from shapeopt.formats.domains import operator_name
from shapeopt.formats.lift.known import MERGE_DUPLICATES
from shapeopt.formats.model import Model
from shapeopt.formats.walk import all_nodes
from shapeopt.formats.writing import serialize
from shapeopt.ir import dim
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
    return Figures(
        sum(operators.values()), operators, file_bytes, *summary.figures(graph, twins), kernels, _knows_sizes(graph)
    )


def _knows_sizes(graph: Graph) -> bool:
    """Whether every tensor's size follows from those of the inputs."""
    shapes = {u.type.shape for each in graph.nested() for u in each.order if u.type.dtype is not None}
    given = {symbol for param in graph.params for size in param.type.shape or () for symbol in dim.symbols(size)}
    return all(shape is not None and all(dim.symbols(size) <= given for size in shape) for shape in shapes)


def assumed_sizes(model: Model, graph: Graph, given: Mapping[str, Sequence[int]]) -> tuple[dict[str, int], list[str]]:
    """What the figures take each dynamic axis of an input to be, under its name if it has one, and which are guesses.

    `graph` is the UOp form of `model`. It knows the sizes that the operators leave no choice about.
    """
    axes = [
        (value.name, index, axis.dim_param.strip("?"), size)
        for value, param in zip(model.proto.graph.input, graph.params)
        for index, (axis, size) in enumerate(zip(value.type.tensor_type.shape.dim, param.type.shape or ()))
        if not axis.HasField("dim_value") or axis.dim_value < 0
    ]
    named = {name for tensor, _, name, _ in axes if tensor in given and name}
    told = {
        symbol for tensor, _, name, size in axes if tensor in given or name in named for symbol in dim.symbols(size)
    }
    sizes, guessed = dict[str, int](), dict[str, None]()
    for tensor, index, name, size in axes:
        key = name if name and sizes.get(name, dim.typical(size)) == dim.typical(size) else f"{tensor}[{index}]"
        sizes[key] = dim.typical(size)
        if not dim.symbols(size) <= told:
            guessed[key] = None
    return sizes, list(guessed)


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
