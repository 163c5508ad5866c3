"""One rounding before a step function is a whole step after it, so arithmetic there is not regrouped."""

import numpy as np
import pytest
from helpers import Rewrite

SCALED = """g (float[N] x) => ({}[N] y) <float a = {{3}}, float b = {{41}}, float c = {{15}}> {{
    m = Mul(x, a)  d = Div(m, b)  y = {} }}"""
FEEDS = [{"x": np.arange(1000, dtype=np.float32)}]


@pytest.mark.parametrize(
    ("dtype", "step"), [("float", "Floor(d)"), ("int64", "Cast<to = 7>(d)"), ("bool", "GreaterOrEqual(d, c)")]
)
def test_scales_before_a_step_stay_apart(dtype, step):
    assert Rewrite(SCALED.format(dtype, step), feeds=FEEDS, tolerance=0).ops[:2] == ["Mul", "Div"]


def test_scales_before_a_smooth_function_are_combined():
    assert Rewrite(SCALED.format("float", "Sqrt(d)"), feeds=FEEDS).ops == ["Mul", "Sqrt"]
