"""Kernels, bytes moved and peak memory when each operator is a kernel."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from helpers import ort, random_feed
from schedule.cases import CASES, graph_of, lifted, long_chain, model

from shapeopt import pipeline
from shapeopt.formats.reading.load import load
from shapeopt.ir.ops import Op
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.schedule.listing import kernel_listing
from shapeopt.schedule.summary import Totals, figures

ROW = 4 * 6 * 4  # the bytes of a float[4,6]
FREE = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"}


def profiled(proto, feed, folder):
    """Each node that onnxruntime ran and that is no alias, with the bytes that its tensors' sizes imply."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")  # packed weights are left out of a profile
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(proto.SerializeToString(), options)
    session.run(None, feed)
    events = [
        event["args"]
        for event in json.loads(Path(session.end_profiling()).read_text())
        if event["name"].endswith("_kernel_time")
    ]
    return sorted((event["op_name"], moved(event)) for event in events if event["op_name"] not in FREE)


def moved(event):
    operator, written = event["op_name"], int(event["output_size"])
    inputs = [
        math.prod(shape) * np.dtype({"float": "float32"}.get(dtype, dtype)).itemsize
        for tensor in event["input_type_shape"]
        for dtype, shape in tensor.items()
    ]
    if operator == "Slice":
        return 2 * written
    if operator == "Gather":
        return 2 * written + inputs[1]
    if operator == "Pad":
        return written + inputs[0] + inputs[2]
    if operator in ("Tile", "Expand") or operator.startswith("Reduce"):  # the other input only configures them
        return written + inputs[0]
    return written + sum(inputs)


PROFILED = ["elementwise", "views", "views_that_do_not_compose", "shifted_slices", "reductions", "matmul", "gemm"]
PROFILED += ["conv", "pools", "pad_and_concat", "gather", "opaque"]


@pytest.mark.parametrize("name", PROFILED)
def test_bytes_agree_with_a_profile(name, tmp_path):
    proto = model(CASES[name], n=4, m=5)
    graph, expected = lifted(proto), profiled(proto, random_feed(proto, {}), tmp_path)
    assert sorted((*kernel.operators, kernel.bytes) for kernel in kernel_listing(graph)) == expected
    assert figures(graph)[:2] == (len(expected), sum(size for _, size in expected))


@pytest.mark.parametrize("name", ["views", "views_that_do_not_compose", "reductions", "matmul", "conv"])
def test_bytes_after_rewriting_agree_with_a_profile_at_typical_sizes(name, tmp_path):
    result = pipeline.rewrite(load(model(CASES[name])), RewriteOptions(target="portable"))
    proto = result.model.to_proto()
    expected = profiled(proto, random_feed(proto, {"n": 1, "m": 128}), tmp_path)
    assert figures(result.after)[:2] == (len(expected), sum(size for _, size in expected))


def test_a_value_is_freed_after_its_last_reader():
    graph = graph_of("(float[4,6] x) => (y) { a = Exp(x)  b = Neg(a)  c = Abs(b)  y = Tanh(c) }")
    assert figures(graph) == Totals(4, 8 * ROW, 3 * ROW)


def test_a_reshape_is_free_and_keeps_its_source_alive():
    graph = graph_of("(float[4,6] x) => (y, z) { a = Exp(x)  y = Reshape(a, flat)  b = Neg(a)  z = Abs(b) }")
    assert figures(graph) == Totals(3, 6 * ROW, 4 * ROW)


def test_weights_are_read_but_are_no_activations():
    assert figures(graph_of("(float[4,6] x) => (y) { y = MatMul(x, dense) }")) == Totals(1, 2 * ROW + 64, ROW + 64)


def test_a_graph_without_kernels():
    assert figures(graph_of("(float[4,6] x) => (y) { y = Identity(x) }")) == Totals(0, 0, ROW)


def test_every_body_counts_and_the_larger_one_sets_the_peak():
    inner = 3 * 2 * ROW + (2 + 3) * ROW
    assert figures(graph_of(CASES["branches"], n=4, m=6)) == Totals(8, 7 * ROW + 1 + inner, 4 * ROW + 1)


def test_a_deep_chain():
    assert figures(long_chain(5000, lambda u: u.apply(Op.NEG))) == Totals(5000, 10000 * ROW, 3 * ROW)
