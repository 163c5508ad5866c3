import numpy as np
import pytest
from helpers import Rewrite, rand, run
from passes.building import model

RULE = "draw_bias_from_norm"
TUNED = {RULE: "drawn"}
NORM = "n = LayerNormalization(x, scale, shift);"
PRE = NORM + "m = MatMul(n, w); y = Add(m, b);"
POST = NORM + "m = MatMul(n, w); a = Add(m, b); h = Relu(a); o = MatMul(h, back); p = Add(o, c); s = Add(n, p);"
POST += "y = LayerNormalization(s, scale, shift);"


def layer(body, inputs="float[N, 20, 64] x", **changes):
    weights = {"scale": 1 + rand(64) / 20, "shift": rand(64, seed=1) / 8, "w": rand(64, 96) / 8, "b": rand(96)}
    weights |= {"back": rand(96, 64) / 8, "c": rand(64, seed=2) / 4} | changes
    return model(inputs, body, **{name: value for name, value in weights.items() if f" {name}" in body})


def test_a_bias_after_a_norm_goes_into_the_weights():
    done = Rewrite(layer(PRE), sizes=[{"N": 3}, {"N": 0}], tolerance=1e-5)
    assert done.ops == ["LayerNormalization", "MatMul"]


def test_a_scale_may_have_zeros():
    scale = np.where(np.arange(64) % 5, rand(64), 0).astype(np.float32)
    assert Rewrite(layer(PRE, scale=scale), tolerance=1e-5, picks=TUNED).ops == ["LayerNormalization", "MatMul"]


@pytest.mark.parametrize("body", [PRE, POST], ids=["pre", "post"])
def test_a_norm_with_outlier_channels_is_left_to_the_tuner(body):
    scale = np.where(np.arange(64) == 9, 0.3, 1).astype(np.float32)
    original = layer(body.replace("y = LayerNormalization(s, scale", "y = LayerNormalization(s, shift"), scale=scale)
    assert [RULE in Rewrite(original, picks=picks).fired for picks in (None, TUNED)] == [False, True]


def test_rows_may_be_picked_on_the_way_to_a_gemm():
    body = NORM + "g = Gather<axis = 1>(n, $[3, 1, 7, 7]); f = Reshape(g, $[-1, 64]); y = Gemm<transB = 1>(f, w, b)"
    done = Rewrite(layer(body, w=rand(96, 64)), tolerance=1e-5)
    assert RULE in done.fired
    assert len(done.model.graph.node[-1].input) == 2


def test_both_biases_of_a_post_norm_layer_go():
    done = Rewrite(layer(POST), tolerance=1e-5)
    assert done.ops == ["LayerNormalization", "MatMul", "Relu", "MatMul", "Sum", "LayerNormalization"]


@pytest.mark.parametrize(
    "body",
    [
        PRE + "y2 = Tanh(n)",
        POST + "y2 = Tanh(s)",
        POST.replace("y = LayerNormalization(s, scale, shift)", "y = Tanh(s)"),
        POST.replace("y = LayerNormalization(s, scale, shift)", "y = Softmax<axis = 1>(s)"),
        NORM + "t = Transpose<perm = [0, 2, 1]>(n); r = Reshape(t, $[0, 20, 64]); m = MatMul(r, w); y = Add(m, b)",
        NORM + "f = Gather<axis = 2>(n, picks); m = MatMul(f, w); y = Add(m, b)",
    ],
    ids=["norm_is_seen", "sum_is_seen", "no_next_norm", "other_axis", "rows_are_mixed", "channels_are_picked"],
)
def test_a_bias_stays_unless_only_products_and_norms_see_the_rows(body):
    assert RULE not in Rewrite(layer(body, picks=np.arange(64) ** 2 % 64)).fired


def test_an_rms_norm_has_no_known_sum():
    body = PRE.replace("LayerNormalization(x, scale, shift)", "RMSNormalization(x, scale)")
    rms = model("float[2, 20, 64] x", body, 23, scale=rand(64), w=rand(64, 96), b=rand(96))
    assert RULE not in Rewrite(rms).fired


def test_a_tiny_scale_before_a_skip_would_magnify_rounding():
    scale = np.where(np.arange(64) == 9, 0, 1).astype(np.float32)
    assert "magnify" in Rewrite(layer(POST, scale=scale), picks=TUNED).refusals[RULE]


@pytest.mark.parametrize("body", [PRE, POST], ids=["pre", "post"])
@pytest.mark.parametrize(
    ("spread", "mean", "bias"), [(1e-7, 0, 1e-6), (1, 300, 1e-4), (1, 0, 900), (1, 300, 900), (1e4, 0, 1)]
)
def test_rounding_stays_near_the_originals(body, spread, mean, bias):
    sizes = {"shift": rand(64) * bias / 8, "b": np.clip(rand(96), -1, 1) * bias, "c": rand(64, seed=2) * bias / 8}
    original = layer(body, **sizes)
    x = rand(2, 20, 64) * np.float32(spread) + np.float32(mean)
    done = Rewrite(original, feeds=[{"x": x}], tolerance=1e-3)
    (expected,), (nudged,), (actual,) = (
        run(m, {"x": v})
        for m, v in ((original, x), (original, np.nextafter(x, rand(*x.shape, seed=1) * np.inf)), (done.model, x))
    )
    assert RULE in done.fired or bias == 900 or "magnify one rounding" in done.refusals[RULE]
    assert np.abs(actual - expected).max() <= 16 * max(np.abs(nudged - expected).max(), 1e-7 * np.abs(expected).max())


def test_a_bias_that_dwarfs_the_product_would_magnify_the_rounding_of_the_mean():
    assert "magnify" in Rewrite(layer(PRE, w=rand(64, 96) / 1000)).refusals[RULE]


def test_an_old_gemm_cannot_go_without_its_bias():
    body = """m = ReduceMean<axes = [1]>(x); d = Sub(x, m); s = Mul(d, d); v = ReduceMean<axes = [1]>(s);
        e = Add(v, $1e-5); r = Sqrt(e); n = Div(d, r); y = Gemm<transB = 1>(n, w, b)"""
    done = Rewrite(model("float[40, 64] x", body, 9, w=rand(96, 64) / 8, b=rand(96)))
    assert (RULE in done.fired, done.ops[-1]) == (True, "MatMul")
