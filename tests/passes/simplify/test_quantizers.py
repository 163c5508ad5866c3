import numpy as np
import pytest
from passes.building import portable


def requantized(dtype, scale, zero, again="s, z", more=""):
    weights = {"s": np.float32(scale), "z": dtype(zero), "s2": np.float32(scale / 2), "z2": dtype(zero ^ 1)}
    body = f"d = DequantizeLinear(x, s, z); q = QuantizeLinear(d, {again}); y = DequantizeLinear(q, s, z); {more}"
    feeds = [{"x": np.arange(256).astype(dtype)}]
    return portable(f"{np.dtype(dtype).name}[256] x", body, weights=weights, feeds=feeds).ops


@pytest.mark.parametrize("seed", range(8))
def test_a_quantizer_that_undoes_a_dequantizer_goes(seed):
    rng = np.random.default_rng(seed)
    assert requantized((np.int8, np.uint8)[seed % 2], 10 ** rng.uniform(-9, 9), rng.integers(128)) == [
        "DequantizeLinear"
    ]


@pytest.mark.parametrize(
    ("scale", "options"),
    [(0.1, {"again": "s2, z"}), (0.1, {"again": "s, z2"}), (0.1, {"more": "y2 = Neg(d)"}), (1e37, {})],
)
def test_other_quantizers_stay(scale, options):
    assert "QuantizeLinear" in requantized(np.uint8, scale, 3, **options)
