"""Edits that both models get alike, so that onnxruntime can run them and their results can be compared."""

from dataclasses import replace

from onnx import NodeProto, TensorProto, helper, inliner

from shapeopt.formats.walk import all_graphs, all_nodes
from shapeopt.runtime.dataflow import counterparts
from shapeopt.runtime.inputs import inputs_of
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import NOT_IN_NUMPY

_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_NOT_IN_NUMPY = {code for name, code in TensorProto.DataType.items() if NOT_IN_NUMPY.search(name)}


def made_runnable(runnable: Runnable) -> Runnable:
    return _with_numpy_types(_with_distinct_names(runnable) if _repeats_names(runnable) else runnable)


def like(runnable: Runnable, original: Runnable) -> Runnable:
    """`runnable`, made comparable to `original`. Repeated names that the original does not have remain a fault."""
    runnable = _seeded(runnable, original)
    return made_runnable(runnable) if _repeats_names(original) else _with_numpy_types(runnable)


def with_telling_names(runnable: Runnable) -> Runnable:
    """onnxruntime says which node refused a feed by its type and name, so these must tell the nodes apart."""
    unnamed = [node.op_type for node in runnable.flow.nodes if not node.name]
    floats = (
        spec.dtype.kind == "f" and all(isinstance(d, int) for d in spec.dims or "?")
        for spec in inputs_of(runnable.model.proto)
    )
    # Floats of fixed shapes leave nothing to search for, and then the model need not be written again.
    return (
        runnable if len(set(unnamed)) == len(unnamed) or all(floats) else _with_distinct_names(runnable, unnamed=True)
    )


def is_random(node: NodeProto) -> bool:
    return node.op_type in _RANDOM or (node.op_type == "Dropout" and len(node.input) == 3)


def _seeded(runnable: Runnable, original: Runnable) -> Runnable:
    """Give each random node the seed of its counterpart in `original`, so that both draw the same numbers."""
    runnable = _inlined(runnable)
    if not any(map(is_random, runnable.flow.nodes)):
        return runnable
    runnable = runnable.copy()
    old, new = ([node for node in side.flow.nodes if is_random(node)] for side in (_inlined(original), runnable))
    for turn, node in enumerate(counterparts(old, new), 1):
        if node is not None:
            seed = 7919 * turn  # the generator is linear, so neighbouring seeds start alike
            others = [attribute for attribute in node.attribute if attribute.name != "seed"]
            del node.attribute[:]
            node.attribute.extend(
                [*others, helper.make_attribute("seed", seed if node.op_type == "Dropout" else 1.0 * seed)]
            )
    return runnable


def _repeats_names(runnable: Runnable) -> bool:
    names = ([node.name for node in graph.node if node.name] for graph in all_graphs(runnable.flow.graph))
    return any(len(set(each)) < len(each) for each in names)


def _with_distinct_names(runnable: Runnable, *, unnamed: bool = False) -> Runnable:
    """onnxruntime refuses two nodes of one name, which ONNX allows."""
    runnable = runnable.copy()
    for index, node in enumerate(runnable.flow.nodes):
        if bool(node.name) != unnamed:
            node.name = f"{node.name}#{index}"
    return runnable


def _with_numpy_types(runnable: Runnable) -> Runnable:
    """onnxruntime cannot take or give bfloat16, float8 or 4-bit arrays, so these cross the border as float32."""
    graph = runnable.model.proto.graph
    if not any(value.type.tensor_type.elem_type in _NOT_IN_NUMPY for value in (*graph.input, *graph.output)):
        return runnable
    runnable = runnable.copy()
    graph, watched = runnable.model.proto.graph, dict(runnable.watched)
    for value in graph.output:
        if value.type.tensor_type.elem_type in _NOT_IN_NUMPY:
            graph.node.append(helper.make_node("Cast", [value.name], [f"{value.name}#wide"], to=TensorProto.FLOAT))
            watched |= {label: f"{name}#wide" for label, name in watched.items() if name == value.name}
            value.name, value.type.tensor_type.elem_type = f"{value.name}#wide", TensorProto.FLOAT
    for value in graph.input:
        if (narrow := value.type.tensor_type.elem_type) in _NOT_IN_NUMPY:
            runnable.flow.redirect(value.name, f"{value.name}#narrow")
            graph.node.insert(0, helper.make_node("Cast", [value.name], [f"{value.name}#narrow"], to=narrow))
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    return Runnable(runnable.model, None, watched)


def _inlined(runnable: Runnable) -> Runnable:
    """Each call of a function that draws random numbers needs a seed of its own."""
    proto = runnable.model.proto
    if not any(is_random(node) for function in proto.functions for node in all_nodes(function)):
        return runnable
    return Runnable(replace(runnable.model, proto=inliner.inline_local_functions(proto)), None, runnable.watched)
