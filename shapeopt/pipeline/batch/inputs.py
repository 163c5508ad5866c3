"""Which axes of the inputs hold the samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from onnx import GraphProto

from shapeopt.formats.edits import batch_axes, prepare
from shapeopt.ir.args import Node
from shapeopt.ir.dim import Dim
from shapeopt.ir.graph import Graph
from shapeopt.ir.uop import UOp
from shapeopt.pipeline.batch.bodies import dependents
from shapeopt.pipeline.batch.places import Place, SamplesLost, find_places
from shapeopt.pipeline.batch.views import with_room_for_samples
from shapeopt.pipeline.editing import attributes


class Followed(NamedTuple):
    graph: Graph
    places: dict[UOp, Place]
    batch: int


def follow_batch(proto: GraphProto, graph: Graph, name: str, axis: int) -> Followed | None:
    """The batch that is taken to be this axis of an input. None if it is free.

    It is the next axis instead if this one cannot be, and recurrent layers have that one as their batch.
    """
    shape = next(u.shape for u in graph.params if u.name == name)
    layers = [u for u in graph.order if isinstance(u.arg, Node) and u.arg.op_type in batch_axes.RECURRENT]
    layers = [u for u in layers if u.src[0].is_typed]
    other = shape[1] if axis == 0 and len(shape) > 1 and shape[1] in map(_recurrent_batch, layers) else None
    refusal = None
    if isinstance(size := shape[axis], int):
        try:
            return follow(proto, graph, size, {name: axis})
        except SamplesLost as error:
            refusal = error
    if isinstance(other, int):
        with suppress(SamplesLost):
            found = follow(proto, graph, other, {name: 1})
            if any(u in found.places and found.places[u].is_whole_axis for u in layers):
                return found
    elif other is not None:
        return None
    if refusal:
        raise refusal
    return None


def _recurrent_batch(u: UOp) -> Dim:
    return u.src[0].shape[0 if attributes(u.arg_as(Node)).get("layout") else 1]


def follow(proto: GraphProto, graph: Graph, batch: int, named: Mapping[str, int]) -> Followed:
    """`named` has the axis for some inputs. Any other may hold the samples in an axis of their number."""
    marked = batch_axes.marked(proto.input, batch)
    axes, fed = {**marked, **named}, {value.name for value in prepare.fed(proto)}
    choices = {
        u: [Place(axis) for axis, size in enumerate(u.shape) if size == batch and axes.get(u.name, axis) == axis]
        for u in graph.params
        if u.name in fed and batch in (u.type.shape or ())
    }
    needed = {u: own for u, own in choices.items() if u.name in axes or (u.rank > 1 and u.shape[0] == batch)}
    moved = batch_axes.marked(proto.output, batch)
    free = [index for index, value in enumerate(proto.output) if value.name not in moved]
    try:
        return Followed(graph, _most_inputs(graph, choices, needed, [graph.outputs[i] for i in free], batch), batch)
    except SamplesLost:
        if batch != 1 or not marked:
            raise
    # The batch was free once. Where it has no axis now, that is the work of an optimizer.
    needed = {u: own for u, own in needed.items() if u.name in axes}
    graph = with_room_for_samples(graph, dependents(graph, needed))
    return Followed(graph, find_places(graph, needed, [graph.outputs[i] for i in free], batch), batch)


def _most_inputs(
    graph: Graph, choices: dict[UOp, list[Place]], needed: dict[UOp, list[Place]], outputs: Sequence[UOp], batch: int
) -> dict[UOp, Place]:
    """An input that is not `needed`, and that cannot hold samples, is a setting that they share."""
    try:
        return find_places(graph, choices, outputs, batch)
    except SamplesLost:
        if choices == needed:
            raise
    places = find_places(graph, needed, outputs, batch)
    for u in [u for u in choices if u not in needed]:
        with suppress(SamplesLost):
            places = find_places(graph, more := needed | {u: choices[u]}, outputs, batch)
            needed = more
    return places
