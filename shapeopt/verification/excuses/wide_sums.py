"""The original with its sums added up in float64. What that changes is the original's own rounding.

A nudge does not show it: in a long sum of like values, every term is rounded the same way.
"""

from onnx import NodeProto, TensorProto, helper, shape_inference

from shapeopt.formats.edits.opsets import opset_of
from shapeopt.runtime.runnable import Runnable

_SUMS = {"GlobalAveragePool", "ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare"}


def widened(runnable: Runnable) -> Runnable | None:
    """None if the main graph has no sum of float32."""
    if not any(node.op_type in _SUMS for node in runnable.flow.graph.node):
        return None
    try:
        typed = shape_inference.infer_shapes(runnable.model.proto).graph
    except shape_inference.InferenceError:  # onnxruntime runs some models that onnx finds fault with
        return None
    values = (*typed.input, *typed.value_info, *typed.output)
    floats = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT}
    opset = opset_of(runnable.model.proto)
    nodes: list[NodeProto] = []
    for node in runnable.flow.graph.node:
        nodes += _in_float64(node, opset) if node.op_type in _SUMS and node.input[0] in floats else [node]
    if len(nodes) == len(runnable.flow.graph.node):
        return None
    wide = runnable.copy()
    del wide.model.proto.graph.node[:]
    wide.model.proto.graph.node.extend(nodes)
    return wide


def _in_float64(node: NodeProto, opset: int) -> list[NodeProto]:
    operand, total = f"{node.output[0]}#operand", f"{node.output[0]}#total"
    if node.op_type == "GlobalAveragePool":
        summing = _mean_of_each_channel(node, operand, total, opset)
    else:
        summing = [helper.make_node(node.op_type, [operand, *node.input[1:]], [total])]
        summing[0].attribute.extend(node.attribute)
    return [
        helper.make_node("Cast", node.input[:1], [operand], to=TensorProto.DOUBLE),
        *summing,
        helper.make_node("Cast", [total], node.output, to=TensorProto.FLOAT),
    ]


def _mean_of_each_channel(pool: NodeProto, operand: str, total: str, opset: int) -> list[NodeProto]:
    """onnxruntime has no pool of float64, and the rank may be unknown. The pool itself gives the shape."""
    flat, last, rows, mean, pooled, shape = (f"{total}#{index}" for index in range(6))

    def constant(name: str, numbers: list[int]) -> NodeProto:
        return helper.make_node(
            "Constant", [], [name], value=helper.make_tensor("", TensorProto.INT64, [len(numbers)], numbers)
        )

    return [
        constant(flat, [0, 0, -1]),
        constant(last, [2]),
        helper.make_node("Reshape", [operand, flat], [rows]),
        helper.make_node("ReduceMean", [rows, last], [mean])
        if opset >= 18
        else helper.make_node("ReduceMean", [rows], [mean], axes=[2]),
        helper.make_node("GlobalAveragePool", pool.input, [pooled]),
        helper.make_node("Shape", [pooled], [shape]),
        helper.make_node("Reshape", [mean, shape], [total]),
    ]
