"""Tell whether two models are the same up to names and order."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, MutableMapping
from functools import cache, partial

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, ValueInfoProto, helper

from shapeopt.formats.lift.statements import CONSTANT_TYPES, domain_of, opset_versions
from shapeopt.formats.model import SMALL_BYTES, Model
from shapeopt.formats.walk import all_graphs, all_nodes, declarations
from shapeopt.ir.tensor import Contents, Tensor

LONGEST_OPERAND = 16  # the elements of a constant that sizes are computed from

SIZE_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Min", "Max", "Equal", "Where", "Cast"}
SIZE_OPERATORS = SIZE_ARITHMETIC | {"Gather", "Slice", "Concat", "Reshape", "Squeeze", "Unsqueeze"}
SIZE_READERS = {"Shape", "Size"}
SIZES = "sizes"  # stands for any value that is computed from shapes

Values = MutableMapping[str, Hashable]  # what computes each tensor in scope


def same_model(a: Model, b: Model) -> bool:
    """The same operators with the same attributes and weights, connected the same way.

    A Constant node counts as an initializer. Weights are read only if all else is the same.
    """
    if _operators(a) != _operators(b):
        return False
    all_values = cache(partial(_all_values, Contents()))
    return _agree(a, b, _operand_values, hides_sizes=False) and _agree(a, b, all_values, hides_sizes=False)


def gains_nothing(given: Model, written: Model) -> bool:
    """Whether `written`, which computes the same function, is no better than `given`. No weight is read.

    Other values in the weights are no gain: rules that undo each other round them a little more in every run.
    Nor is another way to compute sizes that is no shorter: it hangs on what lifting knew of this spelling of the model.
    """
    if given.proto == written.proto:
        return True
    before, after = _operators(given), _operators(written)
    if before.total() > after.total() or not {*(before - after), *(after - before)} <= SIZE_READERS | SIZE_OPERATORS:
        return False
    return _agree(given, written, _operand_values, hides_sizes=True) and _is_as_tidy(given, written)


def _agree(a: Model, b: Model, content: Callable[[Tensor], Hashable], *, hides_sizes: bool) -> bool:
    numbers: dict[Hashable, int] = {}
    first, second = (_Wiring(model, numbers, content, hides_sizes).signature() for model in (a, b))
    return first == second and opset_versions(a.proto) == opset_versions(b.proto)


def _operand_values(tensor: Tensor) -> Hashable:
    """Those of a constant that is no weight, such as axes or an exponent."""
    is_weight = tensor.nbytes > SMALL_BYTES or (tensor.dtype.kind not in "biu" and tensor.size > 1)
    return None if is_weight or tensor.dtype.hasobject else tensor.array().tobytes()


def _is_as_tidy(given: Model, written: Model) -> bool:
    """Whether writing the same model had no Constant node or unused constant to drop, and nothing to correct."""
    if _outline(given) != _outline(written):
        return False
    old, new = (declarations(model.proto.graph) for model in (given, written))
    return not any(_contradicts(old[name], new[name]) for name in old.keys() & new.keys())


def _outline(model: Model) -> tuple[Counter[Hashable], int]:
    def of(graph: GraphProto) -> Hashable:
        names = [node.name for node in graph.node if node.name]
        outputs = tuple(value.type.SerializeToString() for value in graph.output)
        constants = sum(node.op_type == "Constant" for node in graph.node)
        return constants, len(names) - len(set(names)), outputs

    graphs = list(all_graphs(model.proto.graph))
    read = {name for node in all_nodes(model.proto.graph) for name in node.input[:]}
    unread = sum(tensor.name not in read for graph in graphs for tensor in graph.initializer)
    return Counter(map(of, graphs)), unread


def _contradicts(a: ValueInfoProto, b: ValueInfoProto) -> bool:
    sizes = zip(a.type.tensor_type.shape.dim, b.type.tensor_type.shape.dim)
    return any(m.HasField("dim_value") and n.HasField("dim_value") and m.dim_value != n.dim_value for m, n in sizes)


def _operators(model: Model) -> Counter[str]:
    counts = Counter([node.op_type for node in all_nodes(model.proto.graph)])
    del counts["Constant"]
    return counts


def _all_values(contents: Contents, tensor: Tensor) -> Hashable:
    if tensor.dtype.hasobject:
        return tuple(tensor.array().flat)
    return tensor.array().tobytes() if tensor.nbytes <= SMALL_BYTES else contents.first_like(tensor)


class _Wiring:
    def __init__(
        self, model: Model, numbers: dict[Hashable, int], content: Callable[[Tensor], Hashable], hides_sizes: bool
    ) -> None:
        self.model, self.content, self.hides_sizes = model, content, hides_sizes
        self.integers: set[Hashable] = {SIZES, None}  # what sizes may be computed from
        self.numbers = numbers  # the same for nodes that compute the same
        self.weights: Counter[Hashable] = Counter()
        self.depth = 0  # of the body that is being read

    def signature(self) -> Hashable:
        return self._graph(self.model.proto.graph, {}), frozenset(self.weights.items())

    def _graph(self, graph: GraphProto, outer: Values) -> Hashable:
        own = {tensor.name: self._tensor(self.model.tensor(tensor)) for tensor in graph.initializer}
        own |= {tensor.values.name: tensor.SerializeToString() for tensor in graph.sparse_initializer}
        own |= {v.name: ("input", self.depth, index, own.get(v.name)) for index, v in enumerate(graph.input)}
        values = ChainMap(own, outer) if self.depth else own  # a ChainMap is slow to read
        nodes: Counter[int] = Counter()
        for node in graph.node:
            if node.op_type == "Constant" and not domain_of(node.domain):
                own[node.output[0]] = self._constant(node.attribute[0])
                continue
            if self.hides_sizes and self._computes_sizes(node, values):
                own[node.output[0]] = SIZES
                continue
            number = self.numbers.setdefault(self._node(node, values), len(self.numbers))
            nodes[number] += 1
            own |= {name: (number, index) for index, name in enumerate(node.output[:]) if name}
        return frozenset(nodes.items()), tuple(values.get(value.name) for value in graph.output)

    def _computes_sizes(self, node: NodeProto, values: Values) -> bool:
        if node.op_type not in SIZE_OPERATORS:
            return node.op_type in SIZE_READERS
        sources = {values.get(name) for name in node.input[:]}
        return SIZES in sources and sources <= self.integers

    def _node(self, node: NodeProto, values: Values) -> Hashable:
        sources = list(map(values.get, node.input[:]))
        while sources and sources[-1] is None:
            sources.pop()
        is_sized = node.op_type == "Reshape" and SIZES in sources  # its `allowzero` is part of how sizes are said
        attributes = frozenset((a.name, self._attribute(a, values)) for a in node.attribute[:] if not is_sized)
        return node.op_type, domain_of(node.domain), node.overload, tuple(sources), attributes

    def _attribute(self, attribute: AttributeProto, values: Values) -> Hashable:
        if attribute.HasField("g") or attribute.graphs:
            self.depth += 1
            bodies = tuple(self._graph(body, values) for body in attribute.graphs or [attribute.g])
            self.depth -= 1
            return bodies
        if attribute.HasField("t"):
            return self._tensor(self.model.tensor(attribute.t))
        return attribute.SerializeToString()

    def _constant(self, value: AttributeProto) -> Hashable:
        if value.name in CONSTANT_TYPES:
            return self._tensor(Tensor.of(np.array(helper.get_attribute_value(value), CONSTANT_TYPES[value.name])))
        return self._attribute(value, {})

    def _tensor(self, tensor: Tensor) -> Hashable:
        key = tensor.dtype, tensor.shape, self.content(tensor)
        if tensor.nbytes > SMALL_BYTES:  # smaller ones are interned by value, so no rule merges them
            self.weights[key] += 1
        elif tensor.dtype.kind == "i" and tensor.size <= LONGEST_OPERAND:
            self.integers.add(key)
        return key
