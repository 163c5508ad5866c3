"""Which axes of the outputs hold the samples, also where no sample reaches an output."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnx import GraphProto, helper

from shapeopt.formats.edits import batch_axes, prepare
from shapeopt.formats.model import Model
from shapeopt.ir import dim
from shapeopt.ir.args import Ramp, Sizes
from shapeopt.ir.dim import Dim
from shapeopt.ir.graph import toposort
from shapeopt.ir.uop import Declined, UOp
from shapeopt.pipeline.batch.inputs import Followed
from shapeopt.pipeline.batch.places import Place
from shapeopt.pipeline.batch.rebuild import repeats_along
from shapeopt.pipeline.configure import lift_to_edit


def measured(graph: GraphProto) -> list[str]:
    """The tensors whose sizes are read."""
    return list(dict.fromkeys(node.input[0] for node in graph.node if node.op_type in ("Shape", "Size")))


def output_places(model: Model, followed: Followed, tensors: Mapping[str, UOp]) -> dict[int, Place]:
    """By the position of the output. `tensors` are those that are `measured`."""
    (graph, places, batch), proto = followed, model.proto.graph
    marked, is_marked = batch_axes.marked(proto.output, 1), bool(batch_axes.marked(proto.input, batch))
    others = [value.name for value, u in zip(proto.output, graph.outputs) if u not in places]
    sized = _from_sizes(model, others, {name: (u, places[u]) for name, u in tensors.items() if u in places})
    found = {}
    for index, (value, u) in enumerate(zip(proto.output, graph.outputs)):
        shape = u.type.shape or ()
        axis = marked.get(value.name, sized.get(value.name))
        if axis is not None and axis < len(shape) and (inner := dim.divide(shape[axis], batch)):
            found[index] = Place(axis, 1, inner)
        elif u in places:
            found[index] = places[u]
        elif not is_marked and len(shape) > 1 and shape[0] == batch and repeats_along(u, 0):
            found[index] = Place(0)  # an exporter has folded it
    return found


def _from_sizes(model: Model, outputs: list[str], tensors: Mapping[str, tuple[UOp, Place]]) -> dict[str, int]:
    """The axis that grows with the batch, for each of `outputs` that is made from the sizes of `tensors`."""
    if not (outputs and tensors):
        return {}
    model, inputs = model.copy(), []
    for name, (u, place) in tensors.items():
        sizes = [size if isinstance(size, int) and axis != place.axis else None for axis, size in enumerate(u.shape)]
        inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(u.dtype), sizes))
    prepare.cut(model.proto.graph, inputs, list(map(helper.make_empty_tensor_value_info, outputs)))
    graph, _ = lift_to_edit(model, ())
    batches = {s for u, (_, place) in zip(graph.params, tensors.values()) for s in dim.symbols(u.shape[place.axis])}
    axes = {}
    for name, u in zip(outputs, graph.outputs):
        growing = [axis for axis, size in enumerate(u.type.shape or ()) if batches & dim.symbols(size)]
        if len(growing) > 1 or any(batches & dim.symbols(size) for x in toposort([u]) for size in _elements(x)):
            raise Declined(f"the output {name!r} is computed from the number of samples")
        if growing:
            axes[name] = growing[0]
    return axes


def _elements(u: UOp) -> Iterable[Dim]:
    return u.arg.values if isinstance(u.arg, Sizes) else (u.arg.start, u.arg.length) if isinstance(u.arg, Ramp) else ()
