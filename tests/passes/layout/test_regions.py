import pytest
from helpers import Rewrite, parse, rand


def portable(model, **options):
    return Rewrite(model, target="portable", **options)


def test_transposes_cancel_across_a_fork_and_a_join():
    done = portable("""g (float[N, 8, W] x) => (float[N, 8, W] y) {
        t = Transpose<perm = [0, 2, 1]>(x)  a = Tanh(t)  b = Exp(t)  c = Mul(a, b)
        y = Transpose<perm = [0, 2, 1]>(c) }""")
    assert sorted(done.ops) == ["Exp", "Mul", "Tanh"]


def test_transposes_that_do_not_cancel_become_one():
    done = portable("""g (float[3, 3, 3] x) => (float[3, 3, 3] y) {
        t = Transpose<perm = [0, 2, 1]>(x)  a = Tanh(t)  y = Transpose<perm = [1, 0, 2]>(a) }""")
    assert sorted(done.ops) == ["Tanh", "Transpose"]


def test_a_constant_absorbs_the_view_with_dynamic_sizes():
    text = """g (float[N, 8, H, W] x) => (float[N, 8, H, W] y) <int64[3] tokens = {0, 8, -1}> {
        f = Reshape(x, tokens)  t = Transpose<perm = [0, 2, 1]>(f)  m = Mul(t, w)
        back = Transpose<perm = [0, 2, 1]>(m)  shape = Shape(x)  y = Reshape(back, shape) }"""
    assert portable(parse(text, w=rand(8))).ops == ["Mul"]


@pytest.mark.parametrize(
    ("middle", "operator"),
    [
        ("m = ReduceMax(t, last)", "ReduceMax"),
        ("m = Softmax<axis = 1>(t)", "Softmax"),
        ("m = Concat<axis = 2>(t, u)", "Concat"),
        ("m = Pad(t, pads)", "Pad"),
    ],
)
def test_views_cancel_across_operators_with_axes(middle, operator):
    done = portable(f"""g (float[N, 64, 48] x, float[N, 64, 48] z) => (float[A, B, C] y)
        <int64[1] last = {{2}}, int64[6] pads = {{0, 1, 0, 0, 2, 3}}> {{
        t = Transpose<perm = [0, 2, 1]>(x)  u = Transpose<perm = [0, 2, 1]>(z)  {middle}
        y = Transpose<perm = [0, 2, 1]>(m) }}""")
    assert done.ops == [operator]


@pytest.mark.parametrize("middle", ["m = Softmax(t)", "m = LayerNormalization(t, w)"])
def test_an_operator_along_the_last_axis_keeps_it_last(middle):
    text = f"""g (float[2, 64, 48] x) => (float[2, 64, 48] y) {{
        t = Transpose<perm = [0, 2, 1]>(x)  {middle}  y = Transpose<perm = [0, 2, 1]>(m) }}"""
    assert portable(parse(text, w=rand(64))).ops.count("Transpose") == 2


def test_a_transpose_sinks_below_a_reduction():
    done = portable("""g (float[32, 64, 48] x) => (float[48, 32] y) <int64[1] axes = {1}> {
        t = Transpose<perm = [2, 1, 0]>(x)  y = ReduceSum<keepdims = 0>(t, axes) }""")
    assert done.ops == ["ReduceSum", "Transpose"]


def test_a_view_stays_when_its_result_is_needed_as_it_is():
    done = portable("""g (float[64, 48] x) => (float[48, 64] t, float[48, 64] y) { t = Transpose(x)  y = Tanh(t) }""")
    assert done.ops == ["Transpose", "Tanh"] and "move_views" not in done.fired


def test_an_axis_that_may_broadcast_is_not_joined_with_another():
    done = portable(
        """g (float[A, 4, 6] x, float[B, 4, 6] z) => (float[C, 6] y) <int64[2] rows = {-1, 6}> {
        t = Transpose<perm = [1, 0, 2]>(x)  u = Transpose<perm = [1, 0, 2]>(z)  s = Add(t, u)
        back = Transpose<perm = [1, 0, 2]>(s)  y = Reshape(back, rows) }""",
        sizes=[{"A": 3, "B": 1}, {"A": 1, "B": 3}, {"A": 2, "B": 2}],
    )
    assert "move_views" in done.fired


def test_a_matmul_between_images_is_a_pointwise_conv():
    text = """g (float[N, 16, 12, 12] x) => (float[N, 32, 12, 12] y) {
        t = Transpose<perm = [0, 2, 3, 1]>(x)  m = MatMul(t, w)  a = Add(m, b)
        y = Transpose<perm = [0, 3, 1, 2]>(a) }"""
    assert portable(parse(text, w=rand(16, 32), b=rand(32))).ops == ["Conv"]


def test_reshapes_around_a_gemm_go():
    text = """g (float[B, T, 16] x) => (float[B, T, 16] y) <int64[2] rows = {-1, 16}> {
        f = Reshape(x, rows)  m = Gemm<transB = 1>(f, w, b)  shape = Shape(x)  y = Reshape(m, shape) }"""
    assert portable(parse(text, w=rand(16, 16), b=rand(16))).ops == ["MatMul", "Add"]


@pytest.mark.parametrize(("work", "opset"), [("Max(t, c)", 7), ("Mean(t, c)", 7), ("PRelu(c, t)", 18)])
def test_a_constant_keeps_its_rank_where_it_is_not_broadcast(work, opset):
    text = f"""g (float[1, 3, 4] x) => (float[1, 3, 4] y) {{
        t = Transpose<perm = [0, 2, 1]>(x)  m = {work}  y = Transpose<perm = [0, 2, 1]>(m) }}"""
    assert "Transpose" not in Rewrite(parse(text, opset, c=rand(1, 4, 3))).ops
