"""Boxes in pixels must not hide a fault in the small scores that they are joined with."""

import numpy as np
import pytest
from helpers import parse, rand
from runtime.checking import verify

HEADS = """g (float[N, 8] x) => (float[?, ?] y) <int64[2] flat = {1, -1}, int64[1] last = {1}, int64[2] halves = {2, 6},
    int64[3] picks = {5, 0, 6}, int64[4] pads = {0, 1, 0, 2}, float low = {-1e9}, float two = {2}> {
    a = MatMul(x, w)  s = Sigmoid(a)  boxes = Mul(s, pixels)
    b = MatMul(x, v)  c = Add(b, bias)  scores = Sigmoid(c)  """
JOINED = "j = Concat<axis = 1>(boxes, scores)  "
TAILS = {
    "plain": "y = Concat<axis = 1>(boxes, scores)",
    "transposed and flattened": JOINED + "t = Transpose(j)  y = Reshape(t, flat)",
    "nested": JOINED + "k = Concat<axis = 1>(x, j)  y = Concat<axis = 0>(k, k)",
    "picked": JOINED + "y = Gather<axis = 1>(j, picks)",
    "split": JOINED + "rest, y = Split<axis = 1>(j, halves)",
    "padded": JOINED + "y = Pad(j, pads, low)",
    "scaled": JOINED + "m = Mul(two, j)  y = Relu(m)",
    "scaled apart": "j = Concat<axis = 1>(s, scores)  y = Mul(j, factors)",
    "summed": "e = Exp(c)  j = MatMul(s, left)  k = MatMul(e, right)  l = Add(j, k)  y = Mul(l, factors)",
    "chosen": "y = Where(first, boxes, scores)",
    "scattered": "t = Transpose(boxes)  u = Transpose(scores)  z = Concat<axis = 0>(t, t)  y = ScatterND(z, rows, u)",
    "before a decision": JOINED + "y, places = TopK<largest = 0>(j, last)",
}


def detector(tail, bias=-8.0, pixels=640.0):
    return parse(
        HEADS + tail + " }",
        w=rand(8, 4),
        v=rand(8, 4) / 100,
        pixels=np.float32(pixels),
        bias=np.float32(bias),
        factors=np.float32([640] * 4 + [1] * 4),
        first=np.array([True, True, False, False]),
        rows=np.int64([[1], [3], [5], [7]]),
        left=np.eye(4, 8, dtype=np.float32),
        right=np.eye(4, 8, 4, dtype=np.float32),
    )


@pytest.mark.parametrize("tail", TAILS.values(), ids=TAILS)
def test_each_part_has_its_own_tolerance(tail):
    assert verify(detector(tail), detector(tail, bias=-8.00001, pixels=640.01)).mismatch == ""
    assert " differs in " in verify(detector(tail), detector(tail, bias=-7.98)).mismatch


def test_the_message_has_the_place_in_the_whole_tensor():
    found = verify(detector(TAILS["plain"]), detector(TAILS["plain"], bias=-7), test_shapes={"x": [1, 8]})
    assert "differs in 4 of 4 values" in found.mismatch
    assert any(f"at [0, {column}]" in found.mismatch for column in range(4, 8))


def test_a_part_keeps_the_tolerance_of_its_own_type():
    text = """g (float[N, 8] x) => (float[N, 16] y) <float k = {3}, float j = {5}> {
        t = Mul(x, k)  h = Cast<to = 10>(t)  coarse = Cast<to = 1>(h)  fine = Mul(x, j)
        y = Concat<axis = 1>(coarse, fine) }"""
    assert verify(text, text.replace("{3}", "{3.003}")).mismatch == ""
    assert verify(text, text.replace("{5}", "{5.005}")).mismatch


def test_a_single_value_that_is_small_by_chance_raises_no_alarm():
    text = """g (float[1, 1] x, float[1, 8] z) => (float[1, 9] y) <float k = {0}> {
        t = Add(x, k)  y = Concat<axis = 1>(t, z) }"""
    feeds = [{"x": np.float32([[value]]), "z": rand(1, 8)} for value in (1, 0)]
    assert verify(text, text.replace("{0}", "{1e-5}"), input_data=feeds).mismatch == ""


def test_a_feed_that_does_not_fit_is_blamed_on_the_models_own_node():
    text = "g (float[N, 2] x, float[M, 2] z) => (float[?, 4] y) { y = Concat<axis = 1>(x, z) }"
    with pytest.raises(Exception, match="Concat node") as error:
        verify(text, input_data=[{"x": rand(2, 2), "z": rand(3, 2)}])
    assert "#parts" not in str(error.value)
