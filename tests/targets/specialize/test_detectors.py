import numpy as np
import pytest
from helpers import Rewrite, rand
from passes.building import model

SPLIT = "split_filters_not_images"
SIZES = [dict(zip("NHW", sizes)) for sizes in ((2, 5, 7), (1, 1, 1), (0, 3, 3))]
ACTIVATIONS = ["s = Sigmoid(c); a = Mul(c, s)", "a = Relu(c)", "a = LeakyRelu(c)", "s = Tanh(c); a = Add(s, $0.5)"]
BOTTLENECK = "k = Conv<pads = [1, 1, 1, 1]>(r, v); m = Add(k, r); y = Concat<axis = 1>(l, r, m)"


def split(before, widths=(16, 16), after=BOTTLENECK, kernel=1, **more):
    weights = {
        "w": rand(sum(widths), 32, kernel, kernel),
        "b": rand(sum(widths)),
        "v": rand(widths[1], widths[1], 3, 3),
    }
    body = (
        f"c = Conv<pads = {[kernel // 2] * 4}>(x, w, b); {before}; l, r = Split<axis = 1>(a, ${list(widths)}); {after}"
    )
    return Rewrite(model("float[N, 32, H, W] x", body, **weights, **more), SIZES)


def test_the_parts_of_a_split_come_from_convs_of_their_own():
    assert split("a = Relu(c)").ops == ["Conv", "Relu", "Conv", "Relu", "Conv", "Add", "Concat"]


@pytest.mark.parametrize("seed", range(6))
def test_random_splits(seed):
    rng = np.random.default_rng(seed)
    done = split(ACTIVATIONS[seed % 4], rng.choice([16, 32, 64], 2).tolist())
    assert SPLIT in done.fired and not {"Split", "Slice"} & set(done.ops)


def test_a_split_passes_an_upsampled_term():
    resize = 'Resize<mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">'
    before = f'd = Conv(z, w); e = {resize}(d, "", $[1.0, 1.0, 2.0, 2.0]); f = Add(c, e); a = Relu(f)'
    body = f"c = Conv(x, u); {before}; l, r = Split<axis = 1>(a, $[16, 16]); {BOTTLENECK}"
    weights = {"u": rand(32, 16, 1, 1), "w": rand(32, 32, 1, 1), "v": rand(16, 16, 3, 3)}
    assert "Split" not in Rewrite(model("float[1, 16, 8, 8] x, float[1, 32, 4, 4] z", body, **weights)).ops


@pytest.mark.parametrize(
    "arguments",
    [
        {"widths": (8, 24)},
        {"kernel": 3},
        {"before": "a = Softmax<axis = 1>(c)"},
        {"after": "g = GlobalMaxPool(c); j = Concat<axis = 1>(r, l); y = Mul(j, g)"},
    ],
)
def test_other_splits_stay(arguments):
    assert SPLIT not in split(**{"before": "a = Relu(c)"} | arguments).fired


def test_a_conv_of_a_concat_is_a_sum_only_when_tuned():
    body = "j = Concat<axis = 1>(x, z); y = Conv<pads = [1, 0, 1, 1], strides = [2, 1]>(j, w, b)"
    joined = model("float[N, 16, 6, 5] x, float[N, 24, 6, 5] z", body, w=rand(16, 40, 3, 2), b=rand(16))
    assert Rewrite(joined).ops == ["Concat", "Conv"]
    assert Rewrite(joined, SIZES, picks={"convolve_parts_apart": "apart"}).ops == ["Conv", "Conv", "Add"]


@pytest.mark.parametrize(
    ("width", "first", "groups"), [(2, "Abs", 3), (4, "Abs", 3), (8, "Abs", 3), (3, "Abs", 16), (4, "Exp", 12)]
)
def test_small_groups_are_widened_only_when_tuned(width, first, groups):
    body = f"a = {first}(x); y = Conv<group = {48 // width}, pads = [2, 1, 2, 1], dilations = [2, 1]>(a, w, b)"
    grouped = model("float[N, 48, H, W] x", body, w=rand(48, width, 3, 3), b=rand(48))
    assert not Rewrite(grouped, SIZES).fired
    conv = Rewrite(grouped, SIZES, picks={"widen_groups_to_blocks": "blocks"}).model.graph.node[-1]
    assert [attribute.i for attribute in conv.attribute if attribute.name == "group"] == [groups]
