"""Free or change a fixed batch: the sizes that are baked into Reshapes and constants follow it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnx import GraphProto

from shapeopt.emit.spell import spell
from shapeopt.errors import BadInput
from shapeopt.formats import prepare
from shapeopt.formats.by_sample import sample_by_sample
from shapeopt.formats.export import emit
from shapeopt.formats.functions import inline_functions
from shapeopt.formats.model import Model
from shapeopt.formats.names import Names
from shapeopt.formats.profile import BATCH
from shapeopt.ir import dim
from shapeopt.ir.graph import Graph
from shapeopt.ir.uop import Declined, UOp
from shapeopt.pipeline.batch.places import Place, SamplesLost, find_places
from shapeopt.pipeline.batch.rebuild import Rebuilder, with_plain_views
from shapeopt.pipeline.configure import lift_to_edit
from shapeopt.rewrite.options import RewriteOptions


@dataclass(frozen=True)
class Rebatched:
    model: Model  # with the batch that was asked for
    freed: Model  # with a batch of any size
    by_sample: Model  # computes the same, by running the original once for each sample
    axes: list[str]  # the input axes that changed


def rebatched(model: Model, options: RewriteOptions) -> Rebatched | None:
    """None if the options leave the batch of this prepared model as it is."""
    proto = model.proto.graph
    changed = prepare.changed_batch(proto, options.input_shapes)
    if changed and options.dynamic_batch:
        raise BadInput("--dynamic-batch frees the batch that --input-shape changes: give -1 for that size")
    if not (changed or options.dynamic_batch):
        return None
    old, new, named = changed or (_fixed_batch(proto), None, {})
    if old is None:
        return None
    model = inline_functions(model).copy()
    graph, arena = lift_to_edit(model, options.keep_tensors)
    graph, count = with_plain_views(graph), len(proto.output)
    name = Names(taken := prepare.input_size_names(proto)).claim("" if "batch" in taken else "batch", "batch")
    try:
        places = _places(model.proto.graph, graph, old, named)
        rebuilt = Rebuilder(places, old, dim.symbol(dim.Symbol(-1, name, low=1, typical=BATCH))).graph(graph)
    except (SamplesLost, Declined) as error:
        flag = "--input-shape: cannot change" if changed else "--dynamic-batch: cannot free"
        raise BadInput(f"{flag} the batch of {old}: {error}") from None
    inputs = {u.name: places[u].axis for u in graph.params if u in places}
    outputs = [places.get(u) for u in graph.outputs[:count]]
    original, interface = model.copy(), GraphProto.FromString(graph.interface)
    for each in (model.proto.graph, interface):
        _declare(each, inputs, outputs, name)
    rebuilt = replace(rebuilt, interface=interface.SerializeToString())
    freed = emit(spell(rebuilt, arena), model, options.keep_tensors)
    joins = [place and (place.axis, None if old == 1 else dim.number(place.inner)) for place in outputs]
    by_sample = sample_by_sample(original, freed.proto.graph, old, inputs, joins)
    axes = [f"{input}[{axis}]={name if new is None else new}" for input, axis in inputs.items()]
    return Rebatched(freed if new is None else _with_batch(freed, name, new), freed, by_sample, axes)


def _fixed_batch(graph: GraphProto) -> int | None:
    """The first size of the first input that has several, or else any. None if it is free already."""
    shapes = [value.type.tensor_type.shape.dim for value in prepare.fed(graph)]
    if not any(shapes):
        raise BadInput("--dynamic-batch: no input has a first axis")
    first = max(shapes, key=lambda shape: min(len(shape), 2))[0].dim_value
    return first if first > 0 else None


def _places(proto: GraphProto, graph: Graph, batch: int, named: Mapping[str, int]) -> dict[UOp, Place]:
    """Any input may hold the samples in an axis of their number. If that fails, only those that plainly do."""
    fed = {value.name for value in prepare.fed(proto)}
    shapes = {u: u.type.shape or () for u in graph.params if u.name in fed}
    wide = {u: [Place(axis) for axis, size in enumerate(shape) if size == batch] for u, shape in shapes.items()}
    plain = {u: [Place(0)] for u, shape in shapes.items() if len(shape) > 1 and shape[0] == batch}
    certain = {u: [Place(named[u.name])] for u in shapes if u.name in named} or dict(list(plain.items())[:1])
    outputs = graph.outputs[: len(proto.output)]
    try:
        return find_places(graph, {u: places for u, places in wide.items() if places} | certain, outputs, batch)
    except SamplesLost:
        if not certain:
            raise
        return find_places(graph, plain | certain, outputs, batch)


def _declare(graph: GraphProto, inputs: Mapping[str, int], outputs: list[Place | None], name: str) -> None:
    for value in graph.input:
        if value.name in inputs:
            value.type.tensor_type.shape.dim[inputs[value.name]].dim_param = name
    for value, place in zip(graph.output, outputs):
        for size in value.type.tensor_type.shape.dim[place.axis :][:1] if place else ():
            size.ClearField("value")  # it is worked out anew


def _with_batch(freed: Model, name: str, batch: int) -> Model:
    model = freed.copy()
    graph = model.proto.graph
    prepare.fix_dims(graph, {name: batch})
    prepare.forget_output_names(graph, lambda text: name in text)
    graph.ClearField("value_info")
    return model
