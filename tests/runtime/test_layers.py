"""Kernels are traced to the nodes that they stand for. Shapes and names are checked, and no time."""

import numpy as np
import pytest
from api.models import named
from helpers import parse, rand
from onnx import helper
from runtime.checking import model

from shapeopt.runtime.benchmark import Benchmark, Estimate, Timing
from shapeopt.runtime.layers import peaks, work
from shapeopt.runtime.layers.trace import TracedProfile, with_layers
from shapeopt.runtime.session import Engine
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.stopwatch import Signature, Stopwatch, TensorType

BLOCKS = """g (float[1, 16, 32, 32] x) => (float[1, 16, 32, 32] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, v)  b = Relu(a)
    c = Conv<pads = [1, 1, 1, 1]>(b, w)  d = Relu(c)
    e = Conv(d, p)  y = Sin(e) }"""
WEIGHTS = {"v": rand(16, 16, 3, 3), "w": rand(16, 16, 3, 3) + 1, "p": rand(16, 16, 1, 1)}
PIXELS = 16 * 32 * 32


@pytest.fixture(autouse=True)
def round_rates(monkeypatch):
    monkeypatch.setattr(peaks.Peaks, "multiplications_per_second", lambda *_: 1e9)
    monkeypatch.setattr(peaks.Peaks, "bytes_per_second", lambda *_: 1e9)


def traced(*protos, threads=2):
    """As if each model took 10 ms."""
    inputs = protos[0].graph.input
    feed = {v.name: np.ones([d.dim_value for d in v.type.tensor_type.shape.dim], np.float32) for v in inputs}
    stopwatch = Stopwatch(Engine(optimized=True), VerifySettings(), threads, feed)
    found = Benchmark("cpu", {}, [Timing(Estimate(10, 10, 10), 1, {}, {}) for _ in protos], None)
    return with_layers(found, [TracedProfile.of(stopwatch, model(each), 0) for each in protos], stopwatch)


def products(timing):
    return {tuple(layer.nodes): layer.multiplications for layer in timing.layers if layer.multiplications}


def test_repeated_layers_are_together_under_their_own_names():
    (timing,) = traced(named(parse(BLOCKS, **WEIGHTS))).timings
    assert products(timing) == {("/net/a", "/net/c"): 2 * PIXELS * 144, ("/net/e",): PIXELS * 16}
    assert sum(layer.milliseconds for layer in timing.layers) == pytest.approx(10)
    assert (timing.limit.bound, timing.limit.milliseconds) == ("multiplications", pytest.approx(PIXELS * 304 / 1e6))
    sine = next(layer for layer in timing.layers if layer.operator == "Sin")
    assert (sine.inputs, sine.needed_milliseconds) == (["float[1,16,32,32]"], pytest.approx(8 * PIXELS / 1e6))


def test_a_node_without_a_name_goes_by_its_result():
    assert set(products(traced(parse(BLOCKS, **WEIGHTS)).timings[0])) == {("a", "c"), ("e",)}


@pytest.mark.parametrize(("threads", "idle"), [(2, {"CumSum"}), (1, set())])
def test_a_kernel_that_leaves_threads_idle_is_marked(threads, idle):
    text = """g (float[256, 256] x) => (float[65536] y) <int64[1] flat = {-1}, int64 axis = {0}> {
        p = MatMul(x, x)  f = Reshape(p, flat)  y = CumSum(f, axis) }"""
    layers = traced(parse(text), threads=threads).timings[0].layers
    assert {layer.operator for layer in layers if layer.one_thread} - {"Reshape"} == idle


def test_one_row_is_limited_by_reading_the_weights_and_folded_products_do_not_count():
    text = "g (float[1, 256] x) => (float[1, 256] y) { w = MatMul(u, v)  y = MatMul(x, w) }"
    (timing,) = traced(parse(text, u=rand(256, 128), v=rand(128, 256))).timings
    assert (timing.limit.bound, timing.limit.multiplications) == ("memory", 256 * 256)
    assert timing.limit.bytes_read == 4 * (256 * 256 + 256)


def test_a_fusion_that_is_named_after_no_node_is_found():
    text = """g (float[4, 64] x) => (float[4, 64] y) <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
        s = Sin(x)  a = Div(s, root)  b = Erf(a)  c = Add(b, one)  d = Mul(s, c)  gelu = Mul(d, half)
        y = Cos(gelu) }"""
    layers = traced(named(parse(text))).timings[0].layers
    assert {each.operator: each.nodes for each in layers} == {
        "Sin": ["/net/s"],
        "Gelu": ["/net/gelu"],
        "Cos": ["/net/y"],
    }


def test_every_turn_of_a_loop_counts():
    text = """g (float[8, 8] x) => (float[8, 8] y) <int64 n = {5}, bool go = {1}> {
        y = Loop(n, go, x) <body = b (int64 i, bool c, float[8, 8] h) => (bool d, float[8, 8] k) {
            d = Identity(c)  k = MatMul(h, x) }> }"""
    assert products(traced(parse(text)).timings[0]) == {("k",): 5 * 512}


def test_two_models_are_lined_up_by_the_names_that_they_share():
    first = "g (float[8, 8] x) => (float[8, 8] y) { a = Sin(x)  b = Exp(a)  c = Cos(b)  y = Tan(c) }"
    second = "g (float[8, 8] x) => (float[8, 8] y) { a = Sin(x)  new = Sinh(a)  c = Cosh(new)  y = Tan(c) }"
    found = traced(parse(first), parse(second))
    changes = {change.nodes[0]: change for change in found.layer_changes}
    (replaced,) = changes.keys() - {"a", "y"}
    assert replaced in ("b", "c")
    assert set(changes[replaced].operators_after) <= {"Sinh", "Cosh"}
    assert (changes["a"].operators_before, changes["y"].operators_after) == (["Sin"], ["Tan"])
    assert sum(change.milliseconds_after for change in changes.values()) == pytest.approx(10)
    assert {each.operator: each.nodes for each in found.timings[1].layers}["Sinh"] == [replaced]


@pytest.mark.parametrize(
    ("operator", "attributes", "inputs", "output", "count"),
    [
        ("Conv", {"group": 4}, [(1, 8, 5), (12, 2, 3)], (1, 12, 3), 36 * 6),
        ("ConvTranspose", {}, [(1, 8, 5), (8, 2, 3)], (1, 2, 7), 40 * 6),
        ("QLinearConv", {}, [(1, 8, 5), (), (), (2, 8, 1)], (1, 2, 5), 80),
        ("Gemm", {"transA": 1}, [(7, 3), (7, 2)], (3, 2), 42),
        ("MatMulNBits", {}, [(2, 64), (5, 2, 16)], (2, 5), 640),
        ("Einsum", {"equation": "...ij, ...jk -> ...ik"}, [(5, 1, 2, 3), (7, 3, 4)], (5, 7, 2, 4), 35 * 24),
        ("LSTM", {}, [(9, 2, 3), (1, 16, 3), (1, 16, 4)], (9, 1, 2, 4), 18 * 112),
        ("MultiHeadAttention", {}, [(1, 3, 8), (1, 5, 8), (1, 5, 8)], (1, 3, 8), 2 * 3 * 5 * 8),
        ("Mul", {}, [(4,), (4,)], (4,), 0),
    ],
)
def test_multiplications(operator, attributes, inputs, output, count):
    shapes = Signature(*(tuple(TensorType("float", shape) for shape in side) for side in (inputs, [output])))
    assert work.multiplications(helper.make_node(operator, [], [], **attributes), shapes) == count
