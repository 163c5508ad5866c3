"""Apply what the user asked for before any rule runs: fixed sizes, a cut, frozen defaults."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from onnx import GraphProto, ModelProto, TensorShapeProto, ValueInfoProto

from shapeopt.errors import BadInput
from shapeopt.formats.walk import all_graphs, all_nodes, captured_names, given_names, subgraphs

LAYERS = re.compile("Conv|Gemm|MatMul|Einsum|LSTM|GRU|RNN|Attention")


def overridable(graph: GraphProto) -> list[str]:
    """Inputs that have a default, and so are no constants."""
    defaults = {tensor.name for tensor in graph.initializer}
    return [value.name for value in graph.input if value.name in defaults]


def fed(graph: GraphProto) -> list[ValueInfoProto]:
    """The inputs that have no default."""
    defaults = set(overridable(graph))
    return [value for value in graph.input if value.name not in defaults]


def lists_weights_by_habit(model: ModelProto) -> bool:
    """Whether every initializer of a model with layers is an input, as some exporters write it. Nobody chose those."""
    if len(listed := set(overridable(model.graph))) < 2 or model.ir_version < 4:
        return False
    unlisted = {tensor.name for tensor in model.graph.initializer} - listed
    nodes = list(all_nodes(model.graph))
    has_matrices = any(len(tensor.dims) > 1 for tensor in model.graph.initializer)
    has_layers = has_matrices and any(LAYERS.search(node.op_type) for node in nodes)
    return has_layers and all(unlisted.isdisjoint(node.input) for node in nodes)


def freeze_initializers(model: ModelProto) -> None:
    for graph in all_graphs(model.graph) if model.ir_version < 4 else [model.graph]:
        frozen = set(overridable(graph))
        _keep(graph.input, lambda value: value.name not in frozen)  # noqa: B023
    model.ir_version = max(model.ir_version, 4)


def _keep(items: Sequence[object], wanted: Callable[..., object]) -> None:
    kept = list(filter(wanted, items))
    del items[:]  # type: ignore[attr-defined]
    items.extend(kept)  # type: ignore[attr-defined]


def fix_shapes(graph: GraphProto, shapes: Mapping[str, Sequence[int | str]]) -> list[str]:
    """Returns the axes that were fixed. One that has a size already stays, and a free one may get a name."""
    fixed = []
    for value, sizes in shaped_inputs(graph, shapes):
        name, tensor = value.name, value.type.tensor_type
        if not tensor.HasField("shape"):
            tensor.shape.SetInParent()
            for _ in sizes:
                tensor.shape.dim.add()
        if len(sizes) != len(tensor.shape.dim) or any(
            size == "" if isinstance(size, str) else size < -1 for size in sizes
        ):
            raise BadInput(f"--input-shape: {name!r} needs {len(tensor.shape.dim)} sizes, not {list(sizes)}")
        for axis, (declared, size) in enumerate(zip(tensor.shape.dim, sizes)):
            if is_fixed(declared):
                continue
            if isinstance(size, str):
                declared.dim_param = size
            elif size >= 0:
                declared.dim_value = size
                fixed.append(f"{name}[{axis}]={size}")
    return fixed


def is_fixed(axis: TensorShapeProto.Dimension) -> bool:
    return axis.HasField("dim_value") and axis.dim_value >= 0


def shaped_inputs(
    graph: GraphProto, shapes: Mapping[str, Sequence[int | str]]
) -> Iterator[tuple[ValueInfoProto, Sequence[int | str]]]:
    inputs = {value.name: value for value in graph.input}
    for name, sizes in shapes.items():
        if not name:
            if len(names := [value.name for value in fed(graph)]) != 1:
                raise BadInput(f"--input-shape: needs a name, as in NAME:SHAPE; the inputs are {names}")
            name = names[0]
        if name not in inputs or not inputs[name].type.HasField("tensor_type"):
            raise BadInput(f"--input-shape: there is no tensor input {name!r}; the inputs are {list(inputs)}")
        yield inputs[name], sizes


def fix_dims(graph: GraphProto, sizes: Mapping[str, int]) -> list[str]:
    """Returns the axes that were fixed."""
    axes = [(v.name, axis, size) for v in graph.input for axis, size in enumerate(v.type.tensor_type.shape.dim)]
    names = sorted({size.dim_param for *_, size in axes} - {""})
    for name, value in sizes.items():
        if name not in names:
            raise BadInput(f"--dim: no input has a size named {name!r}; the names are {names}")
        if value < 0:
            raise BadInput(f"--dim: {name!r} cannot be {value}")
    fixed = [(name, axis, size) for name, axis, size in axes if size.dim_param in sizes]
    for *_, size in fixed:
        size.dim_value = sizes[size.dim_param]
    return [f"{name}[{axis}]={size.dim_value}" for name, axis, size in fixed]


def forget_output_names(graph: GraphProto, is_stale: Callable[[str], bool]) -> None:
    """An output size whose name no longer means anything is worked out anew."""
    for size in (size for value in graph.output for size in value.type.tensor_type.shape.dim):
        if size.dim_param and is_stale(size.dim_param):
            size.ClearField("dim_param")


def input_size_names(graph: GraphProto) -> set[str]:
    return {size.dim_param for value in graph.input for size in value.type.tensor_type.shape.dim} - {""}


def require_tensors(graph: GraphProto, names: Sequence[str], option: str) -> None:
    known = given_names(graph).union(*(node.output for node in graph.node)) if names else set()
    for name in names:
        if not name or name not in known:
            raise BadInput(f"{option}: the main graph has no tensor {name!r}")


def cut(graph: GraphProto, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]) -> None:
    """Keep what leads to `outputs` from `inputs`, and from any of the old inputs that are still needed."""
    given = {value.name for value in inputs}
    needed, live = {value.name for value in outputs}, set()
    for index, node in reversed(list(enumerate(graph.node))):
        if needed.intersection(node.output) - given:
            live.add(index)
            needed.update(node.input, *map(captured_names, subgraphs(node)))
    nodes = [graph.node[index] for index in sorted(live)]
    for node in nodes:
        node.output[:] = [f"{name}/unused" if name in given else name for name in node.output]
    kept = [*inputs, *(value for value in graph.input if value.name in needed - given)]
    for name, items in (("node", nodes), ("input", kept), ("output", list(outputs))):
        graph.ClearField(name)
        getattr(graph, name).extend(items)
    _keep(graph.initializer, lambda tensor: tensor.name in needed - given)
    _keep(graph.sparse_initializer, lambda tensor: tensor.values.name in needed - given)
    _keep(graph.value_info, lambda value: value.name in needed - given)
