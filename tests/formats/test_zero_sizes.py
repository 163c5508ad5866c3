"""A computed Reshape size of 0 copies the input's size. It is taken as 0 only where the tensor is then empty."""

import numpy as np
import pytest
from helpers import rand
from passes.building import portable

SIZE = "s = Shape(z); "
USE = "; q = Shape<end = 2>(r); p = ReduceProd(q); f = Cast<to = 1>(p); y = Mul(r, f)"


@pytest.mark.parametrize(
    "body",
    [
        "t = Concat<axis = 0>(s, $[6]); r = Reshape(x, t)",
        "t = Concat<axis = 0>(s, $[-1]); r = Reshape(x, t)",
        "t = Concat<axis = 0>($[-1], s); r = Reshape(x, t)",
        "t = Concat<axis = 0>(s, $[2, 3]); u = Reshape(x, t); r = Transpose(u)",
        "t = Concat<axis = 0>(s, $[6]); u = Squeeze(x); r = Reshape(u, t)",
    ],
)
def test_the_size_of_another_tensor(body):
    feeds = [{"x": rand(4, 6), "z": np.zeros(length, np.float32)} for length in (0, 4)]
    portable("float[N, 6] x, float[M] z", SIZE + body + USE, feeds=feeds)


def test_a_quotient_beside_an_inferred_size():
    body = "n = Shape<start = 1>(x); h = Div(n, $[4]); t = Concat<axis = 0>($[-1], h); r = Reshape(x, t)"
    portable("float[N, T] x", body + USE, sizes=[{"N": 3, "T": 2}, {"N": 3, "T": 8}])


def test_nothing_is_learned_from_it():
    body = SIZE + "t = Concat<axis = 0>(s, $[-1]); y = Reshape(x, t); y2 = Equal(s, $[0])"
    assert "Equal" in portable("float[N, 6] x, float[M] z", body, sizes=[{"N": 4, "M": 0}, {"N": 4, "M": 2}]).ops


def test_with_allowzero_it_is_literal():
    body = SIZE + "t = Concat<axis = 0>(s, $[2, 3]); r = Reshape<allowzero = 1>(x, t); y = Reshape(r, $[-1, 6])"
    assert portable("float[N, 6] x, float[M] z", body, sizes=[{"N": 4, "M": 4}]).ops == ["Identity"]


def test_the_tensors_own_sizes_are_followed():
    body = """b = Shape<end = 1>(x); n = Shape<start = 1, end = 2>(x); m = Mul(b, n); t = Concat<axis = 0>(m, $[6])
        r = Reshape(x, t); e = Relu(r); u = Concat<axis = 0>(b, n, $[6]); y = Reshape(e, u)"""
    assert portable("float[B, T, 6] x", body).ops == ["Relu"]


@pytest.mark.parametrize("block", [2, 3, 7])
def test_blocks_whose_copy_could_not_fit_are_followed(block):
    body = f"""h = Shape<start = 2, end = 3>(x); w = Shape<start = 3>(x); k = Identity($[{block}])
        i = Div(h, k); j = Div(w, k); t = Concat<axis = 0>($[1, 3], i, k, j, k); r = Reshape(x, t)
        y = ReduceMax<keepdims = 0>(r, $[3, 5])"""
    assert "MaxPool" in portable("float[1, 3, H, W] x", body, sizes=[{"H": block, "W": 2 * block}]).ops


def test_blocks_whose_copy_may_fit():
    body = """s = Shape(x); h = Div(s, $[2, 2, 3]); j = Concat<axis = 0>(h, $[2, 3])
        t = Gather(j, $[0, 3, 1, 3, 2, 4]); r = Reshape(x, t); y = ReduceMax<keepdims = 0>(r, $[1, 3, 5])"""
    portable("float[D, H, W] x", body, sizes=[{"D": 1, "H": 3, "W": 4}, {"D": 4, "H": 4, "W": 6}])


@pytest.mark.parametrize("layer", ["Conv<pads = [2, 2]>", "ConvTranspose"])
def test_a_convolution_may_read_nothing_but_padding(layer):
    body = f"y = {layer}(x, w); s = Shape<start = 2>(x); y2 = Equal(s, $[0])"
    portable("float[1, 2, T] x", body, weights={"w": rand(2, 2, 3)}, sizes=[{"T": 4}, {"T": 0}])
