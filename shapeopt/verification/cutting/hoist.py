"""Make the body of an unknown operator run by itself, since a tool may rewrite it like any other graph."""

from collections.abc import Collection

from onnx import GraphProto, NodeProto, helper

from shapeopt.formats.domains import operator_name
from shapeopt.formats.walk import all_graphs, all_nodes, given_names, subgraphs
from shapeopt.runtime.runnable import Runnable
from shapeopt.verification.cutting import bodies


def hoisted(runnable: Runnable, operators: Collection[str]) -> Runnable:
    """The nodes of each such body come before their operator, which reads their results as further operands.

    The body's inputs come from a second node of that operator, so they get stand-ins as its outputs do.
    """
    turn = 0
    while operators and (index := _first_with_body(runnable, operators)) is not None:
        runnable = runnable.copy()
        nest = bodies.nests(runnable.flow)[index]
        graph, node = nest[-1][1] if nest else runnable.flow.graph, runnable.flow.nodes[index]
        place, operands, before = [each is node for each in graph.node].index(True), list(node.input), []
        for body in subgraphs(node):
            _prefix_names(body, f"body#{(turn := turn + 1)}#")
            if inputs := [value.name for value in body.input]:
                before.append(helper.make_node(node.op_type, operands, inputs, domain=node.domain))
            before += body.node
            graph.initializer.extend(body.initializer)
            graph.value_info.extend(body.input)
            node.input.extend(value.name for value in body.output)
        for each in reversed(before):
            graph.node.insert(place, each)
        for attribute in node.attribute:
            attribute.ClearField("g")
            attribute.ClearField("graphs")
        runnable = Runnable(runnable.model, None, runnable.watched)
    return runnable


def _first_with_body(runnable: Runnable, operators: Collection[str]) -> int | None:
    def is_wanted(node: NodeProto) -> bool:
        return operator_name(node) in operators and any(True for _ in subgraphs(node))

    return next((index for index in bodies.nests(runnable.flow) if is_wanted(runnable.flow.nodes[index])), None)


def _prefix_names(body: GraphProto, prefix: str) -> None:
    own = (given_names(body) | {name for node in body.node for name in node.output}) - {""}

    def renamed(name: str) -> str:
        return prefix + name if name in own else name

    for graph in all_graphs(body):
        for value in (*graph.input, *graph.output, *graph.value_info):
            value.name = renamed(value.name)
        for tensor in graph.initializer:
            tensor.name = renamed(tensor.name)
    for node in all_nodes(body):
        node.input[:], node.output[:] = list(map(renamed, node.input)), list(map(renamed, node.output))
        node.name = node.name and prefix + node.name
