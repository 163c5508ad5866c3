"""Regroupings that only values near the model's own constants show to be wrong, each beside a harmless one."""

import numpy as np
import pytest
from helpers import parse, rand
from runtime.checking import mismatch, model, verify

from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.feeds.centres import centres


def floats(**arrays):
    return {name: np.asarray(value, np.float32) for name, value in arrays.items()}


def standardized(mean, spread, head="float[N, 4] x", front="t = Identity(x)"):
    """`(t - mean) / spread`, and the same with the mean scaled first."""
    weights = floats(mean=mean, spread=spread, gain=np.divide(1, spread), bias=-np.divide(mean, spread))
    bodies = "d = Sub(t, mean)  y = Div(d, spread)", "s = Mul(t, gain)  y = Add(s, bias)"
    return [parse(f"g ({head}) => (float[?, ?] y) {{ {front}  {body} }}", **weights) for body in bodies]


@pytest.mark.parametrize(
    ("head", "front"),
    [
        ("float[N, 4] x", "t = Identity(x)"),
        ("float[1, 4] x", "t = Identity(x)"),
        ("double[4, N] x", "f = Cast<to = 1>(x)  t = Transpose(f)"),
        ("float[N, 4] x", "bad = IsNaN(x)  r = Where(bad, mean, x)  t = Relu(r)"),
        ("float[N, 4] x", "t = Sqrt(x)"),
        ("float[N, 2, 2] x", "t = Flatten(x)"),
        ("float[N, 1] x, float[N, 3] z", "t = Concat<axis = 1>(z, x)"),
        ("float[N, 8] x", "u, t = Split<axis = 1, num_outputs = 2>(x)"),
    ],
)
@pytest.mark.recent_runtime
def test_a_mean_that_cancels_is_fed(head, front):
    assert verify(*standardized([0.2, -0.1, 0.4, 2021.3], [1.1, 0.7, 0.3, 3e-3], head, front)).mismatch
    assert not verify(*standardized([123.7, 116.3, 103.5, 0.485], [58.4, 57.1, 57.4, 0.229], head, front)).mismatch


def test_a_pictures_mean_may_be_folded_before_norms():
    text = """g (float[N, 27] x) => (float[N, 8] y) { FRONT
        a = LayerNormalization(h, gain)  r = Relu(a)  p = MatMul(r, w2)  y = LayerNormalization(p, gain) }"""
    w, b, mean = rand(27, 8), rand(8), np.full(27, 117.0)
    weights = floats(w=w, b=b, mean=mean, folded=b - mean @ w, w2=rand(8, 8), gain=np.ones(8))
    fronts = "d = Sub(x, mean)  h = Gemm(d, w, b)", "h = Gemm(x, w, folded)"
    near = {"x": np.float32(117 + rand(500, 27))}
    assert verify(*(parse(text.replace("FRONT", each), **weights) for each in fronts), input_data=[near]).mismatch == ""


def test_a_single_number_is_fed_near_its_mean():
    assert verify(*standardized(2021.3, 3e-3, "float[1, 1] x")).mismatch
    assert not verify(*standardized(116.3, 57.1, "float[1, 1] x")).mismatch


def test_a_given_feed_near_the_mean_is_not_excused_as_noise():
    feed = {"x": np.float32(811.3 + 1e-2 * rand(8, 4))}
    assert verify(*standardized([811.3] * 4, [1.1e-2] * 4), input_data=[feed]).mismatch


def test_a_range_keeps_the_feeds_from_the_mean():
    assert not verify(*standardized([2021.3] * 4, [3e-3] * 4), input_ranges={"x": (0, 1)}).mismatch


def test_centres_are_traced_back_to_the_inputs():
    text = """g (float[2, 3] x) => (float[2, 2] y) <int64[1] one = {1}, int64[1] end = {3}, float top = {255}> {
        s = Slice(x, one, end, one)  p = Div(s, top)  d = Sub(p, mean)  n = Div(d, spread)  y = Add(n, last) }"""
    flow = Dataflow(model(parse(text, **floats(mean=[0.5, 0.25], spread=[2, 4], last=1))))
    first, second = (layer["x"] for layer in centres(flow, {"x": rand(2, 3)}))
    np.testing.assert_allclose(first.value, [[np.nan, 127.5, 63.75]] * 2)
    np.testing.assert_allclose(first.spread[:, 1:], [[510, 1020]] * 2)
    np.testing.assert_allclose(second.value, [[np.nan, 127.5 - 510, 63.75 - 1020]] * 2)


@pytest.mark.parametrize(
    "node",
    [
        "ai.onnx.ml.Scaler<offset = [7.0, 9.0], scale = [4.0, 8.0]>(x)",
        "BatchNormalization<epsilon = 0.0>(x, gain, zero, mean, one)",
    ],
)
def test_operators_that_standardize_have_centres(node):
    weights = floats(gain=[4, 8], zero=[0, 0], mean=[7, 9], one=[1, 1])
    proto = parse(f"g (float[1, 2] x) => (float[1, 2] y) {{ y = {node} }}", domains=["ai.onnx.ml"], **weights)
    (layer,) = centres(Dataflow(model(proto)), {"x": rand(1, 2)})
    assert (layer["x"].value.tolist(), layer["x"].spread.tolist()) == ([[7, 9]], [[0.25, 0.125]])


@pytest.mark.parametrize("kind", ["float", "int64"])
def test_a_bias_under_a_mask_of_any_name_is_kept(kind):
    text = f"""g ({kind}[1, 9] keep) => (float[1, 9] y) <float one = {{1}}, float big = {{3e9}}> {{
        k = Cast<to = 1>(keep)  off = Sub(one, k)  fill = Mul(off, big)  y = Sub(bias, fill) }}"""
    absorbed = text.replace("off = Sub(one, k)", "off = Sub(bias, big)").replace("Mul(off,", "Mul(k,")
    original, *others = (
        parse(each, bias=rand(9))
        for each in (text, absorbed.replace("Sub(bias, fill)", "Add(off, fill)"), text.replace("off, big", "big, off"))
    )
    assert [bool(verify(original, other).mismatch) for other in others] == [True, False]


def test_an_epsilon_that_guards_a_division_is_kept():
    text = """g (float[N, 3] x) => (float[N, 3] y) <float level = {7.3}, float eps = {1e-9}> {
        d = Sub(x, level)  e = Add(d, eps)  y = Reciprocal(e) }"""
    assert "inf" in mismatch(text, "Add(d, eps)", "Identity(d)")


def test_a_black_pixel_stays_zero_under_a_root():
    text = """g (uint8[1, 6, 6, 3] x) => (float[1, 6, 6, 3] y) <float black = {17}, float gain = {0.3}> {
        f = Cast<to = 1>(x)  d = Sub(f, black)  s = Mul(d, gain)  y = Sqrt(s) }"""
    regrouped = "d = Mul(f, gain)  b = Constant<value_float = 5.100001>()  s = Sub(d, b)"
    assert "nan for 0.0" in mismatch(text, "d = Sub(f, black)  s = Mul(d, gain)", regrouped)


def test_a_single_row_is_put_at_its_centre_before_a_root():
    text = "g (float[1, 4] x) => (float[1, 2] y) { d = Sub(x, low)  p = MatMul(d, w)  y = Sqrt(p) }"
    weights = floats(low=[0.3] * 4, w=np.ones((4, 2)), total=1.2000002)
    regrouped = text.replace("d = Sub(x, low)  p = MatMul(d, w)", "d = MatMul(x, w)  p = Sub(d, total)")
    assert "nan for 0.0" in verify(parse(text, **weights), parse(regrouped, **weights)).mismatch


@pytest.mark.parametrize(
    ("kind", "test"), [("bool", "Identity(x)"), ("float", "Less(x, level)"), ("float", "Greater(x, level)")]
)
def test_the_share_of_all_is_one(kind, test):
    text = f"""g ({kind}[2, 41] x) => (bool[2, 1] y) <int64[1] last = {{1}}, float level = {{0.4}}, float one = {{1}},
        float share = {{0.024390243}}> {{
        b = {test}  f = Cast<to = 1>(b)  m = ReduceMean(f, last)  y = Equal(m, one) }}"""
    assert mismatch(text, "m = ReduceMean(f, last)", "s = ReduceSum(f, last)  m = Mul(s, share)")


def test_a_lengthened_sum_is_found():
    text = """g (float[N, 2, H, W] x) => (float[N, 2] y) <int64[1] w = {3}, int64[1] h = {2}, int64[2] both = {2, 3}> {
        rows = ReduceSum<keepdims = 0>(x, w)  y = ReduceSum<keepdims = 0>(rows, h) }"""
    assert "x[1,2,1024,1024]" in mismatch(text, "(rows, h)", "(x, both)")
    assert mismatch(text, "(x, w)", "(x, h)") == ""
    assert max(np.prod(feed["x"]) for feed in verify(text, max_memory=0.01).feeds) * 4 < 0.01 * 2**30 / 4


@pytest.mark.parametrize("mean", ["ReduceMean(x, last)", "GlobalAveragePool(x)"])
def test_a_sum_may_be_more_accurate_than_the_original(mean):
    text = f"""g (float[1, 1, 2000000] x) => (float[1, 1, 1] y) <int64[1] last = {{2}}, float k = {{1.05}}> {{
        y = {mean} }}"""
    flat = [{"x": np.full((1, 1, 2000000), 0.7, np.float32)}]
    wide = "d = Cast<to = 11>(x)  m = ReduceMean(d, last)  f = Cast<to = 1>(m)  y = "
    found = verify(text, text.replace(f"y = {mean}", wide + "Identity(f)"), input_data=flat)
    assert found.mismatch == "" and found.largest_error > 1e-4
    assert mismatch(text, f"y = {mean}", wide + "Mul(f, k)", input_data=flat)


def test_a_flat_row_has_no_variance():
    text = "g (float[N, 96] x) => (float[N, 96] y) { BODY }"
    spelled = """m = MEAN  d = Sub(x, m)  s = Mul(d, d)  v = ReduceMean(s, last)  e = Add(v, eps)  r = Sqrt(e)
        y = Div(d, r)""".replace("MEAN", "MatMul(x, share)")
    weights = floats(gain=np.ones(96), share=np.full((96, 1), 1 / 96), eps=1e-5) | {"last": np.array([1])}
    norm, product = (
        parse(text.replace("BODY", body), **weights) for body in ("y = LayerNormalization(x, gain)", spelled)
    )
    assert "for 0.0" in verify(norm, product).mismatch


def test_the_mean_of_ones_is_floored_to_one():
    text = """g (float[2, 41] x) => (float[2, 1] y) <int64[1] last = {1}, float share = {0.024390243}> {
        m = ReduceMean(x, last)  y = Floor(m) }"""
    assert mismatch(text, "m = ReduceMean(x, last)", "s = ReduceSum(x, last)  m = Mul(s, share)")
