"""Build each value that holds samples again, for another number of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import GraphProto

from shapeopt.ir import dim, steps
from shapeopt.ir.args import Attrs, Move, Node, Type
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.graph import Graph
from shapeopt.ir.ops import ELEMENTWISE, Op
from shapeopt.ir.uop import UOp
from shapeopt.pipeline.batch import bodies
from shapeopt.pipeline.batch.independent_axes import operator_links, output_axis
from shapeopt.pipeline.batch.places import Place, SamplesLost
from shapeopt.pipeline.editing import attributes

BROADCASTING = ELEMENTWISE | {Op.MATMUL, Op.GEMM}


class Rebuilder:
    def __init__(self, places: Mapping[UOp, Place], old: int, new: Dim) -> None:
        self.places, self.old, self.new = places, old, new

    def graph(self, graph: Graph, wanted: Mapping[int, Place]) -> Graph:
        """The outputs at the positions in `wanted` get their samples there, also those that had none."""
        built: dict[UOp, UOp] = {}
        for u in dict.fromkeys((*graph.params, *graph.captures, *graph.order)):
            src = [built[source] for source in u.src]
            if any(wire.target in self.places for wire in bodies.wires(u)):
                built[u] = self._control_flow(u, src).labelled_like(u)
            else:
                built[u] = self._value(u, src).labelled_like(u) if u in self.places else u.with_sources(tuple(src))
        outputs = [built[u] for u in graph.outputs]
        for index, place in wanted.items():
            if (u := graph.outputs[index]) not in self.places:
                outputs[index] = self._repeated(outputs[index], place, u)
            elif self.places[u] != place:
                outputs[index] = self._moved(outputs[index], u.shape, self.places[u], u.shape, place)
        params, captures = (tuple(built[u] for u in side) for side in (graph.params, graph.captures))
        result = replace(graph.mapped(built.__getitem__), params=params, captures=captures, outputs=tuple(outputs))
        return replace(result, interface=_interface(graph, result))

    def _value(self, u: UOp, src: list[UOp]) -> UOp:
        place, arena = self.places[u], u.arena
        type = self._type(u.type, place)
        if u.op is Op.PARAM:
            return arena.param(type)
        if u.op is Op.PICK:
            return arena.make(u.op, tuple(src), u.arg, type)
        if isinstance(u.arg, Move):
            step, source = u.arg.steps[0], self.places[u.src[0]]
            if isinstance(step, steps.Reshape) and source.stride(step.source) != place.stride(step.target):
                return self._moved(src[0], step.source, source, step.target, place)
            step = self._step(step, source, place)
            return src[0].step(step).written_like(u) if _still_flattens(u, step) else src[0].step(step)
        for index, links in enumerate(operator_links(u) or ()):
            for axis in (axis for axis, to in links.items() if to == place.axis):
                x = u.src[index]
                if x not in self.places and x.op is not Op.ABSENT and not (x.shape[axis] == 1 and u.op in BROADCASTING):
                    src[index] = self._repeated(src[index], place._replace(axis=axis), u)
        if u.op is Op.EXPAND:
            shape = (1,) * (u.rank - len(u.attrs["shape"])) + u.attrs["shape"]
            return arena.make(u.op, tuple(src), Attrs(shape=Place(place.axis).shape(shape, 1)), type)
        if isinstance(u.arg, Node):
            return self._node(u, u.arg, src, type)
        return arena.make(u.op, tuple(src), u.arg, type).written_like(u)

    def _type(self, type: Type, place: Place | None) -> Type:
        return type._replace(shape=place.shape(type.shape, self.new)) if place and type.shape else type

    def _step(self, step: steps.Step, source: Place, result: Place) -> steps.Step:
        step = replace(step, source=source.shape(step.source, self.new))
        if isinstance(step, steps.Reshape | steps.Expand):
            return replace(step, target=result.shape(step.target, self.new))
        if isinstance(step, steps.Slice):
            whole = steps.Cut(source.axis, 0, steps.END)
            return replace(step, cuts=tuple(whole if cut.axis == source.axis else cut for cut in step.cuts))
        return step

    def _moved(self, x: UOp, source: Shape, old: Place, target: Shape, new: Place) -> UOp:
        """Each sample of `x` has the shape `source`, and gets the shape `target`."""

        def around(shape: Shape, place: Place) -> tuple[Dim, Dim]:
            return dim.product(shape[: place.axis]) * place.outer, place.stride(shape)

        (before, after), (new_before, new_after) = around(source, old), around(target, new)
        for shape in ((before, self.new, after), (self.new, new_before, new_after)):
            x = x.step(steps.Reshape(x.shape, shape)).step(steps.Transpose(shape, (1, 0, 2)))
        return x.step(steps.Reshape(x.shape, new.shape(target, self.new)))

    def _node(self, u: UOp, node: Node, src: list[UOp], type: Type) -> UOp:
        place = self.places[u]
        has_sizes = node.op_type == "Resize" and len(src) > 3 and src[3].type.shape not in ((), (0,))
        if has_sizes and "axes" not in attributes(node):  # a batch that is among its `axes` has been refused
            sizes = u.arena.sizes([place.size(self.new)]), src[3].narrow(0, 1, u.rank)
            src[3] = u.arena.make(Op.CONCAT, sizes, Attrs(axis=0))
        outputs = (
            each and self._type(each, place._replace(axis=output_axis(node, index, place.axis)))
            for index, each in enumerate(node.outputs)
        )
        return u.arena.make(Op.NODE, tuple(src), replace(node, outputs=tuple(outputs)), type)

    def _control_flow(self, u: UOp, src: list[UOp]) -> UOp:
        node = u.arg_as(Node)
        wanted: list[dict[int, Place]] = [{} for _ in node.bodies]
        for wire in bodies.wires(u):
            if (place := self.places.get(wire.target)) and wire.source not in self.places:
                place = place._replace(axis=next(axis for axis, to in wire.links.items() if to == place.axis))
                if wire.operand is not None:
                    src[wire.operand] = self._repeated(src[wire.operand], place, u)
                elif wire.output:
                    wanted[wire.output[0]][wire.output[1]] = place
        new = tuple(body._replace(graph=self.graph(body.graph, own)) for body, own in zip(node.bodies, wanted))
        results = zip(node.outputs, u.arena.node(node, u.src))
        outputs = tuple(type and self._type(type, self.places.get(result)) for type, result in results)
        type = self._type(u.type, self.places.get(u))
        return u.arena.make(Op.NODE, tuple(src), replace(node, bodies=new, outputs=outputs), type)

    def _repeated(self, x: UOp, place: Place, reader: UOp) -> UOp:
        """A value that no input's samples reach, but that has room for them, such as a class token."""
        size = x.shape[place.axis]
        if size != 1 and size != place.size(self.old):
            raise SamplesLost(reader, "has an operand that does not fit the batch")
        outer, count, inner = (1, 1, 1) if size == 1 else (place.outer, self.old, place.inner)
        before, after, axis = x.shape[: place.axis], x.shape[place.axis + 1 :], place.axis + 1
        x = x.reshape((*before, outer, count, inner, *after))
        if count > 1 and not repeats_along(x, axis):
            raise SamplesLost(reader, "treats the samples of a batch differently")
        wide = x.narrow(axis, 0, 1).expand((*before, place.outer, self.new, place.inner, *after))
        return wide.reshape((*before, place.size(self.new), *after))


def repeats_along(x: UOp, axis: int) -> bool:
    """Whether `x` is known to be the same at each position of `axis`."""
    if x.uniform is not None or x.shape[axis] == 1:
        return True
    found = [x.values] if x.op is Op.CONST else x.arena.evaluate(x) if x.is_constant else None
    return bool(found and (found[0] == np.take(found[0], [0], axis)).all())


def _still_flattens(u: UOp, step: steps.Step) -> bool:
    """Such a Flatten stays. With a Reshape between a MatMul and a BatchNormalization, onnxruntime 1.20 cannot load."""
    if not (u.as_read and u.as_read.op_type == "Flatten"):
        return False
    axis = u.as_read.attrs.get("axis", 1)
    return step.shape == (dim.product(step.source[:axis]), dim.product(step.source[axis:]))


def _interface(old: Graph, new: Graph) -> bytes:
    """It no longer declares the sizes that changed."""
    proto = GraphProto.FromString(old.interface)
    for value, a, b in (*zip(proto.input, old.params, new.params), *zip(proto.output, old.outputs, new.outputs)):
        for declared, before, after in zip(value.type.tensor_type.shape.dim, a.type.shape or (), b.type.shape or ()):
            if before != after:
                declared.ClearField("value")
    return proto.SerializeToString()
