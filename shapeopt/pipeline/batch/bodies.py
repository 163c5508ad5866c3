"""How values get into and out of the bodies of If, Loop and Scan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnx import GraphProto

from shapeopt.formats.walk import all_graphs
from shapeopt.ir.args import Node
from shapeopt.ir.graph import Graph
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.pipeline.batch.independent_axes import Links, without_axis
from shapeopt.pipeline.editing import attributes


class Wire(NamedTuple):
    """`target` has the values of `source`, or one slice of them in each iteration, or those of all iterations."""

    source: UOp
    target: UOp
    links: Links
    operand: int | None = None  # the position of `source` among the node's sources,
    output: tuple[int, int] | None = None  # or else the body that gives it, and its position among the outputs


def control_flow(u: UOp) -> Node | None:
    """The If, Loop or Scan that `u` is, or is an output of."""
    node = (u.src[0] if u.op is Op.PICK else u).arg
    if not isinstance(node, Node) or not node.bodies or node.domain:
        return None
    return node if node.op_type in ("If", "Loop") or (node.op_type == "Scan" and u.arena.dialect.opset >= 9) else None


def wires(u: UOp) -> list[Wire]:
    """Of a node. Its condition and its trip count have none."""
    if u.op is Op.PICK or not (node := control_flow(u)):
        return []
    graphs, results, given = [body.graph for body in node.bodies], u.arena.node(node, u.src), len(u.src) - node.captures
    captures = [capture for graph in graphs for capture in graph.captures]
    found = [Wire(u.src[i], capture, _same(capture), operand=i) for i, capture in enumerate(captures, given)]
    if node.op_type == "If":
        pairs = ((b, i, x) for b, graph in enumerate(graphs) for i, x in enumerate(graph.outputs))
        return found + [Wire(x, results[i], _same(x), output=(b, i)) for b, i, x in pairs]
    (body,), attrs, is_loop = graphs, attributes(node), int(node.op_type == "Loop")
    scanned = attrs.get("num_scan_inputs", 0)
    carried = body.params[2 * is_loop : given - scanned]
    for i, param in enumerate(carried):
        found.append(Wire(u.src[2 * is_loop + i], param, _same(param), operand=2 * is_loop + i))
        found.append(Wire(body.outputs[is_loop + i], param, _same(param), output=(0, is_loop + i)))
        found.append(Wire(param, results[i], _same(param)))
    for i, axis in zip(range(given - scanned, given), attrs.get("scan_input_axes", [0] * scanned)):
        found.append(Wire(u.src[i], body.params[i], without_axis(_rank(u.src[i]), axis), operand=i))
    for i, axis in zip(range(len(carried), len(results)), attrs.get("scan_output_axes", [0] * len(results))):
        links = {inside: outside for outside, inside in without_axis(_rank(results[i]), axis).items()}
        found.append(Wire(body.outputs[is_loop + i], results[i], links, output=(0, is_loop + i)))
    return found


def deciders(u: UOp) -> list[UOp]:
    """The values that choose the branch of an If, or the number of iterations of a Loop."""
    if u.op is Op.PICK or not (node := control_flow(u)):
        return []
    return {"If": [u.src[0]], "Loop": [*u.src[:2], *node.bodies[0].graph.outputs[:1]]}.get(node.op_type, [])


def all_values(graph: Graph) -> Iterator[UOp]:
    """In order, with the values of a body before its node, and then all the node's outputs."""
    yield from (*graph.params, *graph.captures)
    for u in graph.order:
        if u.op is Op.NODE and (node := control_flow(u)):
            for body in node.bodies:
                yield from all_values(body.graph)
            yield from dict.fromkeys([u, *u.arena.node(node, u.src)])
        elif u.op is not Op.PARAM and not control_flow(u):
            yield u


def dependents(graph: Graph, inputs: Iterable[UOp]) -> set[UOp]:
    """The values that are computed from the elements of `inputs`."""
    readers: dict[UOp, list[UOp]] = defaultdict(list)
    for u in all_values(graph):
        edges = [wire[:2] for wire in wires(u)] if control_flow(u) else [(source, u) for source in u.src]
        for source, target in edges:
            readers[source].append(target)
    found, waiting = set(), list(inputs)
    while waiting:
        if (u := waiting.pop()) not in found:
            found.add(u)
            waiting += readers[u]
    return found


def declare_known_sizes(proto: GraphProto, graph: Graph) -> bool:
    """Lifting knows of a loop's stacked results only what its body declares. Returns whether there was more to say."""
    bodies = [(GraphProto.FromString(body.interface), body) for body in graph.nested() if body is not graph]
    is_changed = False
    for body in all_graphs(proto):
        lifted = [each for shell, each in bodies if (shell.name, shell.output) == (body.name, body.output)]
        for value, u in zip(body.output, lifted[0].outputs if len(lifted) == 1 else ()):
            shape = value.type.tensor_type.shape
            if not shape.dim and u.type.shape:
                shape.dim.extend(type(shape).Dimension() for _ in u.shape)
            for declared, size in zip(shape.dim, u.type.shape or ()):
                if isinstance(size, int) and (not declared.HasField("dim_value") or declared.dim_value != size):
                    declared.dim_value, is_changed = size, True
    return is_changed


def _rank(u: UOp) -> int:
    return len(u.type.shape or ())


def _same(u: UOp) -> Links:
    return {axis: axis for axis in range(_rank(u))}
