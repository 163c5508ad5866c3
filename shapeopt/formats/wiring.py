"""Tell whether two models are the same up to names and order."""

from collections import Counter
from collections.abc import Hashable

from onnx import GraphProto

from shapeopt.formats.walk import subgraphs


def same_wiring(a: GraphProto, b: GraphProto) -> bool:
    """The same operators, connected the same way. For two models of one function, the rest is spelling."""
    numbers: dict[Hashable, int] = {}
    return _wiring(a, {}, numbers) == _wiring(b, {}, numbers)


def _wiring(graph: GraphProto, outer: dict[str, Hashable], numbers: dict[Hashable, int]) -> Hashable:
    values = outer | {value.name: ("input", len(outer) > 0, index) for index, value in enumerate(graph.input)}
    nodes: Counter[int] = Counter()
    for node in graph.node:
        if node.op_type != "Constant":
            bodies = frozenset(_wiring(body, values, numbers) for body in subgraphs(node))
            key = node.op_type, node.domain, tuple(values[name] for name in node.input if name in values), bodies
            number = numbers.setdefault(key, len(numbers))
            nodes[number] += 1
            values |= {name: (number, index) for index, name in enumerate(node.output) if name}
    return frozenset(nodes.items()), tuple(values.get(value.name) for value in graph.output)
