"""The types that flow into and out of the bodies of If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx import GraphProto

from shapeopt.formats.lift.call import Call
from shapeopt.formats.lift.infer import Guess, declared, domain_of
from shapeopt.ir.args import Body
from shapeopt.ir.graph import Graph
from shapeopt.ir.uop import UOp

LiftBody = Callable[[GraphProto, object, Sequence[Guess]], tuple[Graph, list[UOp]]]


def lift_bodies(call: Call, lift_body: LiftBody) -> tuple[list[Body], list[UOp], list[Guess]]:
    """The bodies of a node, what they capture, and the node's result types."""
    node, time = call.node, call.facts.now
    protos = [(a.name, g) for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]
    kind = "" if domain_of(node.domain) else node.op_type

    def seen_outside(u: UOp, declaration: Guess) -> Guess:
        shape = u.type.shape and [size if call.facts.known_before(size, time) else None for size in u.shape]
        return declaration._replace(shape=shape)

    def results(graph: Graph, proto: GraphProto) -> list[Guess]:
        return [
            seen_outside(u, guess._replace(dtype=u.type.dtype if guess.dtype is None else guess.dtype))
            for u, guess in zip(graph.outputs, (declared(value.type) for value in proto.output))
        ]

    if kind == "Loop" or (kind == "Scan" and call.opset >= 9):
        name, proto = protos[0]
        graph, captured, guesses = _lift_loop(call, proto, lift_body, lambda graph: results(graph, proto))
        return [Body(name, graph)], captured, guesses
    lifted = [lift_body(proto, index, _untrusted(proto)) for index, (_, proto) in enumerate(protos)]
    guesses = [Guess()] * len(node.output)
    if kind == "If":
        guesses = list(map(_join, *(results(graph, proto) for (graph, _), (_, proto) in zip(lifted, protos))))
    listed = {a.name for a in node.attribute if a.graphs}
    bodies = [Body(name, graph, name in listed) for (name, _), (graph, _) in zip(protos, lifted)]
    return bodies, [u for _, captured in lifted for u in captured], guesses


def _untrusted(proto: GraphProto) -> list[Guess]:
    return [declared(value.type)._replace(shape=None) for value in proto.input]


def _join(a: Guess, b: Guess) -> Guess:
    """What is true of a value that is either."""
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return a._replace(shape=None)
    return a._replace(shape=[x if x == y else None for x, y in zip(a.shape, b.shape)])


def _lift_loop(
    call: Call, proto: GraphProto, lift_body: LiftBody, results: Callable[[Graph], list[Guess]]
) -> tuple[Graph, list[UOp], list[Guess]]:
    """Suppose that the carried values keep their first shapes, and suppose less until the body bears it out."""
    inputs = _untrusted(proto)
    is_loop = call.node.op_type == "Loop"
    scanned = 0 if is_loop else next(a.i for a in call.node.attribute if a.name == "num_scan_inputs")
    carried = slice(2 * is_loop, len(inputs) - scanned)
    for index, (u, value) in enumerate(zip(call.inputs, proto.input)):
        shape = u.type.shape
        if index < carried.start:  # the trip count and the condition are scalars only where they say so
            shape = () if declared(value.type).shape == [] and index == 0 else None
        elif index >= carried.stop and shape:
            axis = _scan_axis(call, "scan_input_axes", index - carried.stop) % len(shape)
            shape = shape[:axis] + shape[axis + 1 :]
        inputs[index] = inputs[index]._replace(dtype=inputs[index].dtype or u.type.dtype, shape=shape and list(shape))
    count = len(inputs[carried])
    while True:
        graph, captured = lift_body(proto, 0, inputs)
        outputs = results(graph)[is_loop:]
        joined = list(map(_join, inputs[carried], outputs))
        if [_shape(guess) for guess in joined] == [_shape(guess) for guess in inputs[carried]]:
            # After no iterations the stacked results have whatever shape the runtime makes up.
            return graph, captured, joined + [_stacked(guess, is_loop) for guess in outputs[count:]]
        inputs[carried] = joined


def _shape(guess: Guess) -> object:
    return guess.shape if guess.shape is None else tuple(guess.shape)


def _stacked(element: Guess, is_loop: bool) -> Guess:
    return Guess(element.dtype, None if is_loop or element.shape is None else [None] * (len(element.shape) + 1))


def _scan_axis(call: Call, name: str, index: int) -> int:
    return next((a.ints[index] for a in call.node.attribute if a.name == name and a.ints), 0)
