"""Bring tensors out of the bodies of If and Loop nodes, where they cannot be watched."""

from collections.abc import Iterator, Sequence

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from shapeopt.formats.edits.opsets import opset_of
from shapeopt.formats.walk import subgraphs
from shapeopt.runtime.dataflow import Dataflow

Nest = tuple[tuple[NodeProto, GraphProto], ...]  # the nodes that enclose a node, with their bodies, outermost first

_LEAST_OPSET = 11  # before it, both branches of an If must give one shape


def nests(flow: Dataflow) -> dict[int, Nest]:
    """By index in `flow.nodes`, for the nodes whose operands can be watched. In the main graph, a nest is empty."""

    def walk(graph: GraphProto, nest: Nest) -> Iterator[Nest]:
        for node in graph.node:
            yield nest
            for body in subgraphs(node):
                yield from walk(body, (*nest, (node, body)))

    opset = opset_of(flow.model.proto)
    exits = ("If", "Loop") if opset >= _LEAST_OPSET else ()
    return {i: nest for i, nest in enumerate(walk(flow.graph, ())) if all(node.op_type in exits for node, _ in nest)}


def bring_out(main: GraphProto, nest: Nest, tensor: str, name: str) -> None:
    """Edit `main`, so that its tensor `name` lists as floats all the values that `tensor` takes in a run."""
    graphs = [main, *(body for _, body in nest)]
    names = [name, *(f"{name}#{depth}" for depth in range(1, len(graphs)))]
    graphs[-1].node.extend(
        [
            _constant(f"{name}#flat", TensorProto.INT64, [-1]),
            helper.make_node("Cast", [tensor], [f"{name}#float"], to=TensorProto.FLOAT),
            helper.make_node("Reshape", [f"{name}#float", f"{name}#flat"], [names[-1]]),
        ]
    )
    for graph, (node, body), outer, inner in zip(graphs, nest, names, names[1:]):
        if node.op_type == "If":
            _through_if(node, body, inner, outer)
        else:
            graph.node.append(nothing(f"{inner}#start"))
            _through_loop(node, body, inner, outer)


def nothing(name: str) -> NodeProto:
    """What is brought out of a body that does not run."""
    return _constant(name, TensorProto.FLOAT, [])


def _through_if(node: NodeProto, body: GraphProto, inner: str, outer: str) -> None:
    node.output.append(outer)
    for branch in subgraphs(node):
        branch.output.append(_floats(inner))
        if branch is not body:
            branch.node.append(nothing(inner))


def _through_loop(node: NodeProto, body: GraphProto, inner: str, outer: str) -> None:
    """A carried value, since the scan outputs of a Loop cannot change their size."""
    carried = len(body.input) - 2
    node.input.extend([*[""] * (len(body.input) - len(node.input)), f"{inner}#start"])
    node.output.insert(carried, outer)
    body.input.append(_floats(f"{inner}#before"))
    body.node.append(helper.make_node("Concat", [f"{inner}#before", inner], [f"{inner}#after"], axis=0))
    body.output.insert(1 + carried, _floats(f"{inner}#after"))


def _floats(name: str) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [None])


def _constant(name: str, kind: int, values: Sequence[int]) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=helper.make_tensor(name, kind, [len(values)], values))
