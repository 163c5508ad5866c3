"""Build each value that holds samples again, for another number of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from shapeopt.ir import dim, steps
from shapeopt.ir.args import Attrs, Move, Node, Type
from shapeopt.ir.dim import Dim
from shapeopt.ir.graph import Graph
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.pipeline.batch.independent_axes import attributes, operator_links, output_axis
from shapeopt.pipeline.batch.places import Place, SamplesLost


def with_plain_views(graph: Graph) -> Graph:
    """Each view has one step, and a Gather that keeps every element in its place is a Reshape."""
    new: dict[UOp, UOp] = {}
    for u in graph.order:
        new[u] = u.with_sources(tuple(new[source] for source in u.src))
        if isinstance(u.arg, Move):
            x = new[u.src[0]]
            for step in u.arg.steps:
                x = x.step(steps.Reshape(step.source, step.shape) if _gathers_all(step) else step).from_nodes_of(u)
            new[u] = x.labelled_like(u)
    return graph.mapped(new.__getitem__)


def _gathers_all(step: steps.Step) -> bool:
    """As PyTorch writes an as_strided that changes nothing."""
    is_choice = isinstance(step, steps.Gather) and step.source[step.axis] != 1
    return is_choice and step.view.is_reshape and dim.product(step.shape) == dim.product(step.source)


def _still_flattens(u: UOp, step: steps.Step) -> bool:
    """Such a Flatten stays. With a Reshape between a MatMul and a BatchNormalization, onnxruntime 1.20 cannot load."""
    if not (u.as_read and u.as_read.op_type == "Flatten"):
        return False
    axis = u.as_read.attrs.get("axis", 1)
    return step.shape == (dim.product(step.source[:axis]), dim.product(step.source[axis:]))


class Rebuilder:
    def __init__(self, places: Mapping[UOp, Place], old: int, new: Dim) -> None:
        self.places, self.old, self.new = places, old, new

    def graph(self, graph: Graph) -> Graph:
        built: dict[UOp, UOp] = {}
        for u in (*graph.params, *graph.order):
            if u in self.places and u not in built:
                built[u] = self._value(u, [built.get(source, source) for source in u.src]).labelled_like(u)
        return replace(graph.mapped(lambda u: built.get(u, u)), params=tuple(built.get(u, u) for u in graph.params))

    def _value(self, u: UOp, src: list[UOp]) -> UOp:
        place, arena = self.places[u], u.arena
        type = self._type(u.type, place)
        if u.op is Op.PARAM:
            return arena.param(type)
        if u.op is Op.PICK:
            return arena.make(u.op, tuple(src), u.arg, type)
        if isinstance(u.arg, Move):
            step = self._step(u.arg.steps[0], self.places[u.src[0]], place)
            return src[0].step(step).written_like(u) if _still_flattens(u, step) else src[0].step(step)
        for index, links in enumerate(operator_links(u) or ()):
            for axis in (axis for axis, to in links.items() if to == place.axis):
                if u.src[index] not in self.places and u.src[index].op is not Op.ABSENT:
                    src[index] = self._repeated(src[index], place._replace(axis=axis), u)
        if u.op is Op.EXPAND:
            shape = (1,) * (u.rank - len(u.attrs["shape"])) + u.attrs["shape"]
            return arena.make(u.op, tuple(src), Attrs(shape=Place(place.axis).shape(shape, 1)), type)
        if isinstance(u.arg, Node):
            return self._node(u, u.arg, src, type)
        return arena.make(u.op, tuple(src), u.arg, type).written_like(u)

    def _type(self, type: Type, place: Place) -> Type:
        return type if type.shape is None else type._replace(shape=place.shape(type.shape, self.new))

    def _step(self, step: steps.Step, source: Place, result: Place) -> steps.Step:
        step = replace(step, source=source.shape(step.source, self.new))
        if isinstance(step, steps.Reshape | steps.Expand):
            return replace(step, target=result.shape(step.target, self.new))
        if isinstance(step, steps.Slice):
            whole = steps.Cut(source.axis, 0, steps.END)
            return replace(step, cuts=tuple(whole if cut.axis == source.axis else cut for cut in step.cuts))
        return step

    def _node(self, u: UOp, node: Node, src: list[UOp], type: Type) -> UOp:
        place = self.places[u]
        if node.op_type == "Resize" and len(src) > 3 and src[3].op is not Op.ABSENT:
            attrs = attributes(node)
            axes = [axis % u.rank for axis in attrs.get("axes", range(u.rank))]
            if place.axis in axes:
                if attrs.get("keep_aspect_ratio_policy", b"stretch") != b"stretch":
                    raise SamplesLost(u, "scales by the size of the batch")
                assert type.shape
                src[3] = u.arena.sizes(type.shape[axis] for axis in axes)
        outputs = (
            each and self._type(each, place._replace(axis=output_axis(node, index, place.axis)))
            for index, each in enumerate(node.outputs)
        )
        return u.arena.make(Op.NODE, tuple(src), replace(node, outputs=tuple(outputs)), type)

    def _repeated(self, x: UOp, place: Place, reader: UOp) -> UOp:
        """An operand that no input's samples reach, but that has room for them, such as a class token."""
        size = x.shape[place.axis]
        if size == 1 and reader.op not in (Op.CONCAT, Op.NODE):
            return x  # it broadcasts
        if size != 1 and size != place.size(self.old):
            raise SamplesLost(reader, "has an operand that does not fit the batch")
        outer, count, inner = (1, 1, 1) if size == 1 else (place.outer, self.old, place.inner)
        before, after, axis = x.shape[: place.axis], x.shape[place.axis + 1 :], place.axis + 1
        x = x.reshape((*before, outer, count, inner, *after))
        if count > 1 and not _repeats_along(x, axis):
            raise SamplesLost(reader, "treats the samples of a batch differently")
        wide = x.narrow(axis, 0, 1).expand((*before, place.outer, self.new, place.inner, *after))
        return wide.reshape((*before, place.size(self.new), *after))


def _repeats_along(x: UOp, axis: int) -> bool:
    if x.uniform is not None:
        return True
    found = [x.values] if x.op is Op.CONST else x.arena.evaluate(x) if x.is_constant else None
    return bool(found and (found[0] == np.take(found[0], [0], axis)).all())
