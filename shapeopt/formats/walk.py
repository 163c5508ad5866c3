"""Walk a graph and the graphs nested in it."""

from collections.abc import Iterator

from onnx import FunctionProto, GraphProto, NodeProto


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """The bodies of `node`, in the order of its attributes."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """`graph` and every graph nested in it, outer ones first."""
    yield graph
    for node in graph.node:
        for body in subgraphs(node):
            yield from all_graphs(body)


def all_nodes(graph: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    """The nodes of `graph`, each followed by those of its bodies."""
    for node in graph.node:
        yield node
        for body in subgraphs(node):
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
