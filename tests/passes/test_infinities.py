"""A maximum keeps the infinities that the graph makes, and under --exact whatever an input holds."""

import numpy as np
import pytest
from passes.building import portable

IMAGE = "float[1, 1, 4, 4] x"
BLOCKS = "t = Reshape(z, $[1, 1, 2, 2, 2, 2]); "
MAXIMA = [
    ("recognize_max_pool", BLOCKS + "y = ReduceMax<keepdims = 0>(t, $[3, 5])"),
    (
        "recognize_max_pool",
        "a = Slice(z, $[0], $[4], $[3], $[2]); b = Slice(z, $[1], $[4], $[3], $[2]); y = Max(a, b)",
    ),
    ("pad_into_window", "p = Pad(z, $[0, 0, 1, 1, 0, 0, 1, 1], $-inf); y = MaxPool<kernel_shape = [2, 2]>(p)"),
    ("drop_unit_axes", "t = Reshape(z, $[1, 16, 1, 1]); y = GlobalMaxPool(t)"),
    ("merge_choices", "t = Reshape(z, $[2, 2, 2, 2]); g = GlobalMaxPool(t); y = ReduceMax(g, $[1])"),
]
TWICE = "merge_choices", "g = ReduceMax(z, $[3]); y = ReduceMax(g, $[2])"


def images(*fills):
    """Each fill takes up the upper half, and then each single place."""
    places = [np.arange(16) < 8, *np.eye(16, dtype=bool)]
    ramp = np.arange(16, 0, -1, dtype=np.float32)
    return [{"x": np.where(at, np.float32(fill), ramp).reshape(1, 1, 4, 4)} for fill in fills for at in places]


@pytest.mark.parametrize(("rule", "body"), [*MAXIMA, TWICE])
def test_exact_keeps_what_an_input_holds(rule, body):
    body = "z = Abs(x); " + body
    assert rule in portable(IMAGE, body).fired
    result = portable(IMAGE, body.replace("Abs", "Neg"), exact=True, feeds=images(np.inf, np.nan), tolerance=0)
    assert rule not in result.fired and "--exact" in result.refusals[rule]


@pytest.mark.parametrize(("rule", "body"), [*MAXIMA, TWICE])
def test_exact_rewrites_a_maximum_of_integers(rule, body):
    assert rule in portable("uint8[1, 1, 4, 4] x", "z = Cast<to = 1>(x); " + body, exact=True).fired


@pytest.mark.parametrize(("rule", "body"), MAXIMA)
@pytest.mark.parametrize("source", ["z = Log(x)", "z = Div($-1.0, x)", "e = Pow(x, $-1.0); z = Neg(e)"])
def test_infinities_that_the_graph_makes(rule, body, source):
    result = portable(IMAGE, f"{source}; {body}", feeds=images(0)[:2], tolerance=0)
    assert rule not in result.fired and "the graph may" in result.refusals[rule]


@pytest.mark.parametrize(
    "source",
    [
        "z = Div(x, $-3.0)",
        "l = Div($1.0, x); z = Relu(l)",
        "n = ReduceL2(x, $[3]); c = Clip(n, $1e-6); z = Div(x, c)",
        "s = Mul(x, x); e = Add(s, $1e-6); q = Sqrt(e); z = Div(x, q)",
    ],
)
def test_quotients_that_are_never_minus_infinity(source):
    assert "recognize_max_pool" in portable(IMAGE, f"{source}; {MAXIMA[0][1]}").fired


def test_exact_keeps_the_order_in_which_a_reduction_meets_a_nan():
    body = "t = Transpose<perm = [2, 0, 1]>(x); r = Relu(t); y = ReduceMax<keepdims = 0>(r, $[0, 1])"
    assert "Transpose" not in portable("float[3, 4, 5] x", body).ops
    assert "Transpose" in portable("float[3, 4, 5] x", body, exact=True).ops


@pytest.mark.parametrize(("rule", "body"), [*MAXIMA, TWICE])
def test_a_nan_that_the_graph_makes(rule, body):
    result = portable(IMAGE, f"z = Sqrt(x); {body}", feeds=images(-1), tolerance=0)
    assert rule not in result.fired and "NaN" in result.refusals[rule]


@pytest.mark.parametrize(("rule", "body"), MAXIMA)
def test_a_narrowing_cast_makes_an_infinity(rule, body):
    casts = "h = Cast<to = 10>(s); z = Cast<to = 1>(h); "
    assert rule not in portable(IMAGE, "s = Neg(x); " + casts + body, feeds=images(1e9)[:2], tolerance=0).fired
    assert rule in portable(IMAGE, "s = Tanh(x); " + casts + body).fired
