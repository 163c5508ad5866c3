import re

import numpy as np
import pytest
from helpers import parse, rand
from runtime.checking import mismatch, verify

import shapeopt

WARP = """g (float[1, 1, 2, 4000] x, float[1, 200, 200, 2] flow) => (float[1, 1, 200, 200] y) <float k = {0.3}> {
    grid = Mul(flow, k)  y = GridSample<mode = "nearest">(x, grid) }"""


def test_a_nearest_sample_is_a_decision():
    assert verify(WARP, WARP.replace("{0.3}", "{0.300001}")).decisions_pinned
    assert "'grid'" in mismatch(WARP, "{0.3}", "{0.31}")
    assert mismatch(WARP, '"nearest"', '"nearest", align_corners = 1')


@pytest.mark.parametrize("names", [("s", "m"), ("scores", "most")])
def test_ties_among_saturated_scores_are_no_mismatch(names):
    text = """g (float[50, 4] x) => (float[5] best, int64[5] y) <int64[1] k = {5}, int64[1] last = {1}> {
        t = Tanh(x)  l = Add(t, lift)  s = Sigmoid(l)  m = ReduceMax<keepdims = 0>(s, last)  best, y = TopK(m, k) }"""
    rounded = text.replace("s = Sigmoid(l)", "p = Sigmoid(l)  s = Mul(p, nearly)")
    rounded = re.sub(r"\b[sm]\b", lambda name: names[name[0] == "m"], rounded)
    weights = {"lift": np.float32(30), "nearly": np.float32(1 - 1e-7 * (np.arange(50) % 2 == 0)).reshape(50, 1)}
    found = verify(parse(text, **weights), parse(rounded, **weights))
    assert (found.mismatch, found.decisions_pinned, found.end_to_end.output) == ("", True, "y")
    assert verify(parse(text, **weights), parse(rounded.replace("ReduceMax", "ReduceSum"), **weights)).mismatch


@pytest.mark.parametrize("pinned", [False, True])
def test_the_outputs_real_difference_is_reported(pinned):
    last = "Round" if pinned else "Neg"
    text = f"g (float[2] x) => (float[2] y) <float k = {{1}}> {{ s = Mul(x, k)  y = {last}(s) }}"
    feed = {"x": np.float32([0.5, 8.25])}
    found = shapeopt.verify(parse(text), parse(text.replace("{1}", "{1.000001}")), input_data=[feed])
    assert found.decisions_pinned == pinned
    assert found.largest_error < 1e-5
    assert found.end_to_end.difference == pytest.approx(1 if pinned else 8.25e-6, rel=0.1)
    assert found.end_to_end.magnitude == (8 if pinned else 8.25)


def test_equal_outputs_have_no_difference():
    assert verify(parse("g (float[3] x) => (float[3] y) { y = Mul(x, k) }", k=rand(3))).end_to_end is None
