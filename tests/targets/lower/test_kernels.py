import numpy as np
import pytest
from helpers import Rewrite, parse, rand
from passes.building import model as text_model

SKIP_NORM = """g (float[2, 5, 8] x, float[2, 5, 8] z) => (float[2, 5, 8] y) {
    s = Add(x, z)  y = LayerNormalization(s, w, b) }"""
GUARDED = """g (float[3, 4] x) => (float[3, 4] y) <float zero = {{0}}> {{
    p = {}(x)  bad = IsNaN(p)  y = Where(bad, zero, p) }}"""


def transposed(shape, perm, **options):
    result = [shape[axis] for axis in perm]
    text = f"g (float{shape} x) => (float{result} y) {{ y = Transpose<perm = {perm}>(x) }}"
    return Rewrite(text.replace("'", ""), **options)


def perms(done):
    return [list(node.attribute[0].ints) for node in done.model.graph.node if node.op_type == "Transpose"]


def test_a_reversal_of_axes_moves_blocks_and_then_swaps():
    done = transposed([2, 8, 9, 196], [0, 3, 2, 1])
    assert done.ops == ["Reshape", "Gather", "Transpose", "Reshape"] and perms(done) == [[0, 2, 1]]


def test_a_reversal_of_a_dynamic_axis_is_two_transposes():
    done = transposed([2, "N", 9, 196], [0, 3, 2, 1])
    assert perms(done) == [[0, 2, 1, 3], [0, 2, 1]]


def test_many_small_matrices_are_transposed_as_one():
    assert perms(transposed([512, 4, 8], [0, 2, 1])) == [[1, 0, 2], [1, 0]]


@pytest.mark.parametrize(
    ("shape", "perm", "target"),
    [
        ([2, 8, 9, 196], [0, 2, 1, 3], "cpu"),
        ([2, 8, 9, 196], [0, 3, 1, 2], "cpu"),
        ([2, 3, 4, 5], [0, 3, 2, 1], "cpu"),
        ([2, 8, 9, 196], [0, 3, 2, 1], "portable"),
    ],
)
def test_a_fast_or_small_transpose_stays(shape, perm, target):
    assert transposed(shape, perm, target=target).ops == ["Transpose"]


def test_a_matmul_gets_the_swap_that_it_does_for_free():
    text = """g (float[B, 1, 5, 8] q, float[B, 7, 8] k) => (float[B, 1, 5, 7] y) <int64[1] two = {2}> {
        u = Unsqueeze(k, two)  t = Transpose<perm = [0, 2, 3, 1]>(u)  y = MatMul(q, t) }"""
    assert perms(Rewrite(text)) == [[0, 1, 3, 2]]
    assert perms(Rewrite(text, target="portable")) == [[0, 1, 3, 2]]


def test_only_the_cpu_keeps_an_add_out_of_a_norm():
    assert Rewrite(parse(SKIP_NORM, w=rand(8), b=rand(8, seed=1))).ops == ["Add", "LayerNormalization"]
    model = parse(SKIP_NORM.replace("8", "32"), w=rand(32), b=rand(32, seed=1))
    assert Rewrite(model).ops == ["Sum", "LayerNormalization"]
    assert Rewrite(model, target="gpu").ops == ["Add", "LayerNormalization"]


def test_rows_that_are_all_masked_get_zeros_in_one_pass():
    x = rand(3, 4)
    x[1], x[2, :2] = -np.inf, -np.inf
    tuned = {"zero_nan_weights_in_one_pass": "ThresholdedRelu"}
    assert Rewrite(GUARDED.format("Softmax"), feeds=[{"x": x}], picks=tuned).ops == ["Softmax", "ThresholdedRelu"]
    assert Rewrite(GUARDED.format("Softmax"), feeds=[{"x": x}]).ops == ["Softmax", "IsNaN", "Where"]
    assert Rewrite(GUARDED.format("Tanh"), picks=tuned).ops == ["Tanh", "IsNaN", "Where"]


@pytest.mark.parametrize(("shape", "ops"), [((4, 1, 1), ["BatchNormalization"]), ((6,), ["Mul", "Add"])])
def test_a_scale_and_shift_of_channels_is_a_batch_norm(shape, ops):
    text = "g (float[N, 4, 6, 6] x) => (float[N, 4, 6, 6] y) { m = Mul(x, a)  y = Add(m, b) }"
    assert Rewrite(parse(text, a=rand(*shape), b=rand(*shape, seed=1))).ops == ops


def test_an_old_pad_keeps_a_value_of_nan():
    model = parse("g (float[3] x) => (float[5] y) { y = Pad<pads = [1, 1], value = 1.0>(x) }", opset=10)
    model.graph.node[0].attribute[1].f = np.nan
    assert Rewrite(model).ops == ["Pad"]


def test_the_axes_behind_a_softmax_are_flattened():
    text = "g (float[N, 5, H, W] x) => (float[N, 5, H, W] y) {{ y = Softmax<axis = {}>(x) }}"
    sizes = [{"N": 2, "H": 3, "W": 4}, {"N": 0, "H": 3, "W": 1}, {"N": 2, "H": 0, "W": 4}]
    assert "flatten_behind_softmax" in Rewrite(text.format(1), sizes=sizes).fired
    assert Rewrite(text.format(2)).ops == ["Softmax"]


def guarded_attention(rng, values="v = Neg(z)", axis=-1, width=8):
    keys = int(rng.integers(64, 130))
    body = f"""m = Where(c, $0.0, $-inf); s = Add(x, m); p = Softmax<axis = {axis}>(s); bad = IsNaN(p)
        w = Where(bad, $0.0, p); {values}; y = MatMul(w, v)"""
    inputs = f"float[n, 4, 48, {keys}] x, float[n, 4, {keys}, {width}] z, bool[48, {keys}] c"
    mask = (rng.random((48, keys)) < 0.7) & (rng.random((48, 1)) < 0.7)
    feeds = [{"x": rand(n, 4, 48, keys), "z": rand(n, 4, keys, width), "c": mask} for n in (2, 1)]
    return Rewrite(text_model(inputs, body), feeds=feeds)


@pytest.mark.parametrize("seed", range(6))
def test_wholly_masked_rows_are_zeroed_after_the_product(seed):
    assert guarded_attention(np.random.default_rng(seed)).ops[-1] == "Where"


@pytest.mark.parametrize("options", [{"values": "v = Exp(z)"}, {"axis": 2}, {"width": 128}])
def test_other_guards_stay_before_the_product(options):
    assert guarded_attention(np.random.default_rng(0), **options).ops[-1] == "MatMul"


def test_space_to_depth_keeps_its_own_kernel():
    text = "g (float[1, 16, 64, 64] x) => (float[1, 64, 32, 32] y) { y = SpaceToDepth<blocksize = 2>(x) }"
    assert Rewrite(text).ops == ["SpaceToDepth"]
