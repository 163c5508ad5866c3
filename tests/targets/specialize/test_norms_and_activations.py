import numpy as np
import pytest
from helpers import Rewrite, rand
from passes.building import model

CHANNEL_NORM = """c = Conv(x, w); t = Transpose<perm = [0, 2, 3, 1]>(c); n = LayerNormalization(t, scale, shift);
    y = Transpose<perm = {}>(n)"""


@pytest.mark.parametrize(
    ("channels", "back", "fires"), [(16, [0, 3, 1, 2], True), (16, [0, 3, 2, 1], False), (32, [0, 3, 1, 2], False)]
)
def test_a_norm_over_few_channels_of_many_pixels_is_done_by_convs(channels, back, fires):
    weights = {"w": rand(channels, 3, 1, 1), "scale": rand(channels), "shift": rand(channels, seed=1)}
    done = Rewrite(model("float[N, 3, 16, 16] x", CHANNEL_NORM.format(back), **weights), sizes=[{"N": 2}, {"N": 0}])
    assert ("LayerNormalization" not in done.ops) == fires


def test_a_norm_over_nearly_equal_channels_stays():
    weights = {"w": 1 + rand(16, 1, 1, 1) / 100, "scale": rand(16), "shift": rand(16, seed=1)}
    done = Rewrite(model("float[1, 1, 16, 16] x", CHANNEL_NORM.format([0, 3, 1, 2]), **weights))
    assert "nearly equal" in done.refusals["normalize_channels_in_blocks"]


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize(("kind", "fires"), [("Max", True), ("Min", False)])
def test_the_largest_gelu_is_at_an_extreme_input(approximate, kind, fires):
    body = f'g = Gelu<approximate = "{approximate}">(x); y = Reduce{kind}(g, $[1])'
    x = np.stack([rand(64), np.linspace(-2.5, -0.5, 64), np.linspace(-1, -0.01, 64)]).astype(np.float32)
    done = Rewrite(model("float[3, 64] x", body, 20), feeds=[{"x": x}])
    assert ("activate_extremes_only" in done.fired) == fires


@pytest.mark.parametrize(
    ("skip", "contrib", "fused"), [("B, T", True, 2), ("B, T", False, 0), ("T", True, 2), ("B, 1", True, 1)]
)
def test_contrib_fuses_an_rms_norm_with_an_add_that_broadcasts_at_most_its_batch(skip, contrib, fused):
    body = "p = MatMul(x, w); m = Add(p, scale); " + (
        "a = Add(m, skip); n = RMSNormalization(a, scale); t = Tanh(n); b = Add(a, t); y = RMSNormalization(b, scale)"
    )
    original = model(f"float[B, T, 8] x, float[{skip}, 8] skip", body, 23, scale=rand(8), w=rand(8, 8))
    options = {"contrib": contrib, "trust_dim_names": True, "providers": ["cuda"], "target": "cpu"}
    done = Rewrite(original, sizes=[{"B": 2, "T": 3}, {"B": 2, "T": 0}], **options)
    assert done.ops.count("SkipSimplifiedLayerNormalization") == fused


def test_a_pixel_of_equal_channels_is_not_blown_up_by_a_tiny_epsilon():
    body = CHANNEL_NORM.format([0, 3, 1, 2]).replace("Normalization", "Normalization<epsilon = 1e-12>")
    weights = {"w": np.ones((16, 1, 1, 1), np.float32), "scale": rand(16), "shift": rand(16, seed=1)}
    assert "LayerNormalization" in Rewrite(model("float[1, 1, 16, 16] x", body, **weights)).ops


def test_a_scale_that_is_computed_from_the_sum_is_not_fused_with_it():
    body = "a = Add(x, skip); scale = ReduceSum<keepdims = 0>(a, $[0]); y = RMSNormalization(a, scale)"
    assert "RMSNormalization" in Rewrite(model("float[3, 8] x, float[3, 8] skip", body, 23), contrib=True).ops


def test_the_shift_of_a_norm_by_convs_goes_into_the_next_conv():
    body = CHANNEL_NORM.format([0, 3, 1, 2]).replace("y =", "b =") + "; y = Conv<strides = [2, 2]>(b, down)"
    weights = {"w": rand(16, 3, 1, 1), "scale": rand(16), "shift": rand(16, seed=1), "down": rand(16, 16, 2, 2) / 8}
    assert Rewrite(model("float[N, 3, 16, 16] x", body, **weights)).ops[-2:] == ["Mul", "Conv"]
