import numpy as np
import pytest
from helpers import rand
from passes.building import model
from targets.winograd.tiled import RULE, SAME, filters, tuned

pytestmark = pytest.mark.usefixtures("small_layers")
CONV = f"y = {SAME}(m, w, b)"
MASK = "k = Greater(x, $1.0)"


def outcome(body, **weights):
    weights = {"w": filters(8, 8, 3, 3), "v": filters(8, 8, 1, 1), "b": rand(8)} | weights
    done = tuned(model("float[1, 8, 12, 12] x", body, **weights), feeds=[], max_fold_size=4000)
    return "fires" if RULE in done.fired else done.refusals[RULE]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f"m = Exp(x); {CONV}", "infinity"),
        (f"m = Sqrt(x); {CONV}", "NaN"),
        (f"m = Reciprocal(x); {CONV}", "infinity"),
        (f"{MASK}; m = Where(k, $-inf, x); {CONV}", "infinity"),
        (f"{MASK}; m = Where(k, $-1e9, x); {CONV}", "large constant"),
        (f"{MASK}; e = Where(k, $1e4, x); c = Conv(e, v, b); m = Relu(c); {CONV}", "large constant"),
        (f"{MASK}; f = Cast<to = 1>(k); g = Mul(f, $1e4); m = Add(x, g); {CONV}", "large constant"),
        (f"m = Pad(x, $[0, 0, 1, 1, 0, 0, 1, 1], $1e4); {CONV}", "large constant"),
        (f"e = Add(x, $100.0); m = Relu(e); {CONV}", "large offset"),
        (f"m = Clip(x, $100.0, $101.0); {CONV}", "large offset"),
        (f"m = Relu(x); c = {SAME}(m, w); e = Abs(c); y = Sqrt(e)", "exactly 0"),
        (f"m = Relu(x); c = {SAME}(m, w); y = Equal(c, $0.0)", "exactly 0"),
        (f"c = {SAME}(x, w, b); y = QuantizeLinear(c, $0.1)", "magnify"),
    ],
)
def test_it_declines_where_a_neighbour_would_spoil_a_pixel(body, reason):
    assert reason in outcome(body)


@pytest.mark.parametrize(
    "body",
    [
        f"e = Abs(x); m = Sqrt(e); {CONV}",
        f"e = Exp(x); m = Tanh(e); {CONV}",
        f"{MASK}; m = Where(k, $-1.0, x); {CONV}",
        f"e = Add(x, $1000.0); m = Sigmoid(e); {CONV}",
        f"m = Clip(x, $-1000.0, $1000.0); {CONV}",
        f"m = Relu(x); c = {SAME}(m, w); y = Relu(c)",
        f"m = Relu(x); c = {SAME}(m, w, b); e = Abs(c); y = Sqrt(e)",
    ],
)
def test_harmless_look_alikes(body):
    assert outcome(body) == "fires"


def test_filters_that_are_a_formula_stay():
    sobel = np.broadcast_to(np.float32([[1, 0, -1], [2, 0, -2], [1, 0, -1]]), (8, 8, 3, 3))
    assert "formula" in outcome(f"y = {SAME}(x, w)", w=sobel)


def test_a_large_bias_may_cancel_an_offset():
    assert "large" in outcome(f"y = {SAME}(x, w, b)", b=1000 * rand(8))
