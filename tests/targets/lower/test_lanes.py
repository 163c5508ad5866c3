import numpy as np
import pytest
from helpers import Rewrite, rand
from passes.building import model

SIZES = [{"N": 2, "W": 5}, {"N": 1, "W": 1}, {"N": 0, "W": 3}, {"N": 1, "W": 0}]


def test_a_constant_for_three_last_channels_is_repeated():
    done = Rewrite(model("float[N, 64, W, 3] x", "y = Div(x, $[1.0, 3.0, 7.0])"), SIZES, tolerance=0)
    assert "repeat_short_constant" in done.fired


@pytest.mark.parametrize(
    ("shape", "body"), [("64, 64, 32", "y = Mul(x, c)"), ("64, 64, 4", "p = MatMul(x, w); y = Add(p, b)")]
)
def test_a_long_constant_and_a_bias_stay(shape, body):
    done = Rewrite(model(f"float[{shape}] x", body, c=rand(32), w=rand(4, 4), b=rand(4)))
    assert "repeat_short_constant" not in done.fired


@pytest.mark.parametrize("seed", range(8))
def test_random_broadcasts(seed):
    rng = np.random.default_rng(seed)
    width, run, operands = rng.choice([32, 40, 300]), rng.integers(2, 9), rng.choice(["x, c", "c, x"])
    body = f"y = {['Add', 'Sub', 'Mul', 'Div'][seed % 4]}({operands})"
    case = model(f"float[N, 64, {width}, {run}] x", body, c=rand(*[1] * (seed % 3), run))
    assert "repeat_short_constant" in Rewrite(case, tolerance=0).fired
