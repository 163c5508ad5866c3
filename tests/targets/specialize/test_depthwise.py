import numpy as np
import pytest
from helpers import Rewrite, rand
from passes.building import model

RULE = "convolve_depthwise_phases"


@pytest.mark.parametrize("seed", range(16))
def test_random_geometries(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 2
    strides = rng.integers(1, 4, rank)
    kernel, pads, extra = strides + rng.integers(0, 6, rank), rng.integers(0, 5, 2 * rank), rng.integers(0, strides)
    attrs = f"group = 16, strides = {strides.tolist()}, pads = {pads.tolist()}, output_padding = {extra.tolist()}"
    shape = ["2, 16, 300", "2, 16, 20, 21"][rank - 1]
    body = f"y = ConvTranspose<{attrs}>(x, w{', b' * (seed % 3 > 0)})"
    case = model(f"float[{shape}] x", body, w=rand(16, 1, *kernel), b=rand(16))
    assert "ConvTranspose" not in Rewrite(case, picks={RULE: "phases"}, stable=False).ops


def test_an_antialiased_snake_of_any_length():
    """Its layers share one filter, which is symmetric, and a Sin reads them."""
    taps = np.tile(np.float32(np.sinc(np.arange(-5.5, 6) / 2) * np.kaiser(12, 5)), (64, 1, 1))
    layer = "u{0} = ConvTranspose<group = 64, strides = [2], pads = [5, 5]>({0}, w); {1} = Sin(u{0});"
    case = model("float[N, 64, L] x", layer.format("x", "h") + layer.format("h", "y")[:-1], w=taps)
    assert "ConvTranspose" not in Rewrite(case, [{"N": 2, "L": 30}, {"N": 1, "L": 1}]).ops


@pytest.mark.parametrize(
    ("attrs", "filters"),
    [
        ("strides = [3]", (1, 2)),
        ("strides = [2]", (1, 2)),
        ("strides = [2], dilations = [2]", (1, 4)),
        ("strides = [2]", (2, 4)),
    ],
)
def test_gaps_windows_apart_dilations_and_several_filters_for_a_channel_stay(attrs, filters):
    case = model("float[1, 16, 300] x", f"y = ConvTranspose<group = 16, {attrs}>(x, w)", w=rand(16, *filters))
    assert RULE not in Rewrite(case).fired
