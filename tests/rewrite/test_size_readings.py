"""Sizes that a rewrite would have to read while the model runs."""

import pytest
from helpers import Rewrite
from passes.building import model

RULE = "flatten_behind_softmax"
POOL = "p = MaxPool<ceil_mode = 1, kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1]>(x)"
SOFTMAX = "y = Softmax<axis = 1>(p)"
RESIZED = 'r = Resize<mode = "linear">(p, , $[1.0, 1.0, 1.3, 1.3]); y = Softmax<axis = 1>(r)'


@pytest.mark.parametrize("rest", [SOFTMAX, RESIZED])
def test_no_rewrite_reads_a_size_that_onnx_infers_wrongly(rest):
    """onnx counts an 18th window, which would start in the padding."""
    assert RULE not in Rewrite(model("float[2, 8, 33, 33] x", f"{POOL}; {rest}")).fired


@pytest.mark.parametrize("shape", ["2, 8, 32, 32", "2, 8, H, W"])
def test_the_sizes_of_other_pools_are_read(shape):
    assert RULE in Rewrite(model(f"float[{shape}] x", f"{POOL}; {SOFTMAX}"), sizes=[{"H": 33, "W": 33}]).fired


@pytest.mark.parametrize("forbidden", ["Shape", "Mul", "Concat"])
def test_no_forbidden_operator_builds_a_size(forbidden):
    softmax = model("float[N, 5, H, W] p", SOFTMAX)
    assert forbidden in Rewrite(softmax).ops
    assert Rewrite(softmax, forbid_ops=[forbidden]).ops == ["Softmax"]


def test_an_operator_that_no_size_needs_may_be_forbidden():
    assert RULE in Rewrite(model("float[N, 5, H, W] p", SOFTMAX), forbid_ops=["Where"]).fired
