import numpy as np
import pytest
from helpers import parse, rand
from runtime.checking import mismatch, shapes, verify

from shapeopt.errors import CannotVerify


def test_sizes_differ_and_then_are_one_large_and_zero():
    found = shapes("g (float[B, T, 4] x) => (float[B, T, 4] y) { y = Relu(x) }")
    assert found[:3] == [(2, 5, 4), (3, 16, 4), (1, 5, 4)]
    assert [shape for shape in found if shape not in found[:3]] == [(1, 1, 4), (5, 1031, 4), (1, 0, 4), (0, 5, 4)]


def test_sizes_divide_as_the_graph_needs():
    found = shapes("g (float[B, 8, H, W] x) => (float[B, C, P, Q] y) { y = SpaceToDepth<blocksize = 32>(x) }")
    assert found[:2] == [(2, 8, 96, 160), (3, 8, 224, 128)]


def test_a_picture_is_also_tried_at_a_useful_size():
    assert (3, 3, 99, 96) in shapes("g (float[B, 3, H, W] x) => (float[B, 3, H, W] y) { y = Relu(x) }")


def test_a_size_that_is_free_only_in_name_is_found():
    text = "g (float[B, C, H, W] x) => (float[B, 2, 14, 14] y) { t = Conv<strides = [16, 16]>(x, w)  y = Add(t, p) }"
    assert (2, 3, 224, 224) in shapes(parse(text, w=rand(2, 3, 16, 16), p=rand(2, 14, 14)))


def test_a_size_is_taken_from_the_weights_that_refuse_it():
    assert shapes(parse("g (float[B, K] x) => (float[B, 2] y) { y = MatMul(x, w) }", w=rand(77, 2)))[0] == (2, 77)


def test_equal_sizes_may_have_different_names_and_places():
    text = """g (float[A, 4] x, float[2, B, 4] state) => (float[3, A, 4] y) <int64[1] front = {0}> {
        row = Unsqueeze(x, front)
        y = Concat<axis = 0>(row, state) }"""
    feed = verify(text).feeds[0]
    assert feed["x"][0] == feed["state"][1] > 1


def test_unequal_sizes_may_have_one_name():
    text = """g (float[N, N] x) => (float[N, 6] y)
        <float[6] row = {1, 2, 3, 4, 5, 6}, float[4, 1] column = {1, 2, 3, 4}> {
        t = Add(x, row)
        y = Concat<axis = 1>(t, column) }"""
    assert shapes(text)[0] == (4, 6)


def test_a_mask_covers_the_cache_and_the_new_tokens_in_prefill_and_decode():
    text = """g (float[B, T, 4] new, float[C, M] mask, float[B, 1, P, 4] past) => (float[B, 1, M, 4] y)
        <int64[1] head = {1}, int64[2] around = {1, 3}> {
        fresh = Unsqueeze(new, head)
        keys = Concat<axis = 2>(past, fresh)
        column = Unsqueeze(mask, around)
        y = Mul(keys, column) }"""
    found = {(feed["new"][1], feed["past"][2], feed["mask"][1]) for feed in verify(text).feeds}
    assert {(5, 7, 12), (1, 7, 8), (5, 0, 5)} <= found


def test_an_unknown_rank_is_searched_for():
    model = parse("g (float[1] x) => (float[N, 2, H, W] y) { y = Conv(x, w) }", w=rand(2, 3, 1, 1))
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert shapes(model)[0][:2] == (2, 3)


def test_a_test_shape_spreads_to_the_other_inputs():
    text = "g (float[N, 4] x, float[N, 4] z) => (float[N, 4] y) { y = Add(x, z) }"
    assert set(shapes(text, "z", test_shapes={"x": (9, 4)})) == {(9, 4)}


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_frozen_size_is_caught(size):
    text = """g (float[B, T, 4] x) => (float[B, M] y) <int64[1] rest = {-1}> {
        batch = Shape<end = 1>(x)
        target = Concat<axis = 0>(batch, rest)
        y = Reshape(x, target) }"""
    assert mismatch(text, "Shape<end = 1>(x)", f"Constant<value_ints = [{size}]>()")


def test_a_model_that_fails_on_an_empty_cache_is_caught():
    text = "g (float[2, T, 2, 3] x) => (float[2, T, 6] y) <int64[3] s = {2, 0, 6}> { y = Reshape(x, s) }"
    assert "x[2,0,2,3]" in mismatch(text, "{2, 0, 6}", "{2, 0, -1}")


def test_a_new_window_need_not_take_an_empty_picture():
    original = """g (float[1, 8, H] x) => (float[1, 8, M] y) <int64[4] s = {1, 8, -1, 2}, int64[1] last = {3}> {
        pairs = Reshape(x, s)
        y = ReduceMax<keepdims = 0>(pairs, last) }"""
    pool = "g (float[1, 8, H] x) => (float[1, 8, M] y) { y = MaxPool<kernel_shape = [2], strides = [2]>(x) }"
    found = verify(original, pool)
    assert found.mismatch == ""
    assert {"x": [1, 8, 0]} in found.feeds
    assert "empty tensor" in found.notes[0]


def test_a_computed_size_of_zero_copies_a_size():
    text = """g (float[N] x, float[4, 0] z) => (float[N, 0] y) <int64[1] zero = {0}> {
        size = Shape(x)
        target = Concat<axis = 0>(size, zero)
        y = Reshape(z, target) }"""
    assert "x[0]" in mismatch(text, "Reshape(", "Reshape<allowzero = 1>(")


def test_a_feed_that_crashes_onnxruntime_is_left_out():
    text = "g (float[T, B, 3] x) => (float[T, 1, B, 4] y) { y = LSTM<hidden_size = 4>(x, w, r) }"
    found = shapes(parse(text, w=rand(1, 16, 3), r=rand(1, 16, 4)))
    assert (1, 1, 3) in found
    assert all(batch for _, batch, _ in found)


def test_an_original_that_never_runs_gives_the_reason_and_the_flag():
    model = parse("g (float[2, 3] x) => (float[7] y) { y = Reshape(x, s) }", s=np.array([7]))
    with pytest.raises(CannotVerify, match=r"Reshape node.* cannot be reshaped.*--test-shape") as caught:
        verify(model)
    assert "\n" not in str(caught.value)
    assert ".h:" not in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "g (float[1] x) => (float[N] y) <int64[1] s = {1000000000000}> { y = Expand(x, s) }",
        "g (float[1000000, 1000000] x) => (float[1000000, 1000000] y) { y = Neg(x) }",
    ],
)
def test_a_huge_tensor_is_refused(text):
    with pytest.raises(CannotVerify, match="limited to 4 GiB"):
        verify(text)
