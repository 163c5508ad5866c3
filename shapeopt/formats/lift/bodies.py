"""The types that flow into and out of the bodies of If, Loop and Scan."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from onnx import GraphProto

from shapeopt.formats.lift.call import Call
from shapeopt.formats.lift.guess import PartialType, declared
from shapeopt.formats.lift.scope import Path
from shapeopt.ir import dim
from shapeopt.ir.dim import Dim
from shapeopt.ir.graph import Body, Graph
from shapeopt.ir.loops import Loop
from shapeopt.ir.uop import UOp

Lifted = tuple[Graph, list[UOp]]  # a body, and what it captures
LiftBody = Callable[[int, Sequence[PartialType]], Lifted]


def body_path(call: Call, path: Path, index: int) -> Path:
    return (*path, *call.node.output, index)


def lift_bodies(call: Call, path: Path, lift_body: LiftBody) -> tuple[list[PartialType], list[Body], list[UOp]]:
    """A node's result types, its bodies, and what they capture."""
    node, start = call.node, call.implied.now
    protos = [body.block.proto for body in node.bodies]

    def results(graph: Graph, proto: GraphProto) -> list[PartialType]:
        """As they are seen from outside, where the body's own symbols mean nothing."""
        return [
            PartialType(
                guess.dtype if u.type.dtype is None else u.dtype,
                u.type.shape and tuple(size if call.implied.known_before(size, start) else None for size in u.shape),
                guess.container,
                tuple(map(dim.typical, u.type.shape or ())),
            )
            for u, guess in zip(graph.outputs, (declared(value.type) for value in proto.output))
        ]

    kind = node.op_type if node.operator.is_standard else ""
    if kind == "Loop" or (kind == "Scan" and call.opset >= 9):
        body, guesses = _lift_loop(call, protos[0], lift_body, results)
        lifted = [body]
    else:
        lifted = [lift_body(index, _without_shapes(proto)) for index, proto in enumerate(protos)]
        branches = [results(graph, proto) for (graph, _), proto in zip(lifted, protos)]
        guesses = [_either(call, path, *pair) for pair in zip(*branches)] if kind == "If" else []
    bodies = [Body(nested.attribute, graph, nested.is_listed) for nested, (graph, _) in zip(node.bodies, lifted)]
    return guesses, bodies, [u for _, captured in lifted for u in captured]


def _either(call: Call, path: Path, first: PartialType, second: PartialType) -> PartialType:
    """The sizes that a result has in both branches, though each branch may know them by another name."""
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return first.join(second)

    def holds(size: Dim, index: int, own: Dim) -> bool:
        with call.implied.in_branch(body_path(call, path, index)):
            return call.implied.resolved(size) == call.implied.resolved(own)

    def shared(a: Dim | None, b: Dim | None) -> Dim | None:
        if a is None or b is None:
            return None
        return call.implied.resolved(a) if holds(a, 1, b) else call.implied.resolved(b) if holds(b, 0, a) else None

    larger = max(first.typical, second.typical, key=math.prod)
    return first._replace(shape=tuple(map(shared, first.shape, second.shape)), typical=tuple(max(n, 1) for n in larger))


def _without_shapes(proto: GraphProto) -> list[PartialType]:
    return [declared(value.type)._replace(shape=None) for value in proto.input]


def _lift_loop(
    call: Call, proto: GraphProto, lift_body: LiftBody, results: Callable[[Graph, GraphProto], list[PartialType]]
) -> tuple[Lifted, list[PartialType]]:
    """Suppose that the carried values keep their first shapes, and suppose less until the body bears it out."""
    is_loop = call.node.op_type == "Loop"
    carried = slice(2 * is_loop, len(proto.input) - call.attrs.get("num_scan_inputs", 0))
    inputs = _first_iteration(call, proto, carried)
    while True:
        lifted = lift_body(0, inputs)
        outputs = results(lifted[0], proto)[is_loop:]
        joined = list(map(PartialType.join, inputs[carried], outputs))
        if [guess.shape for guess in joined] == [guess.shape for guess in inputs[carried]]:
            break
        inputs[carried] = joined
    # An optional may go in where its element comes out.
    finals = [output._replace(shape=guess.shape) for guess, output in zip(joined, outputs)]
    elements = zip(outputs[len(finals) :], proto.output[is_loop + len(finals) :])
    count = Loop(call.inputs, *lifted).count if is_loop else _scanned_length(call, carried.stop)
    return lifted, finals + [_stacked(call, n, count, a, declared(b.type)) for n, (a, b) in enumerate(elements)]


def _scanned_length(call: Call, first: int) -> Dim | None:
    lengths = [
        shape[_scan_axis(call, "scan_input_axes", index) % len(shape)]
        for index, x in enumerate(call.inputs[first:])
        if (shape := x.type.shape)
    ]
    for length in lengths:
        call.implied.at_least(length, 1)  # onnxruntime refuses an empty sequence
        call.implied.equal(length, lengths[0])
    return min(lengths, key=lambda length: not isinstance(length, int), default=None)


def _first_iteration(call: Call, proto: GraphProto, carried: slice) -> list[PartialType]:
    inputs = _without_shapes(proto)
    for index, (u, guess) in enumerate(zip(call.inputs, inputs)):
        shape = u.type.shape
        if index < carried.start:  # the iteration's number is a scalar only where it says so; the condition may change
            shape = () if index == 0 and declared(proto.input[0].type).shape == () else None
        elif index >= carried.stop and shape:
            axis = _scan_axis(call, "scan_input_axes", index - carried.stop) % len(shape)
            shape = shape[:axis] + shape[axis + 1 :]
        if not guess.container:
            inputs[index] = PartialType(u.type.dtype if guess.dtype is None else guess.dtype, shape)
    return inputs


def _stacked(call: Call, index: int, count: Dim | None, element: PartialType, declaration: PartialType) -> PartialType:
    """After no iterations a runtime has only the body's declaration to go by, so both must say the same."""
    agreed = (element if count is not None and dim.at_most(1, count) else element.join(declaration)).shape
    if agreed is None:
        return PartialType(element.dtype)
    sizes: list[Dim | None] = list(agreed)
    sizes.insert(_scan_axis(call, "scan_output_axes", index) % (len(sizes) + 1), count)
    return PartialType(element.dtype, sizes)


def _scan_axis(call: Call, name: str, index: int) -> int:
    return int(call.attrs[name][index]) if call.attrs.get(name) else 0
