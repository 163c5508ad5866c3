"""What rounding alone can do to a model's outputs: it is run with each of its floats off by a few roundings."""

import numpy as np
import onnx
import other_runtimes
from onnx import helper

PAIRS = 4  # of runs, one nudged each way, so that a value on the edge of a decision is seen on both sides
MARGIN = 12
FAR = 0.05


def is_noise(expected, actual, noisy):
    """For each element, whether the noisy results of the original stray about as far as `actual` does, or very far."""
    expected, actual, noisy = (np.asarray(x, np.float64) for x in (expected, actual, noisy))
    with np.errstate(all="ignore"):
        is_near = np.abs(actual - expected) <= MARGIN * np.abs(noisy - expected)
        return (is_near | ~np.isclose(noisy, expected, FAR, 0, equal_nan=True)).any(axis=0)


def noisy_outputs(model, feed, share):
    """Several results, in which inputs, constants and inner values have each moved by about this share."""
    scalable, types = _with_factors(model)
    outputs, rng = [value.name for value in model.graph.output], np.random.default_rng(0)

    def run(factors, names):
        given = {f"{name} factor": np.asarray(factor, types[name]) for name, factor in zip(types, factors)}
        return other_runtimes.run("onnxruntime", scalable, feed | given, names)

    values = run([1] * len(types), [f"{name} scaled" for name in types]) if types else []
    for _ in range(0 if isinstance(values, str) else PAIRS):
        nudges = [share * rng.standard_normal(value.shape) * ~_is_exact(value) for value in values]
        for sign in (1, -1):
            if not isinstance(result := run([1 + sign * nudge for nudge in nudges], outputs), str):
                yield result


def _is_exact(values):
    return (values == np.round(values)) & (np.abs(values) <= 1 / np.finfo(values.dtype).eps)


def _with_factors(model):
    """A serialized copy in which the nodes read each float times a new input, and the types of those floats."""
    graph = (model := onnx.shape_inference.infer_shapes(model)).graph
    codes = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    codes |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    nodes, types = [], {}
    for node in graph.node:
        for i, name in enumerate(node.input):
            if not codes.get(name) or (dtype := helper.tensor_dtype_to_np_dtype(codes[name])).kind != "f":
                continue
            if name not in types:
                types[name] = dtype
                nodes.append(helper.make_node("Mul", [name, f"{name} factor"], [f"{name} scaled"]))
                graph.input.append(helper.make_tensor_value_info(f"{name} factor", codes[name], None))
                graph.output.append(helper.make_empty_tensor_value_info(f"{name} scaled"))
            node.input[i] = f"{name} scaled"
        nodes.append(node)
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return model.SerializeToString(), types
