"""Walk a graph and the graphs nested in it."""

from collections import Counter
from collections.abc import Iterable, Iterator

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
)

from shapeopt.formats.domains import DEFAULT_DOMAIN


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """The bodies of `node`, in the order of its attributes."""
    for attribute in node.attribute[:]:  # a slice is quicker to go through than protobuf's own list
        if attribute.HasField("g"):
            yield attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from attribute.graphs


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """`graph` and every graph nested in it, outer ones first."""
    yield graph
    for node in graph.node:
        for body in subgraphs(node) if node.attribute else ():
            yield from all_graphs(body)


def all_nodes(graph: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    """The nodes of `graph`, each followed by those of its bodies."""
    for node in graph.node:
        yield node
        for body in subgraphs(node) if node.attribute else ():
            yield from all_nodes(body)


def given_names(graph: GraphProto) -> set[str]:
    """The names that `graph` defines before its first node."""
    return {
        *(value.name for value in graph.input),
        *(tensor.name for tensor in graph.initializer),
        *(tensor.values.name for tensor in graph.sparse_initializer),
    }


def captured_names(graph: GraphProto) -> list[str]:
    """The names that `graph` and its bodies read from enclosing graphs, in the order of their first use."""
    defined = given_names(graph) | {""}
    used: list[str] = []
    for node in graph.node:
        used += node.input
        for body in subgraphs(node):
            used += captured_names(body)
        defined.update(node.output)
    used += (value.name for value in graph.output)
    return [name for name in dict.fromkeys(used) if name not in defined]


def declarations(graph: GraphProto) -> dict[str, ValueInfoProto]:
    """What is declared about the results of nodes, in bodies too, where a name stands for only one of them."""
    graphs = list(all_graphs(graph))
    values = {value.name: value for each in graphs for value in (*each.value_info, *each.output)}
    if len(graphs) == 1:
        return values
    uses = Counter(name for each in graphs for node in each.node for name in node.output)
    return {name: value for name, value in values.items() if uses[name] <= 1}


def all_tensors(model: ModelProto) -> Iterator[tuple[TensorProto, bool]]:
    """Every tensor, and whether it is a weight: an initializer or a Constant's value, in the graph or its bodies."""
    yield from _graph_tensors(model.graph, weights=True)
    for function in model.functions:
        yield from _attribute_tensors(function.attribute_proto, constant=False, weights=False)
        yield from _node_tensors(function.node, weights=False)
    for training in model.training_info:
        yield from _graph_tensors(training.initialization, weights=False)
        yield from _graph_tensors(training.algorithm, weights=False)


def _graph_tensors(graph: GraphProto, weights: bool) -> Iterator[tuple[TensorProto, bool]]:
    yield from ((tensor, weights) for tensor in graph.initializer)
    yield from _sparse_parts(graph.sparse_initializer)
    yield from _node_tensors(graph.node, weights)


def _node_tensors(nodes: Iterable[NodeProto], weights: bool) -> Iterator[tuple[TensorProto, bool]]:
    for node in nodes:
        if attributes := node.attribute:
            constant = node.op_type == "Constant" and node.domain in DEFAULT_DOMAIN
            yield from _attribute_tensors(attributes, constant, weights)


def _attribute_tensors(
    attributes: Iterable[AttributeProto], constant: bool, weights: bool
) -> Iterator[tuple[TensorProto, bool]]:
    for attribute in attributes:
        match attribute.type:
            case AttributeProto.TENSOR if attribute.HasField("t"):
                yield attribute.t, constant and weights
            case AttributeProto.TENSORS:
                yield from ((tensor, False) for tensor in attribute.tensors)
            case AttributeProto.SPARSE_TENSOR | AttributeProto.SPARSE_TENSORS:
                yield from _sparse_parts([attribute.sparse_tensor, *attribute.sparse_tensors])
            case AttributeProto.GRAPH | AttributeProto.GRAPHS:
                for body in (attribute.g, *attribute.graphs):
                    yield from _graph_tensors(body, weights)


def _sparse_parts(tensors: Iterable[SparseTensorProto]) -> Iterator[tuple[TensorProto, bool]]:
    return ((part, False) for sparse in tensors for part in (sparse.values, sparse.indices))
