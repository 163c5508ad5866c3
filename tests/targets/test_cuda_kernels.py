"""`gpu` adds no operator, type and opset for which CUDA has no kernel."""

import onnx
import pytest
from checker.example import examples
from helpers import Rewrite, parse
from onnx import helper

from shapeopt import pipeline
from shapeopt.formats.reading.load import load
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.rewrite.registry import RULES
from shapeopt.targets.ort_gpu.kernels import lacks_kernel
from shapeopt.targets.ort_gpu.target import OrtGpu

CLAMPS = "g (T[2, 8] x) => (T[2, 8] y) <T low = {0}, T high = {9}> { a = Max(x, low)  y = Min(a, high) }"
POOL = """g (float[1, 16, 64, 64] x) => (float[1, 16, 32, 32] y)
    <int64[6] apart = {1, 16, 32, 2, 32, 2}, int64[2] axes = {3, 5}> {
    t = Reshape(x, apart)  y = ReduceMax<keepdims = 0>(t, axes) }"""


@pytest.mark.parametrize(("dtype", "has_kernel"), [("float", True), ("int64", True), ("int32", False)])
def test_the_type_decides(dtype, has_kernel):
    done = Rewrite(CLAMPS.replace("T", dtype), target="gpu")
    assert done.ops == (["Clip"] if has_kernel else ["Max", "Min"])
    assert has_kernel or "CUDA" in done.refusals["merge_clamps"]


@pytest.mark.parametrize(
    ("opset", "has_kernel"), [(21, True), pytest.param(22, False, marks=pytest.mark.recent_runtime)]
)
def test_the_opset_decides(opset, has_kernel):
    assert ("MaxPool" in Rewrite(parse(POOL, opset), target="gpu").ops) == has_kernel


def test_nodes_that_fall_back_already_may_be_merged():
    text = CLAMPS.replace("Max(x, low)", "Clip(x, low)").replace("Min(a, high)", "Clip(a, low, high)")
    assert Rewrite(text.replace("T", "int32"), target="gpu").ops == ["Clip"]


def falling_back(model):
    """Read from the written nodes, so that what lifting and spelling add counts too."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    varying, found = {value.name for value in graph.input}, set()
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(node.input):
            varying.update(node.output)
            if code := types.get(node.output[0] if node.op_type == "Where" else node.input[0]):
                found.add((".".join(filter(None, [node.domain, node.op_type])), helper.tensor_dtype_to_np_dtype(code)))
    return {(name, dtype) for name, dtype in found if lacks_kernel(name, dtype.name, model.opset_import[0].version)}


@pytest.mark.recent_runtime
def test_no_example_of_a_rule_gains_a_node_that_falls_back():
    for rule, some in examples().items():
        for example in some if issubclass(OrtGpu, RULES[rule].target) else ():
            model, options = example.model(), RewriteOptions(target="gpu", contrib=RULES[rule].contrib)
            assert falling_back(pipeline.rewrite(load(model), options).model.to_proto()) <= falling_back(model), rule
