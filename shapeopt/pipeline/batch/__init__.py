"""Free or change a fixed batch: the sizes that are baked into Reshapes and constants follow it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx import GraphProto

from shapeopt.emit.spell import spell
from shapeopt.errors import BadInput
from shapeopt.formats.edits import batch_axes, prepare
from shapeopt.formats.edits.by_sample import sample_by_sample
from shapeopt.formats.edits.changes import changes
from shapeopt.formats.edits.functions import inline_functions
from shapeopt.formats.exporting.export import emit
from shapeopt.formats.exporting.names import Names
from shapeopt.formats.model import Model
from shapeopt.formats.profile import BATCH
from shapeopt.ir import dim
from shapeopt.ir.graph import Graph
from shapeopt.ir.uop import Declined
from shapeopt.pipeline.batch.bodies import declare_known_sizes
from shapeopt.pipeline.batch.inputs import Followed, follow, follow_batch
from shapeopt.pipeline.batch.outputs import measured, output_places
from shapeopt.pipeline.batch.places import SamplesLost
from shapeopt.pipeline.batch.rebuild import Rebuilder
from shapeopt.pipeline.batch.views import with_plain_views
from shapeopt.pipeline.configure import lift_to_edit
from shapeopt.pipeline.requested import with_sizes
from shapeopt.rewrite.options import RewriteOptions


@dataclass(frozen=True)
class Rebatched:
    model: Model  # with the batch that was asked for
    freed: Model  # with a batch of any size
    by_sample: Model  # computes the same, by running the original once for each sample
    axes: list[str]  # the input axes that changed
    inputs: dict[str, int]  # the same, by the input's name


def rebatched(model: Model, options: RewriteOptions) -> Rebatched | None:
    """None if the options leave the batch of this prepared model as it is."""
    changed = changes(model.proto.graph, options.input_shapes).batch
    if changed and options.dynamic_batch:
        raise BadInput("--dynamic-batch frees the batch that --input-shape changes: give -1 for that size")
    if not (changed or options.dynamic_batch):
        return None
    if not (likely := batch_axes.likely_batch(model.proto.graph)):
        raise BadInput("--dynamic-batch: no input has a first axis")
    first, axis = likely
    old = changed[0].old if changed else first.type.tensor_type.shape.dim[axis].dim_value
    if old <= 0 and not any(node.op_type in batch_axes.RECURRENT for node in model.proto.graph.node):
        return None
    model = inline_functions(model).copy()
    proto = model.proto.graph
    graph = _lifted(model, [*options.keep_tensors, *measured(proto)])
    try:
        axes = {change.input: change.axis for change in changed}
        found = follow(proto, graph, old, axes) if changed else follow_batch(proto, graph, first.name, axis)
        return found and _rebuilt(model, found, changed[0].new if changed else None, options.keep_tensors)
    except (SamplesLost, Declined) as error:
        flag = "--input-shape: cannot change" if changed else "--dynamic-batch: cannot free"
        raise BadInput(f"{flag} the batch{f' of {old}' * (old > 0)}: {error}") from None


def _lifted(model: Model, keep: Sequence[str]) -> Graph:
    while True:
        # A Transpose of axes of size 1 changes nothing yet, but it says where the batch goes.
        graph, _ = lift_to_edit(model, keep, skip=["drop_identity"])
        if not declare_known_sizes(model.proto.graph, graph):
            return with_plain_views(graph)


def _rebuilt(model: Model, followed: Followed, new: int | str | None, keep: Sequence[str]) -> Rebatched:
    (graph, places, old), proto = followed, model.proto.graph
    count = len(proto.output) + len(keep)
    outputs = output_places(model, followed, dict(zip(measured(proto), graph.outputs[count:])))
    inputs = {u.name: places[u].axis for u in graph.params if u in places}
    taken = prepare.input_size_names(proto)
    name = new if isinstance(new, str) else Names(taken).claim("" if "batch" in taken else "batch", "batch")
    rebuilder = Rebuilder(places, old, dim.symbol(dim.Symbol(-1, name, low=1, typical=BATCH)))
    graph = rebuilder.graph(replace(graph, outputs=graph.outputs[:count]), outputs)
    original, interface = model.copy(), GraphProto.FromString(graph.interface)
    for value in (*proto.input, *interface.input):
        if value.name in inputs:
            value.type.tensor_type.shape.dim[inputs[value.name]].dim_param = name
    graph = replace(graph, interface=interface.SerializeToString())
    freed = emit(spell(graph, graph.params[0].arena), model, keep)
    joins = {index: (place.axis, None if old == 1 else dim.number(place.inner)) for index, place in outputs.items()}
    by_sample = sample_by_sample(original, freed.proto.graph, old, inputs, [*map(joins.get, range(len(proto.output)))])
    axes = [f"{input}[{axis}]={name if new is None else new}" for input, axis in inputs.items()]
    return Rebatched(with_sizes(freed, {name: new}) if isinstance(new, int) else freed, freed, by_sample, axes, inputs)
