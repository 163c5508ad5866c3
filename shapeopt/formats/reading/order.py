"""Put nodes in topological order, and refuse a graph that has none."""

from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto

from shapeopt.formats.reading.validate import Malformed
from shapeopt.formats.walk import all_nodes, given_names, subgraphs

_GIVEN = -1  # the producer of a value that is there before the first node


def sort_nodes(model: ModelProto) -> None:
    """Sort every graph and function in place. A node moves up only if an earlier one needs it."""
    _refuse_recursion(model.functions)
    _refuse_undefined(_sort_graph(model.graph), "the graph")
    for function in model.functions:
        _refuse_undefined(_sort(function, function.input, function.output), f"function {function.name!r}")


def _sort_graph(graph: GraphProto) -> list[str]:
    return _sort(graph, given_names(graph), [value.name for value in graph.output])


def _sort(graph: GraphProto | FunctionProto, given: Iterable[str], results: Iterable[str]) -> list[str]:
    """Sort `graph` and its bodies, and give the names that they read and do not define."""
    nodes = graph.node[:]
    producers = dict.fromkeys(("", *given), _GIVEN)
    reads: list[list[str]] = []
    awaited: list[str] = []  # read before any node has made it
    for index, node in enumerate(nodes):
        names = node.input[:]
        for body in subgraphs(node):
            names += _sort_graph(body)
        reads.append(names)
        awaited += [name for name in names if name not in producers]
        for name in filter(None, node.output[:]):
            if name in producers:
                raise Malformed(f"{name!r} is defined twice, the second time by {_describe(node)}")
            producers[name] = index
    if any(name in producers for name in awaited):
        needs = [sorted(producers.get(name, _GIVEN) for name in names) for names in reads]
        places = {id(nodes[index]): place for place, index in enumerate(_needed_first(nodes, needs))}
        graph.node.sort(key=lambda node: places[id(node)])
    return [name for name in dict.fromkeys((*awaited, *results)) if name not in producers]


def _needed_first(nodes: Sequence[NodeProto], needs: Sequence[Sequence[int]]) -> list[int]:
    """The indices of `nodes`, each after those that it needs, by a depth-first search."""
    order: list[int] = []
    done = {_GIVEN}
    for root in range(len(nodes)):
        path = {} if root in done else {root: iter(needs[root])}
        while path:
            index = next(reversed(path))
            needed = next((other for other in path[index] if other not in done), None)
            if needed is None:
                path.popitem()
                done.add(index)
                order.append(index)
            elif needed in path:
                raise Malformed(f"the graph has a cycle through {_describe(nodes[needed])}")
            else:
                path[needed] = iter(needs[needed])
    return order


def _refuse_undefined(names: list[str], reader: str) -> None:
    if names:
        raise Malformed(f"{reader} uses {names[0]!r}, which no input, initializer or node defines")


def _refuse_recursion(functions: Iterable[FunctionProto]) -> None:
    calls = {
        (function.domain, function.name, function.overload): [
            (node.domain, node.op_type, node.overload) for node in all_nodes(function)
        ]
        for function in functions
    }
    try:
        TopologicalSorter(calls).prepare()
    except CycleError as error:
        _, name, _ = error.args[1][0]
        raise Malformed(f"function {name!r} calls itself") from None


def _describe(node: NodeProto) -> str:
    if node.name:
        return f"the {node.op_type} node {node.name!r}"
    return f"the {node.op_type} node that makes {', '.join(map(repr, node.output))}"
