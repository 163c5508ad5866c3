"""The axes of inputs and outputs that are declared to be the batch.

A size of 1 does not show that it is the batch, and optimizing removes the Transposes that would. So a batch that is
fixed to 1 keeps ONNX's denotation for it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from onnx import GraphProto, TensorShapeProto, ValueInfoProto

from shapeopt.formats.edits.prepare import fed, is_fixed

RECURRENT = ("LSTM", "GRU", "RNN")
_DENOTATION = "DATA_BATCH"

Axis = TensorShapeProto.Dimension


def marked(values: Iterable[ValueInfoProto], size: int) -> dict[str, int]:
    """The axis of each value that is denoted as the batch, and has this size."""
    return {
        value.name: index
        for value in values
        for index, axis in enumerate(_axes(value))
        if axis.denotation == _DENOTATION and axis.dim_value == size
    }


def likely_batch(graph: GraphProto) -> tuple[ValueInfoProto, int] | None:
    """In the first input that has several axes, or else any: the one that is said to be the batch, or the first."""
    first = max(fed(graph), key=lambda value: min(len(_axes(value)), 2), default=None)
    if first is None or not _axes(first):
        return None
    is_said = [axis.denotation == _DENOTATION or "batch" in axis.dim_param.lower() for axis in _axes(first)]
    return first, is_said.index(max(is_said))


@contextmanager
def remembered(graph: GraphProto) -> Iterator[None]:
    """If the batch of `graph` is fixed to 1 inside, its axes are denoted."""
    inputs, outputs = _free_batch(graph)
    yield
    if inputs and inputs[0].dim_value == 1:
        for axis in (*(axis for axis in inputs if axis.dim_value == 1), *outputs):
            axis.denotation = axis.denotation or _DENOTATION


def _free_batch(graph: GraphProto) -> tuple[list[Axis], list[Axis]]:
    """Its axes in the inputs, with the surest first, and in the outputs."""
    if not (likely := likely_batch(graph)):
        return [], []
    first, index = likely
    batch = _axes(first)[1 if has_time_first(graph, first) else index]
    if is_fixed(batch):
        return [], []

    def found(values: Iterable[ValueInfoProto]) -> list[Axis]:
        """Some exporters give each axis a name of its own."""
        free = ([axis for axis in _axes(value) if not is_fixed(axis)] for value in values if value.name != first.name)
        return [max(axes, key=lambda axis: "" != axis.dim_param == batch.dim_param) for axes in free if axes]

    return [batch, *found(fed(graph))], found(graph.output)


def has_time_first(graph: GraphProto, value: ValueInfoProto) -> bool:
    """Whether its second axis is that of a sequence or a state which a recurrent layer is fed."""
    layers = (node for node in graph.node if node.op_type in RECURRENT)
    plain = (node for node in layers if not any(each.name == "layout" and each.i for each in node.attribute))
    given = {name for node in plain for name in (node.input[0], *node.input[5:7])}
    names = {axis.dim_param for each in graph.input if each.name in given for axis in _axes(each)[1:2]} - {""}
    return any(value.name in given or axis.dim_param in names for axis in _axes(value)[1:2])


def _axes(value: ValueInfoProto) -> Sequence[Axis]:
    return value.type.tensor_type.shape.dim
