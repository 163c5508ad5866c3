"""Feeds that give only NaN, or are far out of a model's range, prove nothing."""

import numpy as np
import pytest
from helpers import parse, rand
from runtime.checking import verify

import shapeopt

NEVER = "n = Abs(x)  m = Neg(n)  b = Sub(m, one)  l = Log(b)"


def logarithm(front, outputs="float[N, 4] y", tail="", seed=0, **weights):
    text = f"g (float[N, 8] x) => ({outputs}) <float one = {{1}}> {{ {front}  y = MatMul(l, w)  {tail} }}"
    return parse(text, w=np.roll(rand(8, 4), seed), **weights)


@pytest.mark.parametrize(
    ("front", "constant"),
    [
        ("b = Sub(x, c)  l = Log(b)", 1e4),
        ("b = Sub(c, x)  l = Sqrt(b)", -500),
        ("b = Mul(x, c)  l = Acos(b)", 1e4),
    ],
)
def test_better_values_are_found(front, constant):
    right, wrong = (logarithm(front, seed=seed, c=np.float32(constant)) for seed in (0, 1))
    assert verify(right).coverage.unexercised_outputs == []
    assert verify(right, wrong).mismatch.startswith("output 'y' differs")


def test_an_input_with_a_range_keeps_it():
    with pytest.raises(shapeopt.CannotVerify):
        verify(logarithm("l = Log(x)"), input_ranges={"x": (-2, -1)})


@pytest.mark.parametrize("front", [NEVER, "n = Abs(x)  e = Exp(n)  f = Exp(e)  g = Exp(f)  h = Exp(g)  l = Exp(h)"])
def test_nothing_is_known_without_a_finite_value(front):
    with pytest.raises(shapeopt.CannotVerify, match=r"output 'y' is NaN or infinite on every feed.*--input-data"):
        shapeopt.verify(logarithm(front), logarithm(front))


def test_given_feeds_that_give_nan_prove_nothing_either():
    with pytest.raises(shapeopt.CannotVerify, match="check --input-data"):
        verify(logarithm("l = Log(x)"), input_data=[{"x": -np.ones((2, 8), np.float32)}])


def test_a_label_that_is_picked_from_nan_proves_nothing():
    with pytest.raises(shapeopt.CannotVerify, match="output 'label' is made from values that are NaN"):
        verify(logarithm(NEVER, "int64[N, 1] label", "label = ArgMax<axis = 1>(y)"))


def test_a_part_that_is_always_nan_is_not_exercised():
    with pytest.raises(shapeopt.CannotVerify, match="a part of output 'z'"):
        verify(logarithm(NEVER, "float[N, 12] z", "z = Concat<axis = 1>(x, y)"))


def test_only_the_outputs_that_were_exercised_are_called_verified():
    two = "float[N, 4] y, float[N, 8] z", "t = Neg(x)  u = Neg(t)  z = Relu(u)"
    result = shapeopt.optimize(logarithm(NEVER, *two))
    assert result.report.verification.coverage.unexercised_outputs == ["y"]
    text = shapeopt.as_text(result.report)
    assert "not verified, because no feed exercised it: output 'y'" in text
    assert "verified on cpu: the other outputs" in text and "--input-data" in text
    assert shapeopt.verify(logarithm(NEVER, *two), logarithm(NEVER, *two)).doubt == ""
    with pytest.raises(shapeopt.CannotVerify, match="output 'y'"):
        shapeopt.verify(logarithm(NEVER, *two), logarithm(NEVER, *two, seed=1))


@pytest.mark.parametrize(
    "body",
    [
        "y = Add(x, nan)",
        "n = Abs(x)  y = Div(n, zero)",
        "n = Mul(x, zero)  y = Log(n)",
        "s = Shape(x)  y = Expand(nan, s)",
        "t = Expand(nan, two)  y = Concat<axis = 0>(x, t)",
        "y = Mul(x, zero)",
    ],
)
def test_an_output_may_be_constant_infinite_or_nan_by_design(body):
    text = f"g (float[4] x) => (float[?] y) <float zero = {{0}}, int64[1] two = {{2}}> {{ {body} }}"
    assert verify(parse(text, nan=np.float32("nan"))).coverage.unexercised_outputs == []


def test_a_model_that_explodes_gets_calmer_feeds():
    text = """g (float[N, 64] x) => (float[N, 64] y) <float gain = {12}, float k = {1}> {
        a = Mul(x, gain)  e = Exp(a)  total = ReduceSum(e)  t = Mul(x, k)  y = Add(total, t) }"""
    large = {"unused": rand(300, 300)}  # which spares it the styles that small models get
    assert verify(parse(text, **large), parse(text.replace("k = {1}", "k = {-1}"), **large)).mismatch


def test_a_result_that_is_always_huge_gets_a_note():
    text = "g (float[8] x) => (float[8] y) <float k = {1e12}> { y = Mul(x, k) }"
    assert "output 'y' reached" in verify(text, input_ranges={"x": (1, 2)}).notes[0]


def test_a_standard_operator_that_onnxruntime_lacks_is_the_first_thing_said():
    text = "g (float[8] x) => (float[8] y) { t = Neg(x)  u = Neg(t)  y = OP(u) }"
    lacking, plugin = (parse(text.replace("OP", name), domains=["trt"]) for name in ("Erfc", "trt.Erfc"))
    said = "onnxruntime cannot load this model, because it has no operator Erfc"
    assert said in shapeopt.as_text(shapeopt.optimize(lacking).report).splitlines()[1]
    assert shapeopt.as_text(shapeopt.verify(lacking, lacking)).strip().startswith(said)
    assert "cannot load" not in shapeopt.as_text(shapeopt.optimize(plugin).report)
