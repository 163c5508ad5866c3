import numpy as np
import pytest
from helpers import Rewrite, parse, rand

REPEATED_KEYS = """g (float[B, 6, T, 8] q, float[B, 2, L, 8] k) => (float[B, 6, T, L] y)
    <int64[1] two = {2}, int64[5] times = {1, 1, 3, 1, 1}, int64[4] heads = {0, 6, -1, 8}> {
    u = Unsqueeze(k, two)  e = Expand(u, times)  r = Reshape(e, heads)
    t = Transpose<perm = [0, 1, 3, 2]>(r)  y = MatMul(q, t) }"""
UPSAMPLED = """g (float[N, 4, H, W] x) => (float[N, 4, P, Q] y) <float[4] scales = {{1, 1, 2, 2}}> {{
    up = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , scales)  y = {} }}"""


def test_an_expand_before_a_broadcasting_operator_goes():
    done = Rewrite(
        """g (float[A, 1] x, float[B, C] z) => (float[D, C] y) { s = Shape(z)  e = Expand(x, s)  y = Mul(e, z) }""",
        sizes=[{"A": 1, "B": 3, "C": 2}, {"A": 3, "B": 1, "C": 2}, {"A": 3, "B": 3, "C": 0}],
    )
    assert done.ops == ["Mul"]


def test_an_expand_that_decides_the_shape_sinks():
    done = Rewrite("""g (float[1, 64] x) => (float[32, 64] y) <int64[2] s = {32, 64}> {
        e = Expand(x, s)  y = Tanh(e) }""")
    assert done.ops == ["Tanh", "Expand"]


def test_prelu_does_not_broadcast_its_input():
    done = Rewrite("""g (float[1, 64] x, float[32, 64] a) => (float[32, 64] y) <int64[2] s = {32, 64}> {
        e = Expand(x, s)  y = PRelu(e, a) }""")
    assert done.ops == ["Expand", "PRelu"]


def test_repeated_keys_are_not_copied():
    done = Rewrite(REPEATED_KEYS, sizes=[{"B": 2, "T": 3, "L": 5}, {"B": 1, "T": 0, "L": 1}])
    assert "Expand" not in done.ops and "share_repeated_operand" in done.fired


def test_repeated_keys_whose_length_may_broadcast():
    model = parse("""g (float[1, 6, T, 8] q, float[1, 2, L, 8] k, float[M] mask) => (float[1, 6, T, M] y)
        <int64[1] two = {2}, int64[3] lead = {1, 2, 3}, int64[2] heads = {1, 6}, int64[1] width = {8}> {
        m = Shape(mask)  wide = Concat<axis = 0>(lead, m, width)  flat = Concat<axis = 0>(heads, m, width)
        u = Unsqueeze(k, two)  e = Expand(u, wide)  r = Reshape(e, flat)
        t = Transpose<perm = [0, 1, 3, 2]>(r)  s = MatMul(q, t)  y = Add(s, mask) }""")
    done = Rewrite(model, sizes=[{"T": 2, "L": 5, "M": 5}, {"T": 2, "L": 1, "M": 5}])
    assert "Expand" not in done.ops


def test_a_repeat_along_the_contracted_axis_stays():
    done = Rewrite("""g (float[2, 4, 6] q, float[2, 2, 5] k) => (float[2, 4, 5] y) <int64[3] times = {1, 3, 1}> {
        t = Tile(k, times)  y = MatMul(q, t) }""")
    assert done.ops == ["Tile", "MatMul"]


def test_weights_tiled_over_the_batch_are_not_copied():
    text = """g (float[B, 3, 4, 8] x) => (float[R, 4, 5] y) <int64[3] rows = {-1, 4, 8}, int64[2] ones = {1, 1}> {
        b = Shape<end = 1>(x)  times = Concat<axis = 0>(b, ones)  t = Tile(w, times)
        f = Reshape(x, rows)  y = MatMul(f, t) }"""
    assert "Tile" not in Rewrite(parse(text, w=rand(3, 8, 5))).ops


def test_pointwise_work_is_done_before_upsampling():
    assert Rewrite(UPSAMPLED.format("Tanh(up)")).ops == ["Tanh", "Resize"]
    assert Rewrite(parse(UPSAMPLED.format("Conv(up, w)"), w=rand(4, 4, 1, 1))).ops == ["Conv", "Resize"]


def test_a_wider_or_padded_conv_stays_after_upsampling():
    for attributes, weight in (("<pads = [1, 1, 1, 1]>", rand(4, 4, 1, 1)), ("", np.ones((4, 4, 2, 2), np.float32))):
        assert Rewrite(parse(UPSAMPLED.format(f"Conv{attributes}(up, w)"), w=weight)).ops == ["Resize", "Conv"]


@pytest.mark.parametrize(("dtype", "work"), [("bool", "IsNaN"), ("int64", "Cast<to = 7>"), ("double", "Cast<to = 11>")])
def test_a_type_that_resize_lacks_is_made_after_upsampling(dtype, work):
    text = UPSAMPLED.format(f"{work}(up)").replace("=> (float", f"=> ({dtype}")
    assert Rewrite(text).ops[0] == "Resize"


@pytest.mark.parametrize(("repeat", "operand"), [("Expand", [8, 64]), ("Tile", [8, 2])])
def test_bfloat16_is_not_repeated(repeat, operand):
    text = f"""g (float[1, 64] x, int64[2] i) => (float[2, ?] y) {{
        e = {repeat}(x, s)  c = Cast<to = 16>(e)  g = Gather(c, i)  y = Cast<to = 1>(g) }}"""
    assert Rewrite(parse(text, s=np.array(operand))).ops[0] == repeat
