"""Arithmetic is regrouped only where that cancels nothing, and nothing after it magnifies a rounding."""

import numpy as np
import pytest
from helpers import Rewrite, parse, rand
from passes.building import portable

SCALED = """g (float[N] x) => ({}[N] y) <float a = {{3}}, float b = {{41}}, float c = {{15}}> {{
    m = Mul(x, a)  d = Div(m, b)  y = {} }}"""
FEEDS = [{"x": np.arange(1000, dtype=np.float32)}]


@pytest.mark.parametrize(
    ("dtype", "step"), [("float", "Floor(d)"), ("int64", "Cast<to = 7>(d)"), ("bool", "GreaterOrEqual(d, c)")]
)
def test_scales_before_a_step_stay_apart(dtype, step):
    assert Rewrite(SCALED.format(dtype, step), feeds=FEEDS, tolerance=0).ops[:2] == ["Mul", "Div"]


def test_scales_before_a_smooth_function_are_combined():
    assert Rewrite(SCALED.format("float", "Sqrt(d)"), feeds=FEEDS).ops == ["Mul", "Sqrt"]


ROWS, IMAGE = "float[N, 16] x", "float[N, 3, 8, 8] x"
LAYER = {"w": rand(16, 16) / 4, "b": rand(16), "k": rand(16, 3, 4, 4)}
IMAGENET = np.float32([[[0.485]], [[0.456]], [[0.406]]]), np.float32([[[0.229]], [[0.224]], [[0.225]]])
NORMALIZED = "a = Sub(x, mean); n = Div(a, spread); y = Conv(n, k)"


@pytest.mark.parametrize("top", [1, 255])
def test_an_ordinary_normalization_goes_into_the_first_layer(top):
    weights = LAYER | {"mean": top * IMAGENET[0], "spread": top * IMAGENET[1]}
    feeds = [{"x": np.abs(rand(2, 3, 8, 8)) * top / 2}]
    assert portable(IMAGE, NORMALIZED, weights=weights, feeds=feeds, tolerance=1e-5).ops == ["Conv"]


@pytest.mark.parametrize("mean", [0.5, 3, 12, 1e6])
@pytest.mark.parametrize("source", ["a = Sub(x, mean)", "h = Gemm(x, dead, mean); a = Sub(h, mean)"])
def test_a_constant_feature_does_not_drown_the_others(mean, source):
    first = np.arange(16) == 0
    weights = LAYER | {"mean": np.where(first, mean, rand(16)), "spread": np.where(first, np.float32(1e-7), 1)}
    weights["dead"] = LAYER["w"] * ~first
    feeds = [{"x": np.where(first, mean, rand(8, 16))}]
    body = source + "; n = Div(a, spread); y = Gemm(n, w, b)"
    assert portable(ROWS, body, weights=weights, feeds=feeds, tolerance=1e-5 if mean < 1e6 else 1e-4).fired


def test_a_bias_survives_under_a_mask():
    feeds = [{"x": np.ones((2, 16), np.float32)}]
    body = "a = Sub($1.0, x); m = Mul(a, $-1e4); y = Add(m, b)"
    assert portable(ROWS, body, weights=LAYER, feeds=feeds, tolerance=0).ops == ["Sub", "Mul", "Add"]


@pytest.mark.parametrize("last", ["Sqrt(c)", "Pow(c, $0.4)", "Sign(c)"])
def test_black_stays_zero_through_a_layer(last):
    weights, feeds = {"k": np.abs(LAYER["k"])}, [{"x": np.full((1, 3, 8, 8), 0.06, np.float32)}]
    body = f"a = Sub(x, $0.06); n = Div(a, $0.86); c = Conv(n, k); y = {last}"
    assert portable(IMAGE, body, weights=weights, feeds=feeds, tolerance=0).ops[:2] == ["Sub", "Conv"]


@pytest.mark.parametrize(
    ("last", "folds"),
    [
        ("y = Greater(r, $0.5)", True),
        ("m = Mul(r, b); c = CumSum(m, $0); y = Sin(c)", False),
        ("m = Gemm(r, w, b); y = QuantizeLinear(m, $0.1)", False),
    ],
)
def test_a_trained_layer_takes_a_scale_unless_every_bit_counts(last, folds):
    done = portable(ROWS, "g = Gemm(x, w, b); s = Mul(g, $0.3); r = Tanh(s);" + last, weights=LAYER)
    assert ("fold_into_producer" in done.fired) == folds


def test_a_hidden_layer_before_a_sine_takes_its_scale():
    body = "h = Gemm(x, w, b); g = Gemm(h, w, b); s = Mul(g, $0.3); y = Sin(s)"
    assert "Mul" not in portable(ROWS, body, weights=LAYER, max_fold_size=4096).ops


@pytest.mark.parametrize(("last", "is_first"), [("y = Tanh(c)", True), ("s = CumSum(c, $2); y = Sin(s)", False)])
def test_a_conv_before_a_large_phase_keeps_its_sizes(last, is_first):
    body = """r = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, "", $[1.0, 1, 2]);
        c = Conv(r, k);"""
    done = portable("float[1, 16, 50] x", body + last, weights={"k": rand(8, 16, 1)})
    assert (done.ops[0] == "Conv") == is_first


def test_fourier_features_of_an_input_keep_their_phase():
    feeds = [{"x": rand(4, 16) * 1e5}]
    body = "g = Gemm(x, w, b); s = Mul(g, $6.283); y = Sin(s)"
    assert "Mul" in portable(ROWS, body, weights=LAYER, feeds=feeds, tolerance=0).ops


def test_a_flat_skip_keeps_its_layer_norm():
    body = """c = Conv(x, faint); s = Add(c, x); t = Transpose<perm = [0, 2, 3, 1]>(s);
        n = LayerNormalization<epsilon = 1e-6>(t, gain, gain); y = Transpose<perm = [0, 3, 1, 2]>(n)"""
    weights = {"faint": rand(24, 24, 1, 1) * 1e-12, "gain": rand(24)}
    feeds = [{"x": np.full((1, 24, 24, 24), 100, np.float32)}]
    assert (
        "LayerNormalization" in portable("float[1, 24, 24, 24] x", body, weights=weights, feeds=feeds, target="cpu").ops
    )


def test_the_mean_of_a_photo_stays_behind_its_layer():
    done = portable("float[N, 5000, 16] x", "m = MatMul(x, w); y = ReduceMean(m, $[1])", weights=LAYER)
    assert done.ops == ["MatMul", "ReduceMean"]


def test_a_scale_behind_the_last_quantizer_folds():
    body = "q = QuantizeLinear(x, $0.1); d = DequantizeLinear(q, $0.1); r = Relu(d); g = Gemm(r, w, b); y = Mul(g, b)"
    assert portable(ROWS, body, weights=LAYER).ops[-1] == "Gemm"


BRANCH = "If<then_branch = t () => (float[N] p) {{ {} }}, else_branch = e () => (float[N] q) {{ q = Neg(x) }}>(c)"


@pytest.mark.parametrize(
    "body",
    [
        "m = Mul(x, a) d = Div(m, b) y = " + BRANCH.format("p = Floor(d)"),
        "i = " + BRANCH.format("m = Mul(x, a) p = Div(m, b)") + " y = Floor(i)",
    ],
    ids=["step inside", "step outside"],
)
def test_a_step_is_seen_through_a_body(body):
    text = f"g (float[N] x, bool c) => (float[N] y) <float a = {{3}}, float b = {{41}}> {{ {body} }}"
    assert "Div" in Rewrite(text, feeds=[FEEDS[0] | {"c": np.array(True)}], tolerance=0).ops


@pytest.mark.parametrize(("sizes", "moves"), [("7, 7", True), ("H, W", False), ("300, 400", False)])
def test_a_long_mean_stays_on_the_vectorized_axes(sizes, moves):
    body = "t = Transpose<perm = [0, 3, 1, 2]>(x); y = ReduceMean<keepdims = 0>(t, $[2, 3])"
    assert ("Transpose" not in portable(f"float[N, {sizes}, 3] x", body).ops) == moves


def test_a_split_mean_of_whole_numbers_is_exact():
    feeds = [{"x": np.resize(np.float32([0, 1, 2]), (64, 6150)).T.copy()}]
    body = "m = ReduceMean(x, $[0]); y = Equal(m, $1.0)"
    assert "split_reduction" in portable("float[6150, 64] x", body, feeds=feeds, target="cpu").fired


@pytest.mark.filterwarnings("error::RuntimeWarning:shapeopt")
@pytest.mark.parametrize("odd", [1.0, np.inf, np.nan])
@pytest.mark.parametrize("place", ["k", "b"])
@pytest.mark.parametrize(
    ("rule", "last"),
    [("multiply_weights", "Conv(m, w)"), ("pool_before_product", "AveragePool<kernel_shape=[2, 2]>(m)")],
)
def test_weights_that_are_not_finite_are_not_regrouped(rule, last, place, odd):
    weights = {"k": rand(4, 4, 1, 1), "b": rand(4), "w": np.maximum(rand(4, 4, 1, 1, seed=1), 0)}
    weights[place].flat[0] = odd
    model = parse(f"g (float[1, 4, 6, 6] x) => (float[1, 4, H, W] y) {{ m = Conv(x, k, b)  y = {last} }}", **weights)
    assert (rule in Rewrite(model).fired) == (odd == 1)
