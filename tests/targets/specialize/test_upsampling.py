import pytest
from helpers import Rewrite, rand
from passes.building import model

from shapeopt.targets.ort_cpu.specialize import upsampling

NEAREST = 'Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">'
SIZES = [{"N": 2, "H": 3, "W": 5}, {"N": 1, "H": 1, "W": 1}, {"N": 0, "H": 2, "W": 2}]


def upsampled(source, rows, columns):
    return f"{NEAREST}({source}, , $[1.0, 1.0, {rows}.0, {columns}.0])"


@pytest.mark.parametrize(
    ("rows", "columns", "pad", "fires"), [(2, 2, 1, True), (4, 2, 1, True), (3, 2, 1, False), (2, 2, 2, False)]
)
def test_a_conv_over_a_doubled_image_has_a_smaller_window(rows, columns, pad, fires):
    body = f"up = {upsampled('x', rows, columns)}; c = Conv<pads = {[pad] * 4}>(up, w, b); y = Relu(c)"
    done = Rewrite(model("float[N, 48, H, W] x", body, w=rand(16, 48, 3, 3), b=rand(16)), sizes=SIZES)
    assert ("convolve_rows_before_doubling" in done.fired) == fires
    assert done.ops[done.ops.index("Conv") + 1] == "Relu"
    assert done.model.ByteSize() < 1.25 * done.original.ByteSize()


@pytest.mark.parametrize(("share", "fires"), [(0.02, False), (0.9, True)])
def test_filters_grow_only_if_they_are_a_small_share_of_the_weights(monkeypatch, share, fires):
    monkeypatch.setattr(upsampling, "MOST_GROWN_BYTES", 0)
    monkeypatch.setattr(upsampling, "MOST_GROWN_SHARE", share)
    body = f"up = {upsampled('x', 2, 2)}; c = Conv<pads = [1, 1, 1, 1]>(up, w); t = Tanh(c); y = Conv(t, v)"
    done = Rewrite(model("float[1, 48, 4, 4] x", body, w=rand(16, 48, 3, 3), v=rand(16, 16, 3, 3)))
    assert ("convolve_rows_before_doubling" in done.fired) == fires


@pytest.mark.parametrize(("kernel", "stride", "fires"), [(3, 1, True), (1, 1, True), (3, 2, False), (5, 1, False)])
def test_the_upsampled_parts_of_a_concat_are_convolved_small(kernel, stride, fires):
    body = f"""a = {upsampled("top", 4, 4)}; b = {upsampled("middle", 2, 2)}; c = Concat<axis = 1>(a, skip, b);
        y = Conv<pads = {[kernel // 2] * 4}, strides = {[stride] * 2}>(c, w, bias)"""
    inputs = "float[N, 24, 2, 3] top, float[N, 32, 4, 6] middle, float[N, 8, 8, 12] skip"
    done = Rewrite(model(inputs, body, w=rand(16, 64, kernel, kernel), bias=rand(16)), max_fold_size=1024)
    assert ("convolve_upsampled_parts_apart" in done.fired) == fires


@pytest.mark.parametrize(
    ("kernel", "attributes", "fires"),
    [
        ((4, 4), "strides = [2, 2], pads = [1, 1, 1, 1]", True),
        ((6, 4), "strides = [3, 2], pads = [0, 2, 1, 1], output_padding = [1, 1]", True),
        ((4, 4), "strides = [2, 2], output_padding = [1, 0]", False),
        ((4, 4), "strides = [2, 2], dilations = [2, 1]", False),
        ((3, 3), "strides = [2, 2]", False),
        ((2, 2), "strides = [2, 2]", False),
    ],
)
def test_a_conv_transpose_with_overlapping_windows_is_a_conv_of_its_phases(kernel, attributes, fires):
    body = f"c = Conv(x, first); y = ConvTranspose<{attributes}>(c, w, b)"
    weights = {"first": rand(5, 3, 1, 1), "w": rand(5, 16, *kernel), "b": rand(16)}
    done = Rewrite(model("float[N, 3, H, W] x", body, **weights), sizes=SIZES[:2])
    assert ("ConvTranspose" not in done.ops) == fires


@pytest.mark.parametrize("cut", [3, 5])
def test_a_conv_transpose_that_is_cropped_to_nothing_stays(cut):
    body = f"y = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, {cut}]>(x, w)"
    assert Rewrite(model("float[1, 16, 1, 1] x", body, w=rand(16, 16, 4, 4)), feeds=[]).ops == ["ConvTranspose"]
