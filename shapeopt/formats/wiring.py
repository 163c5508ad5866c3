"""Tell whether two models are the same up to names and order."""

import math
from collections import ChainMap, Counter
from collections.abc import Hashable

from onnx import GraphProto

from shapeopt.formats.walk import subgraphs

LONGEST_OPERAND = 16  # elements; a larger constant is a weight, not a way to spell axes or sizes


def same_wiring(a: GraphProto, b: GraphProto) -> bool:
    """The same operators, connected the same way, and weights of the same types.

    For two models of one function, the rest is spelling.
    """
    numbers: dict[Hashable, int] = {}
    return _Wiring(numbers).of_model(a) == _Wiring(numbers).of_model(b)


class _Wiring:
    def __init__(self, numbers: dict[Hashable, int]) -> None:
        self.numbers = numbers  # the same for nodes that are wired the same
        self.weights: Counter[Hashable] = Counter()

    def of_model(self, graph: GraphProto) -> tuple[Hashable, Counter[Hashable]]:
        return self._graph(graph, ChainMap()), self.weights

    def _graph(self, graph: GraphProto, outer: ChainMap[str, Hashable]) -> Hashable:
        own: dict[str, Hashable] = {v.name: ("input", len(outer.maps), index) for index, v in enumerate(graph.input)}
        values = outer.new_child(own)
        nodes: Counter[int] = Counter()
        tensors = list(graph.initializer)
        for node in graph.node:
            if node.op_type == "Constant":
                tensors.extend(attribute.t for attribute in node.attribute)
                continue
            bodies = frozenset(self._graph(body, values) for body in subgraphs(node))
            sources = filter(None, [own.get(name) or outer.get(name) for name in node.input])
            number = self.numbers.setdefault((node.op_type, node.domain, (*sources,), bodies), len(self.numbers))
            nodes[number] += 1
            own |= {name: (number, index) for index, name in enumerate(node.output) if name}
        self.weights.update((t.data_type, *t.dims) for t in tensors if math.prod(t.dims) > LONGEST_OPERAND)
        return frozenset(nodes.items()), tuple(values.get(value.name) for value in graph.output)
