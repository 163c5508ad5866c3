"""The sign of a zero is kept wherever it can reach a division, and everywhere under --exact."""

import numpy as np
import pytest
from helpers import Rewrite, parse, rand, run
from passes.building import model, portable

ROWS = "float[4, 16] x"
WEIGHTS = {"w": rand(16, 16), "mixed": np.float32([0.0, -0.0] * 8)}
FEEDS = [{"x": np.full((4, 16), value, np.float32)} for value in (0.0, -0.0, 1.0, -1.0)]
# Each is rewritten where nothing shows the sign.
CHANGES = [
    "z = Add(x, $0.0)",
    "z = Add($0.0, x)",
    "z = Sub(x, $-0.0)",
    "z = Add(x, mixed)",
    "z = Max(x, $0.0)",
    "c = Clip(x, $-1.0, $0.0); z = Relu(c)",
    "r = Reshape(x, $[4, 16, 1]); z = ReduceSum<keepdims = 0>(r, $[2])",
    "m = MatMul(x, w); z = Mul(m, $-2.0)",
    "m = Mul(x, $-2.0); z = Add(x, m)",
    "c = Less(x, $0.5); n = Not(c); z = Where(n, $1.0, x)",
    "t = Reshape(x, $[1, 1, 8, 8]); b = Reshape(t, $[1, 1, 4, 2, 4, 2]); z = ReduceMean<keepdims = 0>(b, $[3, 5])",
]
BRANCH = "g () => (o) {{ o = {} }}"
READERS = [
    "d = Div($1.0, z)",
    "d = Reciprocal(z)",
    "d = Pow(z, $-3.0)",
    "e = Tanh(z); f = Mul(e, $3.0); s = Transpose(f); d = Reciprocal(s)",
    f"h = ReduceMax<keepdims = 0>(x); k = Less(h, $0.5); d = If<then_branch = {BRANCH.format('Reciprocal(z)')}, "
    f"else_branch = {BRANCH.format('Neg(z)')}>(k)",
]


def rewritten(body, **options):
    proto = model(ROWS, body, **{name: values for name, values in WEIGHTS.items() if f" {name})" in body})
    result = Rewrite(proto, feeds=[{"x": rand(4, 16)}], **options)
    for feed in FEEDS if options.get("exact") or "Atan" in body else ():
        (want,), (got,) = run(proto, feed), run(result.model, feed)
        np.testing.assert_array_equal(np.signbit(got), np.signbit(want))
    return result


def is_refused(result):
    return any("sign of a zero" in reason for reason in result.refusals.values())


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("reader", READERS)
def test_a_division_gets_the_same_zero(change, reader):
    rewritten(f"{change}; {reader}; y = Atan(d)")


@pytest.mark.parametrize("change", CHANGES)
def test_exact_gives_the_same_zero(change):
    rewritten(f"{change}; y = Neg(z)", exact=True)


@pytest.mark.parametrize("change", CHANGES[:-1])
@pytest.mark.parametrize(
    "reader",
    [
        "y = Tanh(z)",
        "y = Div(z, x)",
        "a = Abs(z); y = Reciprocal(a)",
        "a = Add(z, $0.5); y = Reciprocal(a)",
        "y = Pow(z, $-2.0)",
    ],
)
def test_elsewhere_the_sign_is_free(change, reader):
    assert not is_refused(rewritten(f"{change}; {reader}"))


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        ("z = Sub(x, $0.0)", []),
        ("z = Add(x, $-0.0)", []),
        ("z = Mul(x, $1.0)", []),
        ("a = Abs(x); z = Add(a, $0.0)", ["Abs"]),
        ("m = Mul(x, $3.0); z = Neg(m)", ["Mul"]),
        ("z = Add(x, $0.0)", ["Add"]),
    ],
)
@pytest.mark.parametrize("exact", [False, True])
def test_what_keeps_the_sign_is_still_rewritten(body, ops, exact):
    assert rewritten(f"{body}; d = Reciprocal(z); y = Atan(d)", exact=exact).ops == [*ops, "Reciprocal", "Atan"]


def test_a_zero_that_leaves_a_body():
    branches = f"then_branch = {BRANCH.format('Add(x, $0.0)')}, else_branch = {BRANCH.format('Neg(x)')}"
    body = f"h = ReduceMax<keepdims = 0>(x); k = Less(h, $0.5); z = If<{branches}>(k); d = Reciprocal(z); y = Atan(d)"
    assert is_refused(rewritten(body))


def test_operators_of_unknown_rank():
    body = "s = Squeeze(x); z = Add(s, $0.0); d = Div($1.0, z); y = Reshape(d, $[-1])"
    assert "Add" in portable("float[N, M] x", body).ops


def test_an_unknown_operator_may_divide():
    text = "g (float[4] x) => (float[4] y) { z = Add(x, zero)  y = mine.Op(z) }"
    assert is_refused(Rewrite(parse(text, domains=["mine"], zero=np.float32(0)), feeds=[]))
