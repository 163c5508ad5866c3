import numpy as np
import pytest
from helpers import parse, rand
from runtime.checking import mismatch, model, shapes, verify

from shapeopt.errors import CannotVerify
from shapeopt.runtime.feeds import runner, search
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Engine
from shapeopt.runtime.settings import VerifySettings
from shapeopt.verification.original.baseline import establish
from shapeopt.verification.verifier import Verifier


def trials(source, **settings):
    return establish(Runnable.of(model(source), None), Engine(), VerifySettings(**settings)).trials


PATCHES = """g (float[B, 3, H, W] x) => (float[B, 2, T] y) <int64[3] flat = {0, 2, -1}> {
    c = Conv<strides = [9, 9]>(x, w)  r = Reshape(c, flat)  d = Add(r, r)  y = Add(d, table) }"""


@pytest.mark.parametrize("tokens", [19 * 19, 24 * 32, 101])
def test_a_picture_is_fitted_to_a_table_of_positions(tokens):
    batch, _, height, width = shapes(parse(PATCHES, w=rand(2, 3, 9, 9), table=rand(2, tokens)))[0]
    assert (batch, (height // 9) * (width // 9)) == (2, tokens)
    assert (height == width) == (tokens == 19 * 19)


@pytest.mark.parametrize(
    ("tail", "weights"),
    [
        ("y = Add(p, k)", (13, 29)),
        ("f = Flatten(p)  y = Gemm<transB = 1>(f, k)", (4, 37 * 37)),
        ("f = Flatten(p)  y = MatMul(f, k)", (37 * 37, 4)),
        ("y = Concat<axis = 1>(p, k)", (1, 2, 41, 23)),
        ("s = Shape(k)  y = Reshape(p, s)", (1, 43, 43)),
    ],
)
def test_sizes_are_fitted_to_the_node_that_refuses_them(tail, weights, monkeypatch):
    monkeypatch.setattr(search.repair, "repairs", lambda *_: iter(()))
    text = f"""g (float[1, 1, H, W] x) => (float[] y) {{
        p = MaxPool<kernel_shape = [3, 3], strides = [3, 3], ceil_mode = 1>(x)  {tail} }}"""
    original = parse(text, k=rand(*weights))
    assert trials(original)[0].outputs["y"].size


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("float[5, 7, 2] x, int64[2] s", "y = Reshape(t, s)"),
        ("float[N, 7, 2] x, int32[4] s", "c = Cast<to = 7>(s)  y = Reshape(t, c)"),
        ("float[7, 1] x, int64[3] s", "y = Expand(t, s)"),
        ("float[3, 11] x, int64[2] s", "y, z = Split<axis = 1>(t, s)"),
        ("float[6, 5, 4] x, int64[3] a, int64[3] b, int64[3] c", "y = Slice(t, a, b, c)"),
        ("float[6, 5, 4] x, int64[2] a, int64[2] b", "y = Slice(t, a, b)"),
        ("float[1, 5] x, int64[?] p", 'y = Pad<mode = "reflect">(t, p)'),
        ("float[4, 1, 3, 1] x, int64[2] a", "y = Squeeze(t, a)"),
        ("float[4, 3] x, int64[4] a", "y = Unsqueeze(t, a)"),
        ("float[1, 2, 3, 3] x, int64[4] s", 'y = Resize<mode = "cubic">(t, "", "", s)'),
        ("float[1, 2, 5, 5] x, float[12, 4] r, int64[12] i", "y = RoiAlign(t, r, i)"),
        ("float[1, 9] x, int64[30, 2] i", "y = GatherND(t, i)"),
        ("float[5, 2, 3] x, int64[4] s", "y = AffineGrid(t, s)"),
        ("float[1, 7, 5] x, int64[2] i, int64[2] b", "y = Col2Im(t, i, b)"),
        ("float[1, 1, 3] x, int64[1, 1, 3] i, int64[3] s", "y = MaxUnpool<kernel_shape = [2]>(t, i, s)"),
        ("float[2, 9] x, int64[9] n", "y = ReverseSequence(t, n)"),
        ("float[5, 7] x, int64[1] s, int64[2] p", "f = Reshape(t, s)  y, z = Split(f, p)"),
    ],
)
@pytest.mark.recent_runtime
def test_shapes_axes_and_indices_suit_their_data(inputs, nodes):
    found = trials(parse(f"g ({inputs}) => (float[] y) {{ t = Neg(x)  {nodes} }}", opset=20))
    assert sum(bool(trial.outputs["y"].size) for trial in found) > 1


def test_a_range_that_the_user_gave_is_not_overruled():
    text = "g (float[5, 7] x, int64[2] s) => (float[A, B] y) { y = Reshape(x, s) }"
    with pytest.raises(CannotVerify, match="cannot be reshaped"):
        verify(text, input_ranges={"s": (1, 2)})


def test_a_factor_of_a_size_stays_near_one():
    text = """g (float[1] speed, float[1] gain) => (float[N] y) <float[1] frames = {40}> {
        slow = Div(frames, speed)  size = Cast<to = 7>(slow)  loud = Mul(frames, gain)  y = Expand(loud, size) }"""
    found = trials(text)
    assert all(20 < trial.outputs["y"].size <= 40 for trial in found)
    assert min(trial.feed["gain"][0] for trial in found) < 0


def test_an_empty_feed_that_never_returns_is_left_out(monkeypatch):
    monkeypatch.setattr(runner, "_HANG", 0.3)
    text = """g (float[1, N] x) => (float y) <int64 zero = {0}, float start = {1}> {
        size = Size(x)  empty = Equal(size, zero)
        y = Loop("", empty, start) <body = b (int64 i, bool go, float v) => (bool on, float w) {
            on = Identity(go)  w = Neg(v) }> }"""
    assert min(size for _, size in shapes(text)) == 1


def test_the_search_ends_with_its_patience_and_tells_each_try(monkeypatch):
    monkeypatch.setattr(search, "_PATIENCE", 0)
    original = model(parse("g (float[N, 2] x) => (float[7] y) { y = Reshape(x, s) }", s=np.array([7])))
    steps = []
    with pytest.raises(CannotVerify, match="cannot be reshaped"):
        Verifier(original, VerifySettings(), progress=steps.append).check(original)
    assert steps[1:] == ["running the original (try 1: x[5,2])"]


@pytest.mark.parametrize("declared", ["", ", float[A, B, C, D] q"])
@pytest.mark.parametrize("stored", [(6, 2, 3, 3), (108,)])
def test_a_stand_in_for_weights_fits_its_convolution(declared, stored):
    text = f"""g (float[1, 2, 7, 7] x) => (float[1, 6, 5, 5] y) <float k = {{3}} {declared}> {{
        t = Mul(x, k)  q = trt.Unpack(w)  y = Conv<kernel_shape = [3, 3]>(t, q, b) }}"""
    original, wrong = (
        parse(each, domains=["trt"], w=rand(*stored), b=rand(6)) for each in (text, text.replace("{3}", "{4}"))
    )
    assert verify(original).mismatch == ""
    assert verify(original, wrong).mismatch.startswith("output 'y'")


@pytest.mark.parametrize(
    ("kind", "reader"),
    [
        ("float", "y = Where(p, x, t)"),
        ("float", "f = Flatten(p)  y = Gather(t, f)"),
        ("float", "y = Reshape(t, p)"),
        ("double", "d = Cast<to = 11>(t)  y = Add(p, d)"),
    ],
)
def test_a_stand_in_has_the_type_that_its_reader_needs(kind, reader):
    text = f"g (float[3, 4] x) => ({kind}[] y) {{ t = Neg(x)  p = trt.Plugin(x)  {reader} }}"
    assert verify(text).mismatch == ""
    assert mismatch(text, "Neg", "Abs").startswith("output 'y'")


def test_the_body_of_an_unknown_operator_is_verified():
    text = """g (float[3] x) => (float[3] y) <float k = {3}> { n = Neg(x)
        y = trt.Map<body = b (float[3] v) => (float[3] r) { u = Identity(v)  m = Mul(u, k)  r = Add(m, n) }>(x) }"""
    assert mismatch(text, "u = Identity(v)  m = Mul(u, k)", "m = Mul(k, v)") == ""
    assert mismatch(text, "Add(m, n)", "Sub(m, n)").startswith("operand 1 of Map 'y'")
    assert mismatch(text, "Neg", "Abs").startswith("operand 1 of Map 'y'")


def test_queries_are_fitted_to_their_keys_and_mask():
    text = """g (float[?, ?, ?, ?] q, float[3, 4, 6, 10] k, float[3, 4, 6, 10] v, float[9, 6] bias) => (float[] y) {
        y = Attention(q, k, v, bias) }"""
    batch, heads, *rest = trials(parse(text, opset=23))[0].feed["q"].shape
    assert (batch, heads % 4, rest) == (3, 0, [9, 10])


def test_an_operator_that_cannot_be_fitted_gets_its_neighbours_shape():
    text = """g (float[?, ?, ?, ?] x, float[3, 11, 6, 13] k) => (float[] y) {
        y = Einsum<equation = "abcd,abcd->a">(x, k) }"""
    assert trials(text)[0].feed["x"].shape == (3, 11, 6, 13)
