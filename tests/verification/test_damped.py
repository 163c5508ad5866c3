import numpy as np
import pytest
from helpers import parse, rand
from runtime.checking import mismatch, verify

from shapeopt.runtime.digest import digest

BLOCK = """g (float[N, 256] x) => (float[N, 256] y) <float k = {3}, float scale = {1e-5}, float bias = {0.5}> {
    t = Mul(x, k)  u = Add(t, bias)  branch = Mul(u, scale)  y = Add(x, branch) }"""


def test_a_fault_in_a_faint_branch_is_found():
    found = mismatch(BLOCK, "{3}", "{3.3}")
    assert found.startswith("tensor 'branch' differs in ")
    assert "which shows faintly in output 'y' (cpu" in found


def test_a_chosen_tolerance_is_the_only_test():
    assert mismatch(BLOCK, "{3}", "{3.3}", rtol=1e-4) == ""


@pytest.mark.parametrize("width", [1, 3, 256])
@pytest.mark.parametrize("scale", ["1", "1e-5", "1e-7"])
def test_a_bias_that_moved_past_the_join_is_no_fault(scale, width):
    text = BLOCK.replace("1e-5", scale).replace("256", str(width))
    tail = "branch = Mul(t, scale)  s = Add(x, branch)  b = Mul(bias, scale)  y = Add(s, b)"
    for seed in range(4):
        assert mismatch(text, "u = Add(t, bias)  branch = Mul(u, scale)  y = Add(x, branch)", tail, seed=seed) == ""


@pytest.mark.parametrize("reader", ["Softmax(t)", "LayerNormalization(t, w)"])
@pytest.mark.parametrize("width", [3, 256])
@pytest.mark.recent_runtime
def test_a_bias_that_cancels_may_be_dropped(reader, width):
    text = f"g (float[N, {width}] x) => (float[N, {width}] y) <float b = {{0.7}}> {{ t = Add(x, b)  y = {reader} }}"
    models = [parse(each, w=rand(width)) for each in (text, text.replace("Add(x, b)", "Identity(x)"))]
    for seed in range(4):
        assert verify(*models, seed=seed).mismatch == ""


def test_rounding_on_top_of_a_bias_that_cancels_is_no_fault():
    text = """g (int64[N] i) => (float[N, 256] y) <float b = {0.1}> {
        x = Gather(w, i)  t = Add(x, b)  y = Softmax(t) }"""
    rounded = rand(9, 256) * (1 + 2e-6 * rand(9, 256, seed=1))
    assert (
        verify(parse(text, w=rand(9, 256)), parse(text.replace("Add(x, b)", "Identity(x)"), w=rounded)).mismatch == ""
    )


@pytest.mark.recent_runtime
def test_tiny_inputs_round_as_the_bias_that_they_meet():
    text = "g (float[2, 64] x) => (float[2, 64] y) <float b = {20}> { t = Add(x, b)  y = LayerNormalization(t, w) }"
    models = [parse(each, w=rand(64)) for each in (text, text.replace("(t, w)", "(x, w)"))]
    assert verify(*models).mismatch == ""


def test_a_faint_fault_of_larger_feeds_is_found():
    text = """g (float[2, N] x) => (float[2, N] y) <float scale = {1e-5}, float most = {99}, float least = {10}> {
        n = Size(x)  f = Cast<to = 1>(n)  k = Clip(f, least, most)  t = Mul(x, k)  u = Tanh(t)  v = Div(u, k)
        branch = Mul(v, scale)  y = Add(x, branch) }"""
    assert mismatch(text, "Clip(f, least, most)", "Identity(least)").startswith("tensor 'branch' differs")


def test_a_faint_fault_in_masked_scores_is_found():
    text = """g (float[8, 64] x) => (float[8, 64] y) <float k = {0.02}, float scale = {1e-3}> {
        bias = Mul(w, k)  scores = Add(x, bias)  masked = Add(scores, mask)  p = Softmax(masked)
        faint = Mul(p, scale)  y = Sub(x, faint) }"""
    weights = {"w": rand(8, 64), "mask": np.where(rand(64) > 0, np.float32(-100), np.float32(0))}
    models = [parse(each, **weights) for each in (text, text.replace("0.02", "0.022"))]
    assert verify(*models).mismatch.startswith("tensor 'scores' differs")


def test_a_branch_that_is_only_rounding_is_no_fault():
    text = """g (float[4, 999] x) => (float[4, 999] y) <float k = {3}> {
        t = Mul(x, k)  u = Div(t, k)  rest = Sub(u, x)  y = Add(x, rest) }"""
    assert mismatch(text, "Sub(u, x)", "Sub(x, x)") == ""


QUANTIZED = """g (float[N, 64] x) => (float[N, 4] y)
    <float step = {0.1}, float unit = {2e-5}, int32[4] stored = {15000, -9000, 400, 20000}> {
    q = QuantizeLinear(x, step)  d = DequantizeLinear(q, step)  bias = DequantizeLinear(stored, unit)
    sum = Gemm(d, w, bias)  r = QuantizeLinear(sum, step)  y = DequantizeLinear(r, step) }"""


def quantized(text):
    return parse(text, w=rand(64, 4) / 8)


def test_one_unit_of_a_quantized_bias_is_found():
    found = verify(quantized(QUANTIZED), quantized(QUANTIZED.replace("15000", "15001"))).mismatch
    assert found.startswith("tensor 'bias' differs in 1 of 4 values")


def test_a_quantized_constant_may_be_stored_otherwise():
    halved = QUANTIZED.replace("2e-5", "4e-5").replace("15000, -9000, 400, 20000", "7500, -4500, 200, 10000")
    made_up = QUANTIZED.replace("2e-5", "4e-5").replace("Gemm(", "Gemm<beta = 0.5>(")
    assert verify(quantized(QUANTIZED), quantized(halved)).mismatch == ""
    assert verify(quantized(QUANTIZED), quantized(made_up)).mismatch == ""


def test_a_wrong_epsilon_is_found_on_a_large_input():
    text = """g (float[600, 512] x) => (float[600, 512] y) <int64[1] last = {1}, float eps = {1e-6}> {
        n = ReduceL2(x, last)  v = Mul(n, n)  s = Add(v, eps)  y = Div(x, s) }"""
    assert mismatch(text, "1e-6", "1e-5").startswith("output 'y' differs")


@pytest.mark.parametrize("index", [0, 20_000, 49_999])
def test_a_digest_shows_any_one_value(index):
    values = np.zeros((500, 100), np.float16)
    values.flat[index] = 3
    found = digest(values)
    assert (found.shape, found.sums.sum()) == ((500, 100), 3)
    assert found.sums.size < 20_000
