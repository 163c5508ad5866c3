"""What a model with a freed batch must compute: the original, run in a Loop on one sample at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, compose, helper, numpy_helper

from shapeopt.formats.edits.prepare import fed
from shapeopt.formats.model import Model

Join = tuple[int, int | None]  # an output's axis of samples, and how much of it one sample takes: None for all
_INSIDE, _OUTSIDE = "sample/", "samples/"


def sample_by_sample(
    original: Model, freed: GraphProto, batch: int, inputs: Mapping[str, int], outputs: Sequence[Join | None]
) -> Model:
    """A model with the interface of `freed`. `inputs` are the axes of samples, which fill the original's `batch`."""
    model = original.copy()
    graph = model.proto.graph
    weights = {tensor.name: _INSIDE + tensor.name for tensor in graph.initializer}  # onnx forgets those in bodies
    old = compose.add_prefix_graph(graph, _INSIDE, name_map=weights)
    outer, body = _Builder(GraphProto(name=graph.name), _OUTSIDE), _Builder(GraphProto(name="sample"), _INSIDE * 2)
    index, goes_on = f"{_OUTSIDE}index", f"{_OUTSIDE}goes_on"
    body.graph.input.append(helper.make_tensor_value_info(index, TensorProto.INT64, []))
    for name in (goes_on, f"{_OUTSIDE}carried"):  # before opset 11 a Loop must carry a value
        body.graph.input.append(helper.make_tensor_value_info(name, TensorProto.BOOL, []))
        body.graph.output.append(helper.make_tensor_value_info(body.node("Identity", name), TensorProto.BOOL, []))
    copies = body.node("Add", index, body.constant([0] * batch))
    for name in (value.name for value in graph.input):
        given = body.node("Gather", name, copies, axis=inputs[name]) if name in inputs else name
        body.graph.node.add(op_type="Identity", input=[given], output=[_INSIDE + name])
    body.graph.node.extend(old.node)
    for value, join in zip(old.output, outputs):
        own = value.name
        if join and join[1] is not None:
            own = body.node("Gather", own, body.constant(range(join[1])), axis=join[0])
        type = value.type.tensor_type.elem_type
        body.graph.output.append(helper.make_tensor_value_info(body.node("Identity", own), type, None))

    stacks = [f"{_OUTSIDE}stack_{number}" for number in range(len(outputs))]
    count, condition = _trips(outer, inputs)
    loop = helper.make_node("Loop", [count, condition, condition], [f"{_OUTSIDE}last", *stacks], body=body.graph)
    outer.graph.node.append(loop)
    for value, stack, join in zip(freed.output, stacks, outputs):
        if join:
            joined = _joined(outer, stack, join[0], len(value.type.tensor_type.shape.dim))
        else:
            joined = outer.node("Gather", stack, outer.constant(0))
        outer.graph.node.add(op_type="Identity", input=[joined], output=[value.name])

    defaults = {value.name for value in graph.input} - {value.name for value in fed(graph)}
    pairs = zip(graph.initializer, old.initializer)
    outer.graph.initializer.extend(tensor if tensor.name in defaults else renamed for tensor, renamed in pairs)
    outer.graph.sparse_initializer.extend(old.sparse_initializer)
    outer.graph.input.extend(freed.input)
    outer.graph.output.extend(freed.output)
    graph.CopyFrom(outer.graph)
    return model


class _Builder:
    """Its callers use only what is spelled alike in every opset."""

    def __init__(self, graph: GraphProto, prefix: str) -> None:
        self.graph, self._prefix = graph, prefix

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._prefix}{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def constant(self, values: int | Sequence[int]) -> str:
        name = f"{self._prefix}constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), name))
        return name


def _trips(outer: _Builder, inputs: Mapping[str, int]) -> list[str]:
    """The Loop's count, and a condition that fails to run unless all inputs have that many samples, and some."""
    counts = [outer.node("Gather", outer.node("Shape", name), outer.constant(axis)) for name, axis in inputs.items()]
    ranks = []
    for (name, axis), count in zip(inputs.items(), [*counts[1:], counts[0]]):
        last = outer.node("Gather", name, outer.node("Add", count, outer.constant([-1])), axis=axis)
        ranks.append(outer.node("Size", outer.node("Shape", last)))
    return [counts[0], outer.node("Cast", reduce(lambda a, b: outer.node("Add", a, b), ranks), to=TensorProto.BOOL)]


def _joined(outer: _Builder, stack: str, axis: int, rank: int) -> str:
    """The results that a Loop has stacked, one after the other along `axis`."""
    moved = outer.node("Transpose", stack, perm=[*range(1, axis + 1), 0, *range(axis + 1, rank + 1)])
    merged = outer.node("Reshape", moved, outer.constant([*[0] * axis, -1, 1, *[0] * (rank - axis - 1)]))
    return outer.node("Gather", merged, outer.constant(0), axis=axis + 1)
